"""Plain, whole tensors that are a parameter's `.grad` beside its shards.

The `grads` opt-in gathers them, and the program makes one by an assignment. Their edits pass no class of the
layer's, so they are found by a digest.
"""

import weakref
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from dsdecouple.backend.params import native_data
from dsdecouple.requirements import uses
from dsdecouple.weights.digests import as_numbers, digest

uses("torch", "_C._storage_Use_Count UntypedStorage._cdata")


class Wholes:
    """One engine's whole gradients, by the index of the parameter."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.stale: dict[int, Tensor] = {}
        """Those that a backward has outdated. As in torch, they get its result."""
        self.latest: int | None = None
        """The one that was assigned last. Every rank keeps it, whether its program holds it or not."""
        self._digests: dict[int, Tensor] = {}
        """Of each tensor, when the shards last had its values."""

    def add(self, index: int, tensor: Tensor) -> Tensor:
        """Make this tensor, which has the shards' values, the gradient. Returns its digest."""
        self.remove([index])
        self.tensors[index], self._digests[index] = tensor, digest(tensor)
        return self._digests[index]

    def note_assigned(self, index: int) -> None:
        self.latest = index

    def remove(self, indices: Collection[int] | None) -> None:
        if indices is None or self.latest in indices:
            self.latest = None
        for kept in (self.tensors, self.stale, self._digests):
            for index in list(kept) if indices is None else indices:
                kept.pop(index, None)

    def outdate(self) -> None:
        self.stale |= self.tensors
        self.tensors, self.latest = {}, None

    @torch.no_grad()
    def change(self, indices: Collection[int] | None, change: Callable[[Tensor], object]) -> None:
        """Make a change in place that the shards get too."""
        for index in self._among(indices):
            change(self.tensors[index])
            self._digests[index] = digest(self.tensors[index])

    def take_edited(self, indices: Collection[int] | None) -> dict[int, Tensor]:
        """The new digests of those that the program has edited, for the caller to store them."""
        chosen = self._digests.keys() if indices is None else self._digests.keys() & indices
        now = {index: digest(self._kept(index)[index]) for index in sorted(chosen)}
        changes = as_numbers([now[index] - self._digests[index] for index in now])
        self._digests |= now
        return {index: now[index] for index, change in zip(now, changes, strict=True) if change}

    def is_held(self, index: int) -> bool:
        """Whether the program still has this tensor, or any that shares its memory."""
        kept = self._kept(index)
        reference, kept[index] = weakref.ref(kept[index]), native_data.__get__(kept[index])
        if (tensor := reference()) is not None:
            kept[index] = tensor
            return True
        own_uses = 2  # The tensor, and the storage's Python object.
        return bool(torch._C._storage_Use_Count(kept[index].untyped_storage()._cdata) > own_uses)

    def _kept(self, index: int) -> dict[int, Tensor]:
        return self.tensors if index in self.tensors else self.stale

    def _among(self, indices: Collection[int] | None) -> list[int]:
        return list(self.tensors) if indices is None else [each for each in indices if each in self.tensors]
