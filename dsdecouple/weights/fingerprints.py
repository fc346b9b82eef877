"""Finds the weights that have been edited, also through `.data`, which no version counter sees."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from dsdecouple.shards import Run
from dsdecouple.weights.checksums import Checksums, aligned, alignment_of


class Fingerprints:
    """Remembers a checksum under each key."""

    def __init__(self) -> None:
        self._noted: dict[int, tuple[int, list[Tensor]]] = {}
        self._watched: list[tuple[Checksums, Tensor]] = []
        self._places: object = None
        """Where in memory the watched runs are."""

    def note(self, runs: Mapping[int, Run]) -> None:
        if runs:
            self._note(runs)

    def watch(self, runs: Mapping[int, Run]) -> None:
        """Note them, and keep views that make this and `any_changed()` cheap while they stay in place."""
        places = _places(runs)
        if places is not None and places == self._places:
            for checksums, taken in self._watched:
                taken.copy_(checksums.take())  # In place, since `_noted` has views of it.
        else:
            batches = self._note(runs)
            if places is not None:
                self._watched, self._places = batches, places

    def unwatch(self) -> None:
        """The views would keep memory that is about to be given up."""
        self._watched, self._places = [], None

    def any_changed(self, runs: Mapping[int, Run]) -> list[Tensor]:
        """Flags, all false only if none has. The host does not wait for them."""
        if runs and (self._places is None or _places(runs) != self._places):
            return [torch.tensor(True, device="cpu")]
        return [checksums.take().ne_(taken).any() for checksums, taken in self._watched]

    def changed(self, runs: Mapping[int, Run]) -> list[int]:
        """The keys of those that differ from what was noted under them."""
        noted = self._noted
        flats = {key: aligned(run.flat(), noted[key][0]) for key, run in runs.items() if key in noted}
        keys = []
        for batch in _by_device(flats):
            checksums = Checksums(batch)
            parts_of = checksums.split(checksums.take())
            now = torch.cat([part for parts in parts_of.values() for part in parts])
            before = torch.cat([part.to(now.device) for key in parts_of for part in noted[key][1]])
            if not torch.equal(now, before):
                sizes = [sum(map(len, parts)) for parts in parts_of.values()]
                differences = (now != before).cpu().split(sizes)
                keys += [key for key, differs in zip(parts_of, differences, strict=True) if differs.any()]
        return keys

    def _note(self, runs: Mapping[int, Run]) -> list[tuple[Checksums, Tensor]]:
        self.unwatch()
        batches = []
        for batch in _by_device({key: run.flat() for key, run in runs.items()}):
            checksums = Checksums(batch)
            batches.append((checksums, taken := checksums.take()))
            for key, parts in checksums.split(taken).items():
                self._noted[key] = alignment_of(batch[key]), parts
        return batches


def _places(runs: Mapping[int, Run]) -> object:
    """None if a flat view of one of them would be a copy."""
    if not all(tensor.is_contiguous() for tensor, _, _ in runs.values()):
        return None
    return list(runs), [tensor.data_ptr() for tensor, _, _ in runs.values()]


def _by_device(flats: Mapping[int, Tensor]) -> list[dict[int, Tensor]]:
    batches: defaultdict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for key, flat in flats.items():
        if flat.numel():
            batches[flat.device][key] = flat
    return list(batches.values())
