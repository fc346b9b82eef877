"""Collects the trust ratios for FusedLamb's `get_lamb_coeffs()`. An owner has only its last bucket's."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsdecouple.backend.store import Store
from dsdecouple.optimizers.counts import TRUST_RATIOS
from dsdecouple.optimizers.groups import Groups, nested
from dsdecouple.overrides import Stock, overridden


@contextmanager
def collecting(store: Store, groups: Groups) -> Iterator[None]:
    """Collect the trust ratios of an update on owners.

    Afterwards every rank has the ratio of each tensor with a gradient.
    """
    with ExitStack() as stack:
        for each in nested(groups.optimizer):
            if TRUST_RATIOS in vars(each):
                stack.enter_context(_collecting(store, each))
        yield
        groups.use_all_params()


@contextmanager
def _collecting(store: Store, optimizer: Any) -> Iterator[None]:
    def stepped(counts: Callable[[Tensor], bool]) -> list[int]:
        shown = (param for group in optimizer.param_groups for param in group["params"])
        return [store.index_of[id(param)] for param in shown if counts(param)]

    ratios: dict[int, Tensor] = {}
    stock: Stock = optimizer.step

    def step(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        indices = stepped(lambda param: param.grad is not None)
        ratios.update(zip(indices, vars(optimizer)[TRUST_RATIOS], strict=False))
        return result

    with overridden(optimizer, step=step):
        yield
    by_group: defaultdict[Any, list[int]] = defaultdict(list)
    zero = torch.zeros(1, device=store.engine.device)
    for master in store.masters:
        by_group[master.sharded_over] += master.indices
    for group, indices in by_group.items():
        numbers = torch.cat([ratios.get(index, zero).to(zero).view(1) for index in indices])
        dist.all_reduce(numbers, group=group)
        ratios.update(zip(indices, numbers.split(1), strict=True))
    indices = stepped(lambda param: store.index_of.get(id(param)) in store.gradients.with_gradient)
    vars(optimizer)[TRUST_RATIOS][:] = [ratios[index] for index in indices]
