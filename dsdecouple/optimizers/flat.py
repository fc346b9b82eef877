"""An optimizer that needs whole tensors, but has a state for flat shards, which cannot be converted.

It goes on as DeepSpeed calls it. Only parameters without a gradient are held still.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from dsdecouple.errors import UnsupportedError
from dsdecouple.optimizers.handover import hand_over
from dsdecouple.optimizers.view import Record, View
from dsdecouple.overrides import Stock
from dsdecouple.requirements import uses
from dsdecouple.shards import Master

uses("torch", "_foreach_copy_ _foreach_zero_")


class FlatView(View):
    """A view that makes the calls of `step()` that stock would, and so fires the step hooks as often."""

    fires_hooks = False
    has_deepspeed_layout = True

    @property
    def batch_size(self) -> int:
        return 0 if self.store.masters.are_stepped_apart else super().batch_size

    @property
    def shows_params(self) -> bool:
        return False

    def hand_on(self) -> NoReturn:
        raise UnsupportedError(
            "This optimizer's state belongs to flat shards, so what it trains cannot change. To start "
            "afresh, make a new engine, and load its checkpoint with load_optimizer_states=False."
        )

    @contextmanager
    def stepping(self) -> Iterator[None]:
        with self.calling():
            self._use_deepspeed_groups()
            yield
        self.store.masters.relink_moments()

    def step(self, batch: Sequence[Master]) -> None:
        used, optimizer = self.store.gradients.with_gradient, self.store.masters.optimizer_of(batch[0])
        stepped = [master for master in batch if not used.isdisjoint(master.indices)]
        with ExitStack() as stack:
            stack.enter_context(self._holding(hand_over(self.store, stepped).gradients))
            for master in batch:
                if used.isdisjoint(master.indices):
                    stack.enter_context(_without_gradient(master.tensor))
                elif not used.issuperset(master.indices):
                    stack.enter_context(_restored(optimizer, master, used))
            group = optimizer.param_groups[batch[0].group]
            if self.store.masters.empties_groups:
                group["params"] = [batch[0].tensor]
                stack.callback(group.update, params=[])
            elif self.store.masters.are_stepped_apart:
                stack.callback(setattr, optimizer, "param_groups", optimizer.param_groups)
                optimizer.param_groups = [group]
            self.steps_begun += 1
            optimizer.step()

    def call(self, name: str, work: Callable[[], Any]) -> tuple[bool, Any]:
        with self.calling():
            return False, work()

    def save(self, stock: Stock) -> tuple[dict[str, Any], Record | None]:
        return stock(), None

    def gather_states(self, indices: Collection[int]) -> AbstractContextManager[None]:
        raise UnsupportedError(
            "This optimizer's state belongs to flat shards, so no parameter has one of its own. To start "
            "afresh, make a new engine, and load its checkpoint with load_optimizer_states=False."
        )

    def _reset_groups(self) -> None:
        self._use_deepspeed_groups()

    def _is_partial(self, key: object) -> bool:
        return id(key) in self.store.index_of


@contextmanager
def _without_gradient(tensor: Tensor) -> Iterator[None]:
    grad, tensor.grad = tensor.grad, None
    try:
        yield
    finally:
        tensor.grad = grad


@contextmanager
def _restored(optimizer: Any, master: Master, used: set[int]) -> Iterator[None]:
    """Undo what a step within does to the weights and moments of a master's unused parameters."""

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
