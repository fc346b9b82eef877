"""Finds the weights that have been edited, also through `.data`, which no version counter sees."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dsdecouple.shards import Run
from dsdecouple.weights.checksums import Checksums, aligned, alignment_of


class _Noted(NamedTuple):
    alignment: int
    checksums: Checksums
    taken: Tensor


class Fingerprints:
    """Remembers a checksum under each key, to detect edits.

    All is cheapest for the runs of the last `note()`, unmoved.
    """

    def __init__(self) -> None:
        self._noted: dict[int, _Noted] = {}
        self._latest: list[tuple[Checksums, Tensor]] = []
        self._places: object = None
        """Where in memory the runs of the last `note()` were."""

    def note(self, runs: Mapping[int, Run]) -> None:
        if not runs:
            return
        runs = _contiguous(runs)
        if (places := _places(runs)) == self._places:
            for checksums, taken in self._latest:
                checksums.take(runs, out=taken)
            return
        self._latest, self._places = [], places
        for device, batch in _by_device(runs).items():
            checksums = Checksums(batch, device)
            self._latest.append((checksums, taken := checksums.take(batch)))
            raw = taken.view(torch.uint8)
            self._noted.update((key, _Noted(alignment_of(run), checksums, raw)) for key, run in batch.items())

    def any_changed(self, runs: Mapping[int, Run]) -> list[Tensor]:
        """Flags that are all false only if no run has changed. They take no host sync."""
        if not runs:
            return []
        runs = _contiguous(runs)
        if _places(runs) != self._places:
            return [torch.tensor(True, device="cpu")]
        return [checksums.take(runs).sub_(taken).count_nonzero().bool() for checksums, taken in self._latest]

    def changed(self, runs: Mapping[int, Run]) -> list[int]:
        """The keys of the runs that differ from what was noted under them."""
        noted, keys = self._noted, []
        runs = {
            key: aligned(run, noted[key].alignment) for key, run in _contiguous(runs).items() if key in noted
        }
        for device, batch in _by_device(runs).items():
            checksums = Checksums(batch, device)
            taken = checksums.take(batch).view(torch.uint8)
            parts = [checksums.parts_of(key, taken) for key in batch]
            earlier = (noted[key].checksums.parts_of(key, noted[key].taken) for key in batch)
            now = torch.cat([part for own in parts for part in own])
            before = torch.cat([part.to(device) for own in earlier for part in own])
            if not torch.equal(now, before):
                differences = (now != before).cpu().split([sum(map(len, own)) for own in parts])
                keys += [key for key, differs in zip(batch, differences, strict=True) if differs.any()]
        return keys


def _contiguous(runs: Mapping[int, Run]) -> Mapping[int, Run]:
    copies = {
        key: Run(run.flat(), 0, run.numel) for key, run in runs.items() if not run.tensor.is_contiguous()
    }
    return {**runs, **copies} if copies else runs


def _places(runs: Mapping[int, Run]) -> object:
    return [
        (key, tensor.data_ptr(), tensor.storage_offset(), tensor.dtype)
        for key, (tensor, _, _) in runs.items()
    ]


def _by_device(runs: Mapping[int, Run]) -> dict[torch.device, dict[int, Run]]:
    batches: defaultdict[torch.device, dict[int, Run]] = defaultdict(dict)
    for key, run in runs.items():
        batches[run.tensor.device][key] = run
    return batches
