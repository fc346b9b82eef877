"""Averages the gradients that no optimizer has, since a clip over `model.parameters()` sees those too."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dsdecouple.backend import parallelism
from dsdecouple.backend.params import fill_missing_grads
from dsdecouple.integrations.core.buckets import communicate
from dsdecouple.integrations.core.model import ManagedModel, trained_ids
from dsdecouple.state import registry


@contextmanager
def averaging(models: Sequence[ManagedModel]) -> Iterator[None]:
    """After the backward inside, average the gradients that no optimizer has.

    Only those of the models that it reaches, since one that was dropped may linger on some ranks.
    """

    def count_backwards(model: ManagedModel) -> int:
        return sum(registry.controller_of(engine).window.backwards for engine in model.engines)

    syncing = [model for model in models if model.syncs and model.averages_untrained]
    trained = trained_ids() if syncing else set()
    for model in syncing:
        model.find_untrained(trained)
    untrained = {model: params for model in syncing if (params := model.untrained_to_average())}
    before = {model: count_backwards(model) for model in untrained}
    with ExitStack() as stack:
        for model in models:
            stack.callback(setattr, model, "is_reached", False)
            for param in untrained.get(model, ()):
                stack.callback(param.register_hook(model.note_reached).remove)
            _rescale(model, stack)
        yield
        for model, params in untrained.items():
            if model.is_reached or count_backwards(model) > before[model]:
                by_group = defaultdict(list)
                for param in params:
                    by_group[parallelism.replicas_of(model.front, param)].append(param)
                for group, alike in by_group.items():
                    _average(alike, group, model.front.device)


def _rescale(model: ManagedModel, stack: ExitStack) -> None:
    """Scale the gradients that no optimizer has, so that a mean over their replicas is DeepSpeed's quotient.

    An expert gets the tokens of several ranks, and under Ulysses a rank has only a part of each sequence.
    """

    def scale(factor: float, grad: Tensor | None) -> Tensor | None:
        return None if grad is None else grad * factor

    engine = model.front
    for param in model.untrained_to_average() if parallelism.rescales_gradients(engine) else ():
        if (factor := parallelism.second_reduction_factor(engine, param)) != 1:
            stack.callback(param.register_hook(partial(scale, factor)).remove)


def _average(params: Sequence[nn.Parameter], group: Any, device: torch.device) -> None:
    """Average these parameters' gradients over `group`. What is averaged already stays as it is."""

    def average(tensor: Tensor) -> None:
        dist.all_reduce(tensor.div_(dist.get_world_size(group)), group=group)

    has_grad = [param.grad is not None for param in params]
    counts = torch.tensor(has_grad, dtype=torch.int32).to(device, non_blocking=True)
    dist.all_reduce(counts, group=group)
    if not all(has_grad):  # As on DDP, only a rank that lacks a gradient waits to hear who has one.
        fill_missing_grads(param for param, ranks in zip(params, counts.tolist(), strict=True) if ranks)
    grads = [param.grad for param in params if param.grad is not None]
    communicate((grad for grad in grads if not grad.is_sparse), average, device)
    for grad in grads:
        if grad.is_sparse:
            average(grad)
