"""The passes over large tensors, with no shortcut. Each takes a few operations for any number of tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from dsdecouple.requirements import uses
from dsdecouple.shards import Master, Shard, Step, multiply

uses("torch", "_foreach_copy_ _foreach_norm _foreach_zero_")

Exchange: TypeAlias = Callable[[Sequence[Sequence[Tensor]], Sequence[ProcessGroup]], None]
"""Gives every rank each group's partitions of the weights."""


class Device:
    """The operations for which a kind of device may have a shortcut."""

    chunk_size = 1 << 24
    """The most elements of which a wider copy is made at once."""

    def two_norms(self, tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
        """The 2-norm of each of these tensors of one dtype, summed in `dtype`."""
        return torch._foreach_norm(tensors, 2, dtype=dtype)

    def column_sums(self, rows: Tensor, out: Tensor) -> None:
        torch.sum(rows, 0, out=out)

    def weight_exchange(self, size: int, groups: Sequence[ProcessGroup]) -> Exchange | None:
        """What beats DeepSpeed's all-gather of this many bytes, if anything does."""
        return None

    def piecewise_step(self, optimizer: Any, master: Master, shards: Sequence[Shard]) -> Step | None:
        """What steps this master without a whole copy of its gradient, if that is faster here."""
        return None


def assemble(shards_of: Mapping[Master, Sequence[Shard]]) -> list[Tensor]:
    """A new gradient for each master, made of its shards, which come in their order there."""
    gradients = [torch.empty_like(master.tensor, requires_grad=False) for master in shards_of]
    fill(zip(gradients, shards_of.values(), strict=True))
    return gradients


def fill(targets: Iterable[tuple[Tensor, Iterable[Shard]]], start: int = 0) -> None:
    """Copy shards to targets that stand for a master's elements from `start` on. The gaps become zeros."""
    sources, parts, gaps = [], [], []
    by_factor: defaultdict[float, list[Tensor]] = defaultdict(list)
    for target, shards in targets:
        size, filled = target.numel(), 0
        own_parts: defaultdict[float, list[Tensor]] = defaultdict(list)
        for shard in shards:
            source, offset = shard.data, shard.slot.offset - start
            if offset >= size:
                break
            if offset > filled:
                gaps.append(target[filled:offset])
            first, filled = max(offset, 0), min(offset + shard.slot.numel, size)
            part = target
            if offset or source.shape != target.shape:  # Otherwise they may have any memory format.
                source, part = source.reshape(-1), target[first:filled]
                if filled - first < shard.slot.numel:
                    source = source[first - offset : filled - offset]
            sources.append(source)
            parts.append(part)
            own_parts[shard.factor].append(part)
        if filled < size:
            gaps.append(target[filled:] if filled else target)
        for factor, scaled in own_parts.items():
            by_factor[factor] += scaled if len(own_parts) > 1 else [target]
    if gaps:
        torch._foreach_zero_(gaps)
    if parts:
        torch._foreach_copy_(parts, sources)
    multiply(by_factor)
