"""Puts an engine's gradient in its parameters' `.grad`, and takes it back with the loop's edits."""

# ruff: noqa: B027 (ZeRO-0 has nothing to do in the empty methods.)

from abc import ABC, abstractmethod
from collections.abc import Collection

import torch
from torch import Tensor

from dsdecouple.backend.buffers.zero0 import DotGradBuffer
from dsdecouple.backend.params import assign_grad, check_gradient, set_grad_dtype
from dsdecouple.backend.whole import WholeStore
from dsdecouple.gradients.agreement import require_same_on_all_ranks
from dsdecouple.gradients.gathering import gather_gradients
from dsdecouple.gradients.ledger import Ledger
from dsdecouple.shards import Shards, write_all


class DotGrads(ABC):
    """The gradient is in `.grad` between `to_dot_grad()` and `to_store()`, and otherwise in the store."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._store = ledger, ledger.store
        self._are_wide = False

    @abstractmethod
    def fetch(self, indices: Collection[int] | None = None) -> None:
        """Get the store's gradient, which has changed, for the next `to_dot_grad()`. All ranks call this."""

    def to_dot_grad(self) -> None:
        self._widen(True)

    def to_store(self) -> None:
        self.narrow()

    def narrow(self) -> None:
        """Have autograd cast what it accumulates to each parameter's type again."""
        self._widen(False)

    def require_usable(self) -> None:
        """Raise if what is in `.grad` cannot be written back. All ranks call this."""

    def write_back(self, indices: Collection[int] | None = None) -> None:
        """Copy what `.grad` had at `to_store()` to the store."""

    def discarded(self, *, set_to_none: bool) -> None:
        """Follow the store, which has dropped its gradient since `to_store()`."""

    def _settle(self) -> None:
        self._ledger.norm(2.0)  # This finds what is not finite, before the loop's own clip can spread it.
        self._store.gradients.drop_unused()

    def _widen(self, wide: bool) -> None:
        """Let the loop assign a `.grad` of any type to a 16-bit parameter, or stop that."""
        if wide != self._are_wide and (
            self._store.loss_scale.active or not self._store.masters.are_the_params
        ):
            self._are_wide = wide
            for param in self._store.params:
                if param.dtype.itemsize == 2:
                    set_grad_dtype(param, None if wide else param.dtype)


class ReplicatedDotGrads(DotGrads):
    """ZeRO-0's, where `.grad` is the gradient anyway, and lacks only the reduction and the unscaling."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        assert isinstance(self._store.gradients, DotGradBuffer)
        self._gradients = self._store.gradients

    def fetch(self, indices: Collection[int] | None = None) -> None:
        self._settle()

    def to_dot_grad(self) -> None:
        super().to_dot_grad()
        self._gradients.take_true_values(True)
        self._gradients.unscale()

    def to_store(self) -> None:
        self._gradients.collect()  # While what the loop has assigned still counts as true values.
        self._gradients.take_true_values(False)
        super().to_store()


class GatheredDotGrads(DotGrads):
    """Those of ZeRO 1 to 3. While the whole tensors are in `.grad`, the shards are stale."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._whole = WholeStore(self._store)
        self._wholes: dict[int, Tensor] = {}
        self._shards: Shards = {}

    @torch.no_grad()
    def fetch(self, indices: Collection[int] | None = None) -> None:
        store, earlier = self._store, self._wholes
        if indices is None:
            self._settle()
            indices = range(len(store.params))
        self._shards = store.gradients.collect()
        self._wholes = {index: earlier[index] for index in earlier.keys() - set(indices)}
        for index, whole in gather_gradients(
            store, self._shards, store.gradients.with_gradient.intersection(indices)
        ):
            # As in torch, a gradient stays one tensor from one backward to the next, and pins no other.
            is_reusable = index in earlier and earlier[index].dtype == whole.dtype
            self._wholes[index] = earlier[index].copy_(whole) if is_reusable else whole.clone()

    def to_dot_grad(self) -> None:
        super().to_dot_grad()
        if self._ledger.store is not self._whole:
            for index, param in enumerate(self._store.params):
                assign_grad(param, self._wholes.pop(index, None))
            self._ledger.work_on(self._whole, stale=self._shards)

    def to_store(self) -> None:
        self._wholes = self._grads()
        self._whole.gradients.discard(set_to_none=True)
        self._ledger.work_on(self._store, stale={})
        super().to_store()

    def require_usable(self) -> None:
        grads, params = self._grads(), self._store.params
        for index, grad in grads.items():
            check_gradient(f"The .grad of {self._store.name_of(index)}", grad, params[index])
        require_same_on_all_ranks(self._whole, grads)

    @torch.no_grad()
    def write_back(self, indices: Collection[int] | None = None) -> None:
        store = self._store
        if not self._wholes and indices is None:
            if store.gradients.with_gradient:
                store.gradients.discard(set_to_none=True)
            self._shards = {}
            return
        chosen = set(range(len(store.params)) if indices is None else indices)
        self._shards = store.gradients.ensure_gradients(chosen & self._wholes.keys())
        store.gradients.drop((chosen & store.gradients.with_gradient) - self._wholes.keys())
        shards = [self._shards[index] for index in sorted(chosen & self._shards.keys())]
        values = [shard.slice_of(self._wholes[shard.slot.index]) for shard in shards]
        write_all(shards, values, store.gradients.inverse_scale)

    @torch.no_grad()
    def discarded(self, *, set_to_none: bool) -> None:
        self._shards = {}
        if set_to_none:
            self._wholes = {}
        for grad in self._wholes.values():
            grad.zero_()

    def _grads(self) -> dict[int, Tensor]:
        return {index: param.grad for index, param in enumerate(self._store.params) if param.grad is not None}
