"""Shortcuts for CPUs, where caches and page faults decide the time, and long fp32 sums lose digits."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsdecouple.buckets import in_buckets
from dsdecouple.devices import piecewise
from dsdecouple.devices.plain import Device, Exchange
from dsdecouple.shards import Master, Shard, Step

_CHUNK = 1 << 19  # Few enough elements to stay in the cache between two operations on them.
_ROW = 1024  # Rows of this length are summed in fp32, and combined in fp64.
_SHORT = 4 * _ROW
_STREAMS = 16  # torch walks down each column, and a CPU prefetches only a few rows.
_LARGE_EXCHANGE = 4 << 20  # Bytes. Below this, one collective is as fast as several.


class Cpu(Device):
    chunk_size = _CHUNK

    def two_norms(self, tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
        short = [tensor for tensor in tensors if tensor.numel() <= _SHORT]
        long = [tensor for tensor in tensors if tensor.numel() > _SHORT]
        of_short = iter(super().two_norms(short, dtype) if short else ())
        of_long = iter(_norms_by_rows(long, dtype) if long else ())
        return [next(of_short if tensor.numel() <= _SHORT else of_long) for tensor in tensors]

    def column_sums(self, rows: Tensor, out: Tensor) -> None:
        folded = len(rows) - len(rows) % _STREAMS
        if folded > 2 * _STREAMS:
            by_stream = rows[:folded].view(-1, _STREAMS, rows.size(1)).sum(1)
            rows = torch.cat([by_stream, rows[folded:]]) if folded < len(rows) else by_stream
        super().column_sums(rows, out)

    def weight_exchange(self, size: int, groups: Sequence[dist.ProcessGroup]) -> Exchange | None:
        on_gloo = all(dist.get_backend(group) == "gloo" for group in groups)
        return broadcast_partitions if on_gloo and size >= _LARGE_EXCHANGE else None

    def piecewise_step(self, optimizer: Any, master: Master, shards: Sequence[Shard]) -> Step | None:
        if not piecewise.suits(optimizer, master.tensor):
            return None
        return partial(piecewise.step, optimizer, master, shards)


def broadcast_partitions(by_group: Sequence[Sequence[Tensor]], groups: Sequence[dist.ProcessGroup]) -> None:
    """All-gather by a broadcast from each rank. gloo's own fills a temporary as large as its result."""
    works = [
        dist.broadcast(partition.detach(), group=group, group_src=rank, async_op=True)
        for partitions, group in zip(by_group, groups, strict=True)
        for rank, partition in enumerate(partitions)
        if len(partitions) > 1
    ]
    for work in filter(None, works):
        work.wait()


def _norms_by_rows(tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """The 2-norms, through one buffer, since a few operations for each would take longer than the sums."""
    buffer = torch.empty(0, dtype=dtype, device="cpu")
    row_norms = []
    for parts in in_buckets(
        (part for tensor in tensors for part in _in_whole_rows(tensor)), torch.numel, _CHUNK
    ):
        chunk = parts[0]
        if len(parts) > 1 or chunk.dtype != dtype:
            sizes = [part.numel() for part in parts]
            chunk = buffer.resize_(sum(sizes))
            torch._foreach_copy_(chunk.split_with_sizes(sizes), parts)
        row_norms.append(torch.linalg.vector_norm(chunk.view(-1, _ROW), dim=1))
    rows = torch.tensor([-(-tensor.numel() // _ROW) for tensor in tensors], device="cpu")
    return torch.segment_reduce(torch.cat(row_norms).double().square_(), "sum", lengths=rows).sqrt_().unbind()


def _in_whole_rows(tensor: Tensor) -> Sequence[Tensor]:
    flat = tensor if tensor.dim() == 1 else tensor.reshape(-1)
    rest = flat.numel() % _ROW
    if not rest:
        return flat.split(_CHUNK) if flat.numel() > _CHUNK else [flat]
    return [*flat[:-rest].split(_CHUNK), torch.constant_pad_nd(flat[-rest:], (0, _ROW - rest))]
