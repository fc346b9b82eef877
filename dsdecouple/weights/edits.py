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
from dsdecouple.backend.mode import Mode
from dsdecouple.backend.params import drop_secondary_partitions, is_gathered
from dsdecouple.backend.partitioning import order_gathers_after_writes
from dsdecouple.devices.transfers import Readout
from dsdecouple.shards import Run
from dsdecouple.weights.fingerprints import Fingerprints


class WeightEdits:
    """Finds the edits of one engine's weights by their fingerprints, and writes them back."""

    def __init__(self, backend: Backend) -> None:
        self._store = (
            backend.store if backend.has_store and not backend.store.masters.are_the_params else None
        )
        self._partitioning, self._device = backend.partitioning, backend.engine.device
        self._of_weights, self._of_gathered = Fingerprints(), Fingerprints()
        self._mode = backend.mode
        self._masters_may_be_stale = False
        self._start_afresh()

    @property
    def _keeps_edits(self) -> bool:
        return self._mode.value is not Mode.STOCK  # An unmodified loop must keep DeepSpeed's bits.

    def catch_up(self) -> None:
        """Take the weights as they are, if stock's updates have moved them unwatched."""
        if self._lost_track:
            self._start_afresh()

    def may_have_edits(self) -> Readout:
        """Whether `sync_masters()` could have anything to do, as it has not in most updates."""
        if not self._keeps_edits or self._masters_may_be_stale:
            return Readout(torch.tensor(True, device="cpu"))
        flags = self._of_weights.any_changed(self._weights()) + self._of_gathered.any_changed(
            self._gathered()
        )
        if not flags:
            return Readout(torch.tensor(False, device="cpu"))
        return Readout(torch.stack([flag.to(self._device, non_blocking=True) for flag in flags]).any())

    def sync_masters(self) -> None:
        """Write every edit to the partitions and the master weights."""
        self.write_back_gathered()
        if self._keeps_edits:
            weights = self._weights()
            edited = weights if self._masters_may_be_stale else self._of_weights.changed(weights)
            self._write_masters(weights, edited)
            self._masters_may_be_stale = False

    def write_back_gathered(self, among: Iterable[Tensor] | None = None) -> None:
        """Write edits of gathered ZeRO-3 parameters to their partitions, as a release would not."""
        if (partitioning := self._partitioning) is None:
            return
        params = {
            key: param
            for key, param in partitioning.always_gathered(among).items()
            if is_gathered(param) and (self._keeps_edits or partitioning.is_held(param))
        }
        if not params:
            return
        if self._store is not None:
            self._store.masters.forget_weight_buffers()
        parts = partitioning.own_parts(params)
        edited = {key: parts[key] for key in self._of_gathered.changed(parts)}
        for key, part in edited.items():
            partitioning.write_partition(params[key], part.flat())
        order_gathers_after_writes()
        self._of_gathered.note(edited)
        drop_secondary_partitions(params.values())  # Edited or not: the edit may be in another rank's part.

    @contextmanager
    def holding(self, params: Sequence[Tensor]) -> Iterator[None]:
        """Keep ZeRO-3 parameters gathered, and keep the edits to them."""
        if self._partitioning is None:
            yield
            return
        self.write_back_gathered(params)
        with self._partitioning.holding(params):
            self._of_gathered.note(self._gathered(params))
            try:
                yield
            finally:
                self.write_back_gathered(params)

    @contextmanager
    def tracking_edits_of(self, indices: Iterable[int]) -> Iterator[None]:
        """Keep the edits made within, even in a stock loop."""
        if self._keeps_edits:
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
            order_gathers_after_writes()
            self._partitioning.gather_held()
        self._masters_may_be_stale = False
        if not self._keeps_edits:
            self._lost_track = True
            return
        if self._store is not None:
            self._store.masters.reattach_weights()
        self._start_afresh()

    def after_load(self, params: Iterable[Tensor]) -> None:
        if self._partitioning is not None:
            order_gathers_after_writes()
            self._partitioning.gather_held(anew=True)
            drop_secondary_partitions(params)  # DeepSpeed keeps those of frozen ones.
        # On ZeRO-0, a load without the optimizer's states leaves the masters as they were.
        self._masters_may_be_stale = self._store is not None and self._store.gradients.uses_dot_grad
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Fingerprint the weights, so that any change from here on counts as the loop's."""
        self._of_gathered.note(self._gathered())
        self._of_weights.note(self._weights())
        self._lost_track = False

    def _gathered(self, among: Iterable[Tensor] | None = None) -> dict[int, Run]:
        partitioning = self._partitioning
        return {} if partitioning is None else partitioning.own_parts(partitioning.always_gathered(among))

    def _write_masters(self, weights: dict[int, Run], indices: Iterable[int]) -> None:
        edited = {index: weights[index] for index in indices}
        if self._store is not None and edited:
            self._store.masters.take_edits(edited)
            self._of_weights.note(edited)

    def _weights(self) -> dict[int, Run]:
        return {} if self._store is None else self._store.masters.copied_weights()
