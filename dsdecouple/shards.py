"""This rank's share of each gradient, and where it sits in the optimizer's master weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from dsdecouple.requirements import uses

uses("torch", "_foreach_clamp_max_ _foreach_clamp_min_ _foreach_mul_")

_FP16_MAX = torch.finfo(torch.float16).max
# Under this largest value, fp16 rounds much of a tensor to subnormals or zero.
_FP16_SMALL = 2.0**-6
_SMALLEST_FACTOR, _LARGEST_FACTOR = 2.0**-64, 2.0**8


@dataclass(frozen=True, eq=False)
class Slot:
    """Where this rank's part of a parameter sits in the master weights.

    Elements `start` to `start + numel` of the flattened parameter are at `offset` in a master tensor.
    """

    index: int
    start: int
    numel: int
    offset: int


class Run(NamedTuple):
    """Elements `start` to `start + numel` of a flattened tensor."""

    tensor: Tensor
    start: int
    numel: int

    def flat(self) -> Tensor:
        return self.tensor.detach().contiguous().view(-1).narrow(0, self.start, self.numel)


@dataclass(eq=False)
class Master:
    """A tensor of master weights, which the inner optimizer updates."""

    tensor: Tensor
    indices: list[int]
    """The indices of the parameters that it stands for, on this rank or another."""
    group: int
    """The position of its group in the optimizer."""
    sharded_over: ProcessGroup | None = None
    slots: list[Slot] = field(default_factory=list)

    def shards_among(self, shards: "Shards") -> "list[Shard]":
        return [shards[slot.index] for slot in self.slots if slot.index in shards]

    def views_of(self, like: Tensor) -> list[Tensor]:
        """Each slot's part of a tensor that is laid out as this one. All of it keeps its shape and format."""
        like = like.detach()
        if len(self.slots) == 1 and self.slots[0].numel == like.numel():
            return [like]
        return [like.narrow(0, slot.offset, slot.numel) for slot in self.slots]

    def parts(self) -> list[Tensor]:
        """Each slot's part of the tensor itself."""
        return self.views_of(self.tensor)


@dataclass(frozen=True, eq=False)
class Placement:
    """How the ranks hold one parameter's reduced gradient."""

    sharded_over: ProcessGroup | None
    """The process group over which it is sharded, or None where each rank holds it whole."""
    counted: bool = True
    """Whether this rank adds it to norms. False for a copy that another rank adds."""


@dataclass(eq=False)
class Shard:
    """This rank's contiguous part of one gradient, whose true value is `data * factor`.

    The factor holds the inverse loss scale and any clip. It is applied when the gradient is cast for
    the optimizer, which saves a pass and keeps a clip from rounding or overflowing 16-bit data.
    """

    slot: Slot
    data: Tensor
    factor: float
    data_norm: Tensor | None = None
    """The 2-norm of `data`, where DeepSpeed has taken it on the way and nothing has changed since."""

    def read(self) -> Tensor:
        """The true values, as a flat copy in at least fp32."""
        values = self.data.reshape(-1).to(torch.promote_types(self.data.dtype, torch.float32), copy=True)
        return values if self.factor == 1.0 else values.mul_(self.factor)

    def write(self, values: Tensor, factor: float, *, strict: bool, largest: float | None = None) -> None:
        """Store true values under `factor`, or under another where fp16 would lose them.

        With `strict`, only an overflow is reason enough for another factor.
        """
        if self.data.dtype == torch.float16:
            largest = values.abs().max().item() if largest is None else largest
            stored = largest / factor
            if math.isfinite(largest) and (stored > _FP16_MAX or (not strict and 0 < stored < _FP16_SMALL)):
                factor = 2.0 ** (math.ceil(math.log2(largest)) - 14)
        self.data.copy_((values if factor == 1.0 else values / factor).reshape(self.data.shape))
        self.factor, self.data_norm = factor, None

    def rebase(self, factor: float) -> None:
        """Switch to another factor, and rescale the data so that the true value stays."""
        if self.factor != factor:
            self.data.mul_(self.factor / factor)
            self.factor, self.data_norm = factor, None

    def bound_factor(self) -> None:
        """Move an extreme factor's power of two into the data, which changes no digit.

        Norms square the data, which underflows for tiny data under a huge factor, and a tiny factor is
        itself 0 in fp32. fp16 data has no room for either, and its squares fit fp32.
        """
        is_extreme = 0 < abs(self.factor) < _SMALLEST_FACTOR or _LARGEST_FACTOR < abs(self.factor) < math.inf
        if is_extreme and self.data.dtype != torch.float16:
            exponent = math.floor(math.log2(abs(self.factor)))
            self.rebase(math.ldexp(self.factor, -min(max(exponent, -126), 127)))

    def slice_of(self, full: Tensor) -> Tensor:
        return full.reshape(-1).narrow(0, self.slot.start, self.slot.numel)


Shards: TypeAlias = dict[int, Shard]
"""This rank's shards, by the index of the parameter."""
Step: TypeAlias = Callable[[], None]
"""A call that has the optimizer update one master."""


def rebase_all(shards: Iterable[Shard], factor: float = 1.0) -> None:
    """Rebase many shards, in one operation for all that have the same factor now."""
    by_ratio = defaultdict(list)
    for shard in shards:
        if shard.factor != factor:
            by_ratio[shard.factor / factor].append(shard.data)
            shard.factor, shard.data_norm = factor, None
    multiply(by_ratio)


def write_all(shards: Sequence[Shard], values: Sequence[Tensor], factor: float) -> None:
    """Store true values in many shards as `Shard.write()` does, with at most one host sync.

    16-bit data stays under its own factor, so that what only a clip has changed is not rounded again.
    """
    largest: Sequence[float | None] = [None] * len(shards)
    if any(shard.data.dtype == torch.float16 for shard in shards):
        largest = torch.stack([each.abs().max().float() for each in values]).tolist()
    for shard, own, bound in zip(shards, values, largest, strict=True):
        keeps_factor = shard.data.itemsize == 2 and _SMALLEST_FACTOR < shard.factor <= factor
        shard.write(own.float(), shard.factor if keeps_factor else factor, strict=False, largest=bound)


def clamp_all(shards: Sequence[Shard], bound: float) -> None:
    """Clamp the shards' data in place. The bound is for the data, whatever its factor."""
    if tensors := [shard.data for shard in shards]:
        torch._foreach_clamp_min_(tensors, -bound)
        torch._foreach_clamp_max_(tensors, bound)
    for shard in shards:
        shard.data_norm = None


def multiply(by_factor: Mapping[float, list[Tensor]]) -> None:
    for factor, tensors in by_factor.items():
        if factor != 1.0:
            # Given a plain number, a CPU would first round it to the tensors' dtype.
            torch._foreach_mul_(tensors, torch.tensor(factor, dtype=torch.float64, device="cpu"))
