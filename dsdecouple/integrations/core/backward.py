"""A backward as torch makes it on DDP: into all that the loss reaches, and divided by nothing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import dsdecouple
from dsdecouple.backend.params import fill_missing_grads
from dsdecouple.integrations.core.buckets import communicate
from dsdecouple.integrations.core.model import ManagedModel, trained_ids
from dsdecouple.state import registry


def backward(
    kind: type[ManagedModel],
    loss: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
    *,
    scale_wrt_gas: bool = False,
) -> None:
    """It has the arguments of `Tensor.backward`."""
    if create_graph:
        raise kind.refusal(
            "A backward cannot take create_graph=True under DeepSpeed, whose gradients keep no graph. Use "
            "torch.autograd.grad(..., create_graph=True) for the inner gradient."
        )
    inputs = list(inputs.values()) if isinstance(inputs, Mapping) else inputs
    loss = _weighted(loss, gradient)
    if torch.is_tensor(loss) and loss.requires_grad and loss.grad_fn is None:
        loss = loss.clone()  # A loop's stand-in for a batch with nothing to learn from.
    models = kind.alive()
    for model in models:
        model.before_backward()
    with _averaging_untrained(models):
        dsdecouple.backward(loss, inputs=inputs, retain_graph=bool(retain_graph), scale_wrt_gas=scale_wrt_gas)


class AutogradCall(NamedTuple):
    """The arguments of `torch.autograd.backward`."""

    tensors: Any
    grad_tensors: Any = None
    retain_graph: bool | None = None
    create_graph: bool = False
    grad_variables: Any = None
    inputs: Any = None
    disallow_implicit_grad_accumulation: bool = False

    @property
    def roots(self) -> list[Any]:
        return _listed(self.tensors)

    def run(self, kind: type[ManagedModel]) -> None:
        if self.disallow_implicit_grad_accumulation:
            raise kind.refusal(
                "A backward cannot take disallow_implicit_grad_accumulation=True under DeepSpeed. Make that "
                "check with torch.autograd.grad()."
            )
        given = self.grad_variables if self.grad_tensors is None else self.grad_tensors
        gradients = [None] * len(self.roots) if given is None else _listed(given)
        first, *others = (_weighted(*pair) for pair in zip(self.roots, gradients, strict=True))
        with torch.enable_grad():
            loss = sum(others, first)
        backward(kind, loss, None, self.retain_graph, self.create_graph, self.inputs)


@contextmanager
def _averaging_untrained(models: Sequence[ManagedModel]) -> Iterator[None]:
    """DeepSpeed averages only what an optimizer has, but a clip over `model.parameters()` sees the rest too.

    Only of the models that the backward reaches, since one that was dropped may linger on some ranks.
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
        yield
        for model, params in untrained.items():
            if model.is_reached or count_backwards(model) > before[model]:
                _average(params, model.front.device)


def _average(params: Sequence[nn.Parameter], device: torch.device) -> None:
    """What is averaged already stays as it is."""

    def average(tensor: Tensor) -> None:
        dist.all_reduce(tensor.div_(dist.get_world_size()))

    has_grad = [param.grad is not None for param in params]
    counts = torch.tensor(has_grad, dtype=torch.int32).to(device, non_blocking=True)
    dist.all_reduce(counts)
    if not all(has_grad):  # As on DDP, only a rank that lacks a gradient waits to hear who has one.
        fill_missing_grads(param for param, ranks in zip(params, counts.tolist(), strict=True) if ranks)
    grads = [param.grad for param in params if param.grad is not None]
    communicate((grad for grad in grads if not grad.is_sparse), average, device)
    for grad in grads:
        if grad.is_sparse:
            average(grad)


def _weighted(loss: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        return loss
    if gradient.shape != loss.shape:
        raise ValueError(f"gradient has the shape {tuple(gradient.shape)}, and the loss {tuple(loss.shape)}.")
    with torch.enable_grad():
        return (loss * gradient.detach()).sum()


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]
