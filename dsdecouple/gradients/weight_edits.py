"""Carries the loop's edits of weights into the master copies, from which an update would overwrite them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dsdecouple.gradients.fingerprints import Fingerprints
from dsdecouple.gradients.partitioning import Partitioning
from dsdecouple.gradients.store import Store


class WeightEdits:
    """Each rank looks after its own shard, so nothing is communicated.

    A weight that differs from its master has not therefore been edited: DeepSpeed's setters write to the
    master alone. So the weights are compared with what they were.
    """

    def __init__(self, store: Store | None, partitioning: Partitioning | None) -> None:
        self._store = None if store is None or store.updates_in_place else store
        self._partitioning = partitioning
        self._fingerprints = Fingerprints()
        self._wanted = False
        """In a stock loop an update overwrites edits, and its bits are to stay."""
        self._masters_may_be_stale = False
        self._start_afresh()

    def watch(self) -> None:
        """The loop has shown that it is no stock loop."""
        self._wanted = True
        if self._partitioning is not None:
            self._partitioning.wholes.includes_persistent = True
        if self._lost_track:
            self._start_afresh()

    def keep(self) -> None:
        if self._partitioning is not None:
            self._partitioning.wholes.keep_edits()
        if self._wanted:
            weights = self._weights()
            self._adopt(
                weights, weights if self._masters_may_be_stale else self._fingerprints.changed(weights)
            )
            self._masters_may_be_stale = False

    @contextmanager
    def keeping_those_to(self, indices: Iterable[int]) -> Iterator[None]:
        """Keep the edits made within, and in a stock loop no others."""
        if self._wanted:
            yield
            return
        chosen, before = set(indices), Fingerprints()
        before.note({index: weight for index, weight in self._weights().items() if index in chosen})
        try:
            yield
        finally:
            weights = self._weights()
            self._adopt(weights, before.changed(weights))

    def after_update(self) -> None:
        self._masters_may_be_stale = False
        if not self._wanted:
            self._lost_track = True
            return
        if self._store is not None:
            self._store.reattach_weights()
        self._start_afresh()

    def after_load(self) -> None:
        # On ZeRO-0, a load without the optimizer's states leaves the masters as they were.
        self._masters_may_be_stale = self._store is not None and self._store.exposed
        self._start_afresh()

    def _start_afresh(self) -> None:
        """DeepSpeed has written the weights, so any change from here on is the loop's."""
        if self._partitioning is not None:
            self._partitioning.wholes.note()
        self._fingerprints.note(self._weights())
        self._lost_track = False

    def _adopt(self, weights: dict[int, Tensor], indices: Iterable[int]) -> None:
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
        self._fingerprints.note(edited)

    def _weights(self) -> dict[int, Tensor]:
        return {} if self._store is None else self._store.copied_weights()
