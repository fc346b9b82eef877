"""The `Sharded` tensors behind `.grad`: a parameter's gradient, and what one was when it was dropped."""

import weakref
from collections.abc import Callable, Sequence
from typing import NoReturn, Protocol

import deepspeed.comm as dist
import torch
from torch import Tensor

from dsdecouple.backend.parallelism import all_ranks, replicas_of
from dsdecouple.backend.params import full_shape
from dsdecouple.devices.transfers import upload
from dsdecouple.errors import PhaseOrderError, UnsupportedError
from dsdecouple.gradients.ledger import Ledger
from dsdecouple.gradients.requests import Requests, not_shared
from dsdecouple.weights.aliases import Alias
from dsdecouple.weights.sharded import Sharded
from dsdecouple.weights.stamps import Fact, Stamps


class Owner(Protocol):
    """What a `Gradient` needs of the engine's `.grad`."""

    def require_ready(self, call: str) -> None: ...
    def assign(self, index: int, value: Tensor) -> None: ...


class _OfParameter(Sharded):
    """A tensor that is split as one parameter's gradient is: unevenly below ZeRO-3, and not at all on 0."""

    def __init__(self, key: str, ledger: Ledger, index: int) -> None:
        store, param = ledger.store, ledger.store.params[index]
        self._sharded_over = store.reduction.placements[index].sharded_over
        super().__init__(key, self._sharded_over or replicas_of(store.engine, param), all_ranks(store.engine))
        self.index, self.name = index, f"the .grad of {store.name_of(index)}"
        self.shape, self.device = full_shape(param), torch.device(store.engine.device)
        self.dtype = torch.promote_types(param.dtype, torch.float32)
        is_even = store.engine.zero_optimization_partition_weights()
        self._split = super().split if is_even else (ledger.agreement.number, index)

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def split(self) -> object:
        return self._split

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(
            f"{what} would change or expose the memory of {self.name}, which ZeRO has partitioned. Use a "
            ".clone() of it, or make the call inside `with engine.gathered_grads():`."
        )

    def disagreement(self) -> Exception:
        return not_shared(self.name)


class Gradient(_OfParameter):
    """One parameter's gradient, with its true values. It follows every backward, clip and edit."""

    def __init__(self, ledger: Ledger, requests: Requests, index: int, owner: Owner) -> None:
        super().__init__(str(index), ledger, index)
        self._ledger, self._store, self._requests = ledger, ledger.store, requests
        self._owner = owner
        self._in_dot_grad: weakref.ref[Alias] | None = None

    def alias(self) -> Alias:
        """What `.grad` gives: the same object for as long as the program holds it."""
        alias = None if self._in_dot_grad is None else self._in_dot_grad()
        if alias is None or alias.source is not self:
            self._in_dot_grad = weakref.ref(alias := Alias.of(self))
        return alias

    def leave(self, key: str, *, is_readable: bool) -> None:
        """Give its aliases the present values for good, since the gradient is about to be replaced."""
        former = Dropped(key, self._ledger, self.index)
        if is_readable:
            former.take(self.span, self.padded(), self.facts())
        self.hand_aliases_to(former)

    # As a `Sharded`.

    @property
    def stamps(self) -> Stamps:
        return self._ledger.agreement.stamps_of(self.index)

    @property
    def revision(self) -> object:
        return self._ledger.revision

    @property
    def span(self) -> range:
        shard = self._store.gradients.collect([self.index]).get(self.index)
        return range(0) if shard is None else range(shard.slot.start, shard.slot.start + shard.slot.numel)

    def padded(self) -> Tensor:
        shard = self._store.gradients.collect([self.index]).get(self.index)
        if shard is None:
            return torch.empty(0, dtype=self.dtype, device=self.device)
        is_as_it_is = shard.factor == 1.0 and shard.data.dtype == self.dtype and shard.data.is_contiguous()
        return shard.data.view(-1) if is_as_it_is else shard.read()

    def keep(self, padded: Tensor) -> None:
        self._ledger.write(self.index, padded)

    def require_current(self) -> None:
        self._require_usable()
        if not self._store.gradients.is_reduced:
            self._requests.reduce(self.name)

    def before_write(self) -> None:
        self._require_usable()
        self._requests.allow_edits(self.name)

    def note_written(self, facts: Sequence[Fact], *, overwrites: bool, replaces_last: bool = False) -> None:
        if overwrites:
            self.stamps.forget(self.key)
        self.stamps.note(self.key, facts)

    def set_data_of(self, alias: Tensor, value: Tensor) -> None:
        if alias is not (own := self.alias()) or value.shape != self.shape:
            self.refuse("An assignment to .data")
        del self.aliases[id(own)]  # It alone goes on being the gradient.
        try:
            self._owner.assign(self.index, value)
        finally:
            self.aliases[id(own)], self._in_dot_grad = own, weakref.ref(own)

    def repeat_on_copy(self, edit: Callable[[Tensor], object]) -> None:
        def change(copy: Tensor) -> None:
            edit(values := copy.to(self.device, self.dtype).contiguous())
            copy.copy_(values)

        self._ledger.wholes.change([self.index], change)

    def read(self) -> Tensor:
        self._require_usable()
        if (wholes := self._ledger.wholes).latest == self.index:  # Ranks may have yet to average it.
            return wholes.tensors[self.index].detach().to(self.device, self.dtype, copy=True).contiguous()
        if self._sharded_over is not None:
            return self._requests.read(self.index, self.name)
        self.require_current()
        return self.padded().clone().view(self.shape)

    def total(self, order: float | None) -> Tensor | None:
        agreement = self._ledger.agreement
        is_whole = self._sharded_over is None or self._ledger.wholes.latest == self.index
        if is_whole or agreement.replicas_of(self.index) is not agreement.rendezvous:
            return None
        self._require_usable()
        if order is None:
            return self._requests.sum(self.index, self.name)
        return upload(self._requests.norm([self.index], order, self.name), self.dtype, self.device)

    def _require_usable(self) -> None:
        self._owner.require_ready(f"A use of {self.name}")
        self._ledger.agreement.require_intact()
        self._ledger.store_edits([self.index])


class Dropped(_OfParameter):
    """What a gradient was when it was dropped or replaced, for those who still hold it."""

    def __init__(self, key: str, ledger: Ledger, index: int) -> None:
        super().__init__(key, ledger, index)
        self._values: Tensor | None = None
        self._span = range(0)
        self._stamps = Stamps()  # Only a read compares them, since it goes into no update by itself.

    def take(self, span: range, values: Tensor, facts: Sequence[Fact]) -> None:
        self._span, self._values = span, values.clone()
        self._stamps.note(self.key, facts)
        self.offer()

    @property
    def stamps(self) -> Stamps:
        return self._stamps

    @property
    def span(self) -> range:
        return self._span

    def padded(self) -> Tensor:
        if self._values is None:
            raise PhaseOrderError(
                f"This tensor was {self.name}, which was dropped before ZeRO had reduced it. Take a .clone() "
                "of a gradient that is to outlive zero_grad()."
            )
        return self._values

    def read(self) -> Tensor:
        return self.padded().clone().view(self.shape) if self._sharded_over is None else super().read()

    def _gather(self) -> Tensor:
        whole = torch.zeros(self.shape.numel(), dtype=self.dtype, device=self.device)
        whole[self._span.start : self._span.stop] = self.padded()
        dist.all_reduce(whole, group=self._sharded_over)
        return whole
