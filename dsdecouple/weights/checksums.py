"""Checksums of many tensors, in one read of them and a few operations for each storage.

A storage is read as rows of 8-byte words. A tensor's checksum is the sum of each column over its whole rows,
and a copy of the bytes before and after these. So it has at most 24 KB.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from dsdecouple.devices import device_of

_WORDS = 1021  # A prime, so that two rows of a weight that change places seldom share their columns.
_ROW = 8 * _WORDS


def alignment_of(flat: Tensor) -> int:
    """The byte of a row at which it starts. Checksums compare only between tensors that agree in this."""
    return int(flat.storage_offset()) * flat.itemsize % _ROW


def aligned(flat: Tensor, alignment: int) -> Tensor:
    if alignment_of(flat) == alignment:
        return flat
    skipped = alignment // flat.itemsize
    return flat.new_empty(skipped + flat.numel())[skipped:].copy_(flat)


class Checksums:
    """Of flat, contiguous tensors on one device. It holds views of them, to take the checksums again."""

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        self._edges: list[Tensor] = []
        self._extents: dict[int, tuple[int, int, int]] = {}
        """Each tensor's row of the sums, or 0, and where its edges start and end in their copy."""
        by_storage: defaultdict[int, list[tuple[int, int, int, Tensor]]] = defaultdict(list)
        owners = copied = 0
        for key, flat in tensors.items():
            raw = flat.view(torch.uint8)
            offset, size = int(raw.storage_offset()), raw.numel()
            first, end = -(-offset // _ROW), (offset + size) // _ROW
            if first < end:
                owners += 1
                by_storage[raw.data_ptr() - offset].append((first, end, owners, raw))
                self._edges += [raw[: first * _ROW - offset], raw[end * _ROW - offset :]]
                size -= (end - first) * _ROW
            else:
                self._edges.append(raw)
            self._extents[key] = (owners if first < end else 0, copied, copied + size)
            copied += size
        self._words = _WORDS * (1 + owners)
        self._copied = copied
        self._sums = torch.empty(1 + owners, _WORDS, dtype=torch.int64, device=raw.device)
        self._adders = [adder for spans in by_storage.values() for adder in self._adders_for(spans)]

    def take(self) -> Tensor:
        """All of them, as words."""
        self._sums.zero_()
        for add in self._adders:
            add()
        padding = self._sums[0].zero_().view(torch.uint8)[: -self._copied % 8]
        return torch.cat([self._sums.view(-1).view(torch.uint8), *self._edges, padding]).view(torch.int64)

    def split(self, taken: Tensor) -> dict[int, list[Tensor]]:
        """Each tensor's, as views of bytes."""
        sums, edges = taken[: self._words].view(torch.uint8), taken[self._words :].view(torch.uint8)
        return {
            key: [edges[start:end], sums[row * _ROW : (row + 1) * _ROW]] if row else [edges[start:end]]
            for key, (row, start, end) in self._extents.items()
        }

    def _adders_for(self, spans: list[tuple[int, int, int, Tensor]]) -> list[Callable[[], object]]:
        runs: list[list[tuple[int, int, int, Tensor]]] = []
        for span in sorted(spans, key=lambda span: span[0]):
            if not runs or span[0] < runs[-1][-1][1]:  # Parameters can share memory.
                runs.append([])
            runs[-1].append(span)
        adders = []
        for run in runs:
            (start, _, _, raw), count = run[0], run[-1][1] - run[0][0]
            rows = raw.as_strided((count, _ROW), (_ROW, 1), start * _ROW).view(torch.int64)
            owned = {owner: range(first - start, end - start) for first, end, owner, _ in run}
            adders.append(device_of(rows).row_adder(rows, owned, self._sums))
        return adders
