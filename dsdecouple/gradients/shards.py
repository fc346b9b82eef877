"""This rank's share of each gradient, and where it sits in the optimizer's master weights."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

# Few enough elements to stay in a CPU's cache between two operations on them.
CPU_CHUNK = 1 << 19

_FP16_MAX = torch.finfo(torch.float16).max
# Under this largest value, fp16 rounds much of a tensor to subnormals or zero.
_FP16_SMALL = 2.0**-6
_SMALLEST_FACTOR, _LARGEST_FACTOR = 2.0**-64, 2.0**8


def full_shape(param: Tensor) -> torch.Size:
    """The shape of a parameter, also while ZeRO-3 has it partitioned."""
    return torch.Size(getattr(param, "ds_shape", param.shape))


def assign_grad(tensor: Tensor, grad: Tensor | None) -> None:
    """Set `.grad`, also where torch refuses: a whole one on a partitioned parameter, or a widened one."""
    if grad is None or (
        grad.shape == tensor.shape and (not tensor.is_leaf or tensor.grad_dtype in (None, grad.dtype))
    ):
        tensor.grad = grad
        return
    values, grad.data = grad.data, tensor.data.new_empty((), dtype=tensor.grad_dtype).expand(tensor.shape)
    tensor.grad = grad
    grad.data = values


def fill_missing_grads(params: Iterable[Tensor]) -> None:
    for param in params:
        if param.grad is None:
            assign_grad(param, param.data.new_zeros(full_shape(param)))


@dataclass(frozen=True, eq=False)
class Slot:
    """Elements `start` to `start + numel` of a flattened parameter, at `offset` in a master tensor."""

    index: int
    start: int
    numel: int
    offset: int


@dataclass(eq=False)
class Master:
    """A tensor that the inner optimizer updates."""

    tensor: Tensor
    indices: list[int]
    """The parameters that it stands for, on this rank or another."""
    slots: list[Slot] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Placement:
    """How the ranks hold one parameter's reduced gradient."""

    sharded_over: ProcessGroup | None
    """None where each rank holds it whole."""
    counted: bool = True
    """False for a copy that another rank adds to norms."""


@dataclass(eq=False)
class Shard:
    """A run of one gradient, worth `data * factor`.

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

    def read_into(self, target: Tensor, skip: int) -> None:
        source = self.data.reshape(-1)[skip : skip + target.numel()]
        if self.factor == 1.0:
            target.copy_(source)
        elif source.dtype == target.dtype:
            torch.mul(source, self.factor, out=target)
        elif target.is_cpu and source.numel() > CPU_CHUNK:
            for part, into in zip(source.split(CPU_CHUNK), target.split(CPU_CHUNK), strict=True):
                into.copy_(part).mul_(self.factor)
        else:
            target.copy_(source).mul_(self.factor)

    def write(self, values: Tensor, factor: float, *, strict: bool) -> None:
        """Store true values under `factor`, or under another where fp16 would lose them.

        With `strict`, only an overflow is reason enough for another factor.
        """
        if self.data.dtype == torch.float16:
            largest = values.abs().max().item()
            stored = largest / factor
            if math.isfinite(largest) and (stored > _FP16_MAX or (not strict and 0 < stored < _FP16_SMALL)):
                factor = 2.0 ** (math.ceil(math.log2(largest)) - 14)
        self.data.copy_((values if factor == 1.0 else values / factor).reshape(self.data.shape))
        self.factor, self.data_norm = factor, None

    def rebase(self, factor: float) -> None:
        """Keep the value, but under another factor."""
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

    def clamp_(self, bound: float) -> None:
        self.data.clamp_(-bound / self.factor, bound / self.factor)
        self.data_norm = None

    def slice_of(self, whole: Tensor) -> Tensor:
        return whole.reshape(-1).narrow(0, self.slot.start, self.slot.numel)


def assemble(master: Master, shards: dict[int, Shard], into: Tensor | None = None) -> Tensor:
    """Build a master tensor's gradient in one pass. Padding and absent shards become zeros."""
    gradient = torch.empty_like(master.tensor, requires_grad=False) if into is None else into
    if not gradient.is_contiguous():
        return gradient.copy_(assemble(master, shards, gradient.contiguous()))
    _fill(gradient.view(-1), 0, present(master.slots, shards))
    return gradient


def pieces_of(master: Master, shards: dict[int, Shard], buffer: Tensor) -> Iterator[tuple[int, Tensor]]:
    """The same gradient, as one filling of `buffer` after another, each with its offset."""
    ordered = present(master.slots, shards)
    ends = [shard.slot.offset + shard.slot.numel for shard in ordered]
    for start in range(0, master.tensor.numel(), buffer.numel()):
        piece = buffer[: master.tensor.numel() - start]
        _fill(piece, start, itertools.islice(ordered, bisect.bisect_right(ends, start), None))
        yield start, piece


def _fill(target: Tensor, start: int, shards: Iterable[Shard]) -> None:
    """`target` stands for a master's elements from `start` on, and the shards come in their order there."""
    size, filled = target.numel(), 0
    for shard in shards:
        offset = shard.slot.offset - start
        if offset >= size:
            break
        if offset > filled:
            target[filled:offset].zero_()
        filled = min(offset + shard.slot.numel, size)
        shard.read_into(target[max(offset, 0) : filled], skip=max(-offset, 0))
    if filled < size:
        target[filled:].zero_()


def present(slots: Iterable[Slot], shards: dict[int, Shard]) -> list[Shard]:
    return [shards[slot.index] for slot in slots if slot.index in shards]
