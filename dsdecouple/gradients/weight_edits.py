"""Carries the loop's edits of weights into the master copies, from which an update would overwrite them."""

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
        self.start_afresh()

    def watch(self) -> None:
        """The loop has shown that it is no stock loop."""
        self._wanted = True
        if self._lost_track:
            self.start_afresh()

    def start_afresh(self) -> None:
        """DeepSpeed has written the weights, so any change from here on is the loop's."""
        if self._partitioning is not None:
            self._partitioning.note_wholes()
        self._fingerprints.note(self._weights())
        self._lost_track = False

    def after_update(self) -> None:
        if self._wanted:
            self.start_afresh()
        else:
            self._lost_track = True

    def keep(self) -> None:
        if not self._wanted:
            return
        if self._partitioning is not None:
            self._partitioning.keep_edits()
        weights = self._weights()
        edited = {index: weights[index] for index in self._fingerprints.changed(weights)}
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
