"""The passes over large tensors, with no shortcut."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from dsdecouple.requirements import uses
from dsdecouple.shards import Master, Shard, Shards

uses("torch", "_foreach_norm")

GradientOf: TypeAlias = Callable[[Master], Tensor]
Exchange: TypeAlias = Callable[[Sequence[Sequence[Tensor]], Sequence[ProcessGroup]], None]
"""Gives every rank each group's partitions of the weights."""


class Device:
    chunk_size = 1 << 24
    """The most elements of which a wider copy is made at once."""

    def two_norms(self, tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
        """Of tensors of one dtype, summed in `dtype`."""
        return torch._foreach_norm(tensors, 2, dtype=dtype)

    def column_sums(self, rows: Tensor) -> Tensor:
        return rows.sum(0)

    def weight_exchange(self, size: int, groups: Sequence[ProcessGroup]) -> Exchange | None:
        """What beats DeepSpeed's all-gather of this many bytes, if anything does."""
        return None

    def master_gradients(self, optimizer: Any, shards: Shards) -> AbstractContextManager[GradientOf]:
        """Around the optimizer's step: gives what makes each master tensor's `.grad`."""
        return nullcontext(partial(self.assemble, shards=shards))

    def assemble(self, master: Master, shards: Shards, into: Tensor | None = None) -> Tensor:
        """Build a master tensor's gradient in one pass. Padding and absent shards become zeros."""
        gradient = torch.empty_like(master.tensor, requires_grad=False) if into is None else into
        if not gradient.is_contiguous():
            return gradient.copy_(self.assemble(master, shards, gradient.contiguous()))
        self.fill(gradient.view(-1), 0, master.shards_among(shards))
        return gradient

    def fill(self, target: Tensor, start: int, shards: Iterable[Shard]) -> None:
        """`target` stands for a master's elements from `start` on. The shards come in their order there."""
        size, filled = target.numel(), 0
        for shard in shards:
            offset = shard.slot.offset - start
            if offset >= size:
                break
            if offset > filled:
                target[filled:offset].zero_()
            first, filled = max(offset, 0), min(offset + shard.slot.numel, size)
            source = shard.data.reshape(-1)[first - offset : filled - offset]
            self.copy_scaled(source, shard.factor, target[first:filled])
        if filled < size:
            target[filled:].zero_()

    def copy_scaled(self, source: Tensor, factor: float, target: Tensor) -> None:
        if factor == 1.0:
            target.copy_(source)
        elif source.dtype == target.dtype:
            torch.mul(source, factor, out=target)
        else:
            target.copy_(source).mul_(factor)
