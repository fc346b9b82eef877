"""An optimizer that needs whole tensors, but has a state for flat shards, which cannot be converted.

It goes on as DeepSpeed calls it. Only parameters without a gradient are held still.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from dsdecouple.errors import UnsupportedError
from dsdecouple.optimizers.view import Record, View
from dsdecouple.overrides import Stock, overridden
from dsdecouple.requirements import uses
from dsdecouple.shards import Master, Shards

uses("torch", "_foreach_copy_ _foreach_zero_")


class FlatView(View):
    fires_hooks = False
    suits_stock = True

    @contextmanager
    def applying(self, shards: Shards) -> Iterator[None]:
        store = self.store
        affected = {
            key: each
            for key, each in self._masters.items()
            if not store.with_gradient.issuperset(each.indices)
        }
        with self.showing(), store.applying(shards), ExitStack() as stack:
            for optimizer in store.inner_optimizers if affected else ():
                stack.enter_context(_skipping(optimizer, affected, store.with_gradient))
            yield
        store.relink_moments()

    def call(self, name: str, work: Callable[[], Any]) -> tuple[bool, Any]:
        with self.showing():
            return False, work()

    def save(self, stock: Stock) -> tuple[dict[str, Any], Record | None]:
        return stock(), None

    def gather_states(self, indices: Collection[int]) -> AbstractContextManager[None]:
        raise UnsupportedError(
            "This optimizer's state belongs to flat shards, so no parameter has one of its own. To start "
            "afresh, make a new engine, and load its checkpoint with load_optimizer_states=False."
        )

    def _rest(self) -> None:
        self._show_as_deepspeed()

    def _misses(self, key: object) -> bool:
        return id(key) in self.store.index_of


@contextmanager
def _skipping(optimizer: Any, affected: dict[int, Master], used: set[int]) -> Iterator[None]:
    original = optimizer.step

    def step(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for group in optimizer.param_groups:
                for master in (affected[id(t)] for t in group["params"] if id(t) in affected):
                    if used.isdisjoint(master.indices):
                        stack.enter_context(_without_gradient(master.tensor))
                    else:
                        stack.enter_context(_restored(optimizer, master, used))
            return original(*args, **kwargs)

    with overridden(optimizer, step=step):
        yield


@contextmanager
def _without_gradient(tensor: Tensor) -> Iterator[None]:
    grad, tensor.grad = tensor.grad, None
    try:
        yield
    finally:
        tensor.grad = grad


@contextmanager
def _restored(optimizer: Any, master: Master, used: set[int]) -> Iterator[None]:
    def unused_in(tensor: Tensor) -> list[Tensor]:
        flat = tensor.detach().view(-1)
        return [flat.narrow(0, slot.offset, slot.numel) for slot in master.slots if slot.index not in used]

    values = unused_in(master.tensor)
    moments = [
        part
        for moment in optimizer.state.get(master.tensor, {}).values()
        if torch.is_tensor(moment) and moment.shape == master.tensor.shape
        for part in unused_in(moment)
    ]
    if not values:  # The unused ones are in other ranks' shards.
        yield
        return
    parts = values + moments
    saved = [torch.empty_like(part) for part in parts]
    torch._foreach_copy_(saved, parts)
    # The first step creates the moments. With no value to decay, they start as for an untouched parameter.
    torch._foreach_zero_(values)
    try:
        yield
    finally:
        torch._foreach_copy_(parts, saved)
