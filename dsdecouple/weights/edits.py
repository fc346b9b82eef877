"""Carries the loop's edits of weights into DeepSpeed's copies, from which they would be overwritten.

An edit of a gathered ZeRO-3 parameter goes into its partition, and any edit into the master weights. Each
rank looks after its own shard, so nothing is communicated. A weight that differs from its master has not
therefore been edited, since DeepSpeed's setters write to the master alone. So weights are compared with what
they were.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from dsdecouple.backend.engine import Backend
from dsdecouple.backend.params import forget_second_copies, is_gathered
from dsdecouple.weights.fingerprints import Fingerprints


class WeightEdits:
    def __init__(self, backend: Backend) -> None:
        self._store = backend.store if backend.has_store and not backend.store.updates_in_place else None
        self._partitioning = backend.partitioning
        self._of_weights, self._of_gathered = Fingerprints(), Fingerprints()
        self._is_on = False
        """Off until `switch_on()`: unmodified loops must stay bit-identical to DeepSpeed."""
        self._masters_may_be_stale = False
        self._start_afresh()

    def switch_on(self) -> None:
        self._is_on = True
        if self._lost_track:
            self._start_afresh()

    def sync_masters(self) -> None:
        self.write_back_gathered()
        if self._is_on:
            weights = self._weights()
            edited = weights if self._masters_may_be_stale else self._of_weights.changed(weights)
            self._write_masters(weights, edited)
            self._masters_may_be_stale = False

    def write_back_gathered(self, among: Iterable[Tensor] | None = None) -> None:
        """Before ZeRO-3 releases parameters, which writes nothing back."""
        if (partitioning := self._partitioning) is None:
            return
        params = {
            id(param): param
            for param in partitioning.always_gathered(among)
            if is_gathered(param) and (self._is_on or partitioning.is_held(param))
        }
        parts = {key: partitioning.own_part(param) for key, param in params.items()}
        edited = {key: parts[key] for key in self._of_gathered.changed(parts)}
        for key, part in edited.items():
            partitioning.write_partition(params[key], part)
        self._of_gathered.note(edited)
        forget_second_copies(params.values())  # Edited or not: the edit may be in another rank's part.

    @contextmanager
    def holding(self, params: Sequence[Tensor]) -> Iterator[None]:
        """Keep ZeRO-3 parameters gathered, and keep the edits to them."""
        if self._partitioning is None:
            yield
            return
        self.write_back_gathered(params)
        with self._partitioning.holding(params):
            self._note_gathered(params)
            try:
                yield
            finally:
                self.write_back_gathered(params)

    @contextmanager
    def tracking_edits_of(self, indices: Iterable[int]) -> Iterator[None]:
        """Keep the edits made within, even before `switch_on()`."""
        if self._is_on:
            yield
            return
        chosen, before = set(indices), Fingerprints()
        before.note({index: weight for index, weight in self._weights().items() if index in chosen})
        try:
            yield
        finally:
            weights = self._weights()
            self._write_masters(weights, before.changed(weights))

    def after_update(self) -> None:
        if self._partitioning is not None:
            self._partitioning.gather_held()
        self._masters_may_be_stale = False
        if not self._is_on:
            self._lost_track = True
            return
        if self._store is not None:
            self._store.reattach_weights()
        self._start_afresh()

    def after_load(self, params: Iterable[Tensor]) -> None:
        if self._partitioning is not None:
            self._partitioning.gather_held(anew=True)
            forget_second_copies(params)  # DeepSpeed keeps those of frozen ones.
        # On ZeRO-0, a load without the optimizer's states leaves the masters as they were.
        self._masters_may_be_stale = self._store is not None and self._store.uses_dot_grad
        self._start_afresh()

    def _start_afresh(self) -> None:
        """DeepSpeed has written the weights, so any change from here on is the loop's."""
        self._note_gathered()
        self._of_weights.note(self._weights())
        self._lost_track = False

    def _note_gathered(self, among: Iterable[Tensor] | None = None) -> None:
        if (partitioning := self._partitioning) is not None:
            parts = {id(param): partitioning.own_part(param) for param in partitioning.always_gathered(among)}
            self._of_gathered.note(parts)

    def _write_masters(self, weights: dict[int, Tensor], indices: Iterable[int]) -> None:
        edited = {index: weights[index] for index in indices}
        if self._store is None or not edited:
            return
        for master in self._store.masters:
            tensor = master.tensor.detach()
            for slot in (slot for slot in master.slots if slot.index in edited):
                is_whole = slot.numel == tensor.numel()  # It may then have any memory format.
                target = tensor if is_whole else tensor.narrow(0, slot.offset, slot.numel)
                weight = edited[slot.index].to(target.device).view(target.shape)
                # An element that was not edited keeps the bits that only the master has.
                torch.where(target.to(weight.dtype) == weight, target, weight.to(target.dtype), out=target)
        self._of_weights.note(edited)

    def _weights(self) -> dict[int, Tensor]:
        return {} if self._store is None else self._store.copied_weights()
