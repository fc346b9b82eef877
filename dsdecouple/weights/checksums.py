"""Checksums of many tensors, in one read of them and a few operations for each storage.

A storage is read as rows of 8-byte words. A tensor's checksum is the sum of each column over its whole rows,
and a copy of its *edges*, the bytes before and after these. So it has less than 40 KB.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dsdecouple.devices import device_of
from dsdecouple.shards import Run

_WORDS = 1021  # A prime, so that two rows of a weight that change places seldom share their columns.
_ROW = 8 * _WORDS
_FEWEST_ROWS = 4  # A shorter tensor is all edge, since its copy costs less than a sum of its own.
_BLOCK = 16  # Rows. A plain sum over each block is faster than adding rows one by one to their tensor's sum.


def alignment_of(run: Run) -> int:
    """The byte of a row at which a run starts. Checksums compare only between runs that agree in this."""
    return _start_of(run) % _ROW


def aligned(run: Run, alignment: int) -> Run:
    if alignment_of(run) == alignment:
        return run
    skipped = alignment // run.tensor.itemsize
    copy = Run(run.tensor.new_empty(skipped + run.numel), skipped, run.numel)
    copy.flat().copy_(run.flat())
    return copy


def _start_of(run: Run) -> int:
    return (int(run.tensor.storage_offset()) + run.start) * run.tensor.itemsize


class _Extent(NamedTuple):
    """The range of bytes that one run takes in its storage."""

    start: int
    end: int
    key: int

    @property
    def rows(self) -> range:
        rows = range(-(-self.start // _ROW), self.end // _ROW)
        return rows if len(rows) >= _FEWEST_ROWS else range(0)


class Checksums:
    """A plan for taking the checksums of runs of contiguous tensors on one device.

    It holds no view, so their memory can be freed.
    """

    def __init__(self, runs: Mapping[int, Run], device: torch.device) -> None:
        self._device, self._stretches = device, []
        self._places: dict[int, tuple[int, int, int]] = {}
        """Each run's row of the sums, and where its edges start and end. Row 0 is for scrap."""
        self._sums, self._copied = 1, 0
        for extents in _in_stretches(runs):
            owners = {}
            for extent in extents:
                rows, start = extent.rows, self._copied
                self._copied += extent.end - extent.start - _ROW * len(rows)
                self._places[extent.key] = self._sums if rows else 0, start, self._copied
                if rows:
                    owners[self._sums] = rows
                    self._sums += 1
            self._stretches.append(_Stretch(extents, owners, device))

    @torch.no_grad()
    def take(self, runs: Mapping[int, Run], out: Tensor | None = None) -> Tensor:
        """Compute the checksums of all runs, as one tensor of 8-byte words."""
        sums = torch.zeros(self._sums, _WORDS, dtype=torch.int64, device=self._device)
        edges = [edge for stretch in self._stretches for edge in stretch.read(runs[stretch.key].tensor, sums)]
        padding = sums[0].zero_().view(torch.uint8)[: -self._copied % 8]
        parts = [sums.view(-1).view(torch.uint8), *edges, padding]
        return torch.cat(parts, out=None if out is None else out.view(torch.uint8)).view(torch.int64)

    def parts_of(self, key: int, taken: Tensor) -> list[Tensor]:
        """One run's checksum, as views of the bytes that `take()` has given."""
        row, start, end = self._places[key]
        edges = taken[self._sums * _ROW + start : self._sums * _ROW + end]
        return [edges, taken[row * _ROW : (row + 1) * _ROW]] if row else [edges]


def _in_stretches(runs: Mapping[int, Run]) -> Iterator[list[_Extent]]:
    by_storage = defaultdict(list)
    for key, run in runs.items():
        start, storage = _start_of(run), run.tensor.untyped_storage()
        extent = _Extent(start, start + run.numel * run.tensor.itemsize, key)
        by_storage[storage.data_ptr(), storage.nbytes()].append(extent)
    for extents in by_storage.values():
        stretch: list[_Extent] = []
        for extent in sorted(extents):
            if stretch and extent.start < stretch[-1].end:  # Parameters can share memory.
                yield stretch
                stretch = []
            stretch.append(extent)
        yield stretch


class _Stretch:
    """Runs that follow each other in one storage. `owners` has the rows that go into each sum."""

    def __init__(self, extents: list[_Extent], owners: dict[int, range], device: torch.device) -> None:
        self.key, self._owners = extents[0].key, owners
        self._start = at = extents[0].start
        self._sizes = [0]
        """The numbers of bytes to copy and bytes to pass over, in turn."""
        for extent in extents:
            rows = extent.rows
            cuts = (extent.start, rows.start * _ROW, rows.stop * _ROW) if rows else (extent.start,)
            for start, end in zip(cuts[::2], (*cuts[1::2], extent.end), strict=True):
                if start > at:
                    self._sizes += [start - at, 0]
                self._sizes[-1] += end - start
                at = end
        self._size = at - self._start
        spans = list(owners.values())
        self._rows = range(spans[0].start, spans[-1].stop) if spans else range(0)
        if len(owners) > 1:
            self._plan_sums(device)

    def _plan_sums(self, device: torch.device) -> None:
        owners = torch.zeros(len(self._rows), dtype=torch.int64, device="cpu")
        for owner, rows in self._owners.items():
            owners[rows.start - self._rows.start : rows.stop - self._rows.start] = owner
        blocks = owners[: len(owners) - len(owners) % _BLOCK].view(-1, _BLOCK)
        is_pure = (blocks == blocks[:, :1]).all(1)
        of_blocks = blocks[:, 0] * is_pure
        self._takes_blocks = 4 * int(is_pure.sum()) > 3 * len(blocks)
        if self._takes_blocks:
            blocks[is_pure] = 0
        loose = owners.nonzero().view(-1)
        of_rows = owners[loose] if self._takes_blocks else owners
        self._of_blocks, self._loose, self._of_rows = (
            index.to(device, non_blocking=True) for index in (of_blocks, loose, of_rows)
        )

    def read(self, tensor: Tensor, sums: Tensor) -> list[Tensor]:
        """Fill in the sums, given any tensor in the storage. Returns the edges."""
        raw = tensor.view(-1).view(torch.uint8)
        if self._rows:
            rows = raw.as_strided((len(self._rows), _ROW), (_ROW, 1), self._rows.start * _ROW)
            self._add(rows.view(torch.int64), sums)
        if raw.numel() != self._size or raw.storage_offset() != self._start:
            raw = raw.as_strided((self._size,), (1,), self._start)
        return list(raw.split_with_sizes(self._sizes)[::2]) if len(self._sizes) > 1 else [raw]

    def _add(self, rows: Tensor, sums: Tensor) -> None:
        if len(self._owners) == 1:
            device_of(rows).column_sums(rows, out=sums[next(iter(self._owners))])
            return
        if self._takes_blocks:
            blocks = rows[: _BLOCK * len(self._of_blocks)].view(-1, _BLOCK, _WORDS)
            sums.index_add_(0, self._of_blocks, blocks.sum(1))
            rows = rows.index_select(0, self._loose)
        sums.index_add_(0, self._of_rows, rows)
