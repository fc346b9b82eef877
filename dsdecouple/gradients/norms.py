"""Norms of a sharded gradient, in one pass and one collective."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import deepspeed.comm as dist
import torch
from torch import Tensor

from dsdecouple.backend import parallelism
from dsdecouple.backend.store import Store
from dsdecouple.devices import device_of
from dsdecouple.devices.transfers import Readout, upload
from dsdecouple.shards import Shard

_FP32_MAX = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Measurement:
    """The norms that one collective has given, and the flags that went with them."""

    norms: list[float]
    finite: bool
    """Whether every shard that was looked at is finite, on every rank."""
    agreed: list[bool]
    """For each checksum, whether all ranks gave the same."""
    flags: list[float]
    """The store's `flags()`, reduced over all ranks. Empty if it was settled."""


@torch.no_grad()
def measure(
    store: Store,
    shards: Sequence[Shard],
    norm_type: float,
    selected: Collection[int] | None,
    checksums: Sequence[int],
    *,
    per_param: bool,
    along: Readout | None,
) -> Measurement:
    """The total norm of the selected shards, or the norm of each parameter. The host waits once."""
    shards = [shard for shard in shards if store.reduction.placements[shard.slot.index].counted]

    def attempt(*, exact: bool) -> Measurement:
        norms, bounds = _local_norms(store, shards, norm_type, exact=exact)
        if selected is not None and not all(chosen := [shard.slot.index in selected for shard in shards]):
            norms = norms.where(upload(chosen, torch.bool, norms.device), 0.0)
        if per_param:
            positions = upload([shard.slot.index for shard in shards], torch.long, norms.device)
            norms = norms.new_zeros(len(store.params)).index_copy_(0, positions, norms)
        return _combine(store, norms, bounds, norm_type, per_param, checksums, along)

    quick = norm_type == 2.0
    result = attempt(exact=not quick)
    # Squares can overflow fp32 where the gradient itself is finite.
    return attempt(exact=True) if quick and not result.finite and all(result.agreed) else result


def find_non_finite(store: Store, shards: Sequence[Shard]) -> list[int]:
    """The parameters of which any rank has a shard that is not finite in fp32."""
    largest = measure(store, shards, math.inf, None, (), per_param=True, along=None).norms
    return [index for index, value in enumerate(largest) if not value <= _FP32_MAX]


def _combine(
    store: Store,
    norms: Tensor,
    bounds: Tensor,
    norm_type: float,
    per_param: bool,
    checksums: Sequence[int],
    along: Readout | None,
) -> Measurement:
    by_maximum = norm_type == math.inf
    if by_maximum:
        # A maximum over ranks need not keep a NaN, so each travels as a flag beside its value.
        values = torch.stack([norms.nan_to_num(0.0, math.inf), norms.isnan().to(norms.dtype)])
        if not per_param:
            values = values.amax(1) if norms.numel() else norms.new_zeros(2)
    else:
        values = norms.pow(norm_type)
        values = values if per_param else values.sum()
    non_finite = (bounds <= _FP32_MAX).all().logical_not()
    # Numbers are all equal if their maximum is their minimum, or if their variance is zero.
    digits = [(checksum >> shift) & 0xFFFF for checksum in checksums for shift in (0, 16)]
    probes: list[float] = [*digits, *(-digit if by_maximum else digit * digit for digit in digits)]
    riders = upload(
        probes + ([] if store.reduction.is_settled else store.reduction.usage_flags()),
        norms.dtype,
        norms.device,
    )
    message = torch.cat([values.reshape(-1), non_finite.reshape(1), riders])
    group = parallelism.all_ranks(store.engine)
    dist.all_reduce(message, op=dist.ReduceOp.MAX if by_maximum else dist.ReduceOp.SUM, group=group)

    if along is None:
        received = message.tolist()
    else:
        *received, along.value = torch.cat(
            [message, along.tensor.to(message, non_blocking=True)[None]]
        ).tolist()
    count = values.numel()
    totals, flag, rest = received[:count], received[count], received[count + 1 :]
    echoes = [int(echo) for echo in rest[: len(probes)]]
    ranks = dist.get_world_size(group)
    same = [
        first == -second if by_maximum else first * first == ranks * second
        for first, second in zip(echoes[: len(digits)], echoes[len(digits) :], strict=True)
    ]
    if by_maximum:
        half = count // 2
        result = [math.nan if nan else total for total, nan in zip(totals[:half], totals[half:], strict=True)]
    else:
        result = [_root(total, norm_type) for total in totals]
    agreed = [all(same[at : at + 2]) for at in range(0, len(same), 2)]
    return Measurement(result, not flag, agreed, rest[len(probes) :])


def _root(total: float, norm_type: float) -> float:
    try:
        return math.pow(total, 1.0 / norm_type)
    except OverflowError:
        return math.inf


def _local_norms(
    store: Store, shards: Sequence[Shard], norm_type: float, *, exact: bool
) -> tuple[Tensor, Tensor]:
    """Each shard's norm, and a bound on its largest element, in fp64."""
    device = store.engine.device
    factors = upload([abs(shard.factor) for shard in shards], torch.float64, device)
    if not exact:
        found = iter(two_norms([shard.data for shard in shards if shard.data_norm is None]))
        known = [next(found) if shard.data_norm is None else shard.data_norm for shard in shards]
        norms = _stack(known, device) * factors
        return norms, norms
    tensors = [shard.data for shard in shards]
    largest = _stack([_largest(tensor) for tensor in tensors], device) * factors
    if norm_type == math.inf:
        return largest, largest
    return _stack([_exact_norm(tensor, norm_type) for tensor in tensors], device) * factors, largest


def two_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor's 2-norm, in one pass over it and in at least fp32."""
    kinds = [(tensor.is_cpu, tensor.dtype) for tensor in tensors]
    batches: dict[tuple[bool, torch.dtype], list[Tensor]] = {}
    for kind, tensor in zip(kinds, tensors, strict=True):
        batches.setdefault(kind, []).append(tensor)
    norms = {
        key: iter(device_of(batch[0]).two_norms(batch, torch.promote_types(key[1], torch.float32)))
        for key, batch in batches.items()
    }
    return [next(norms[kind]) for kind in kinds]


def _stack(scalars: Sequence[Tensor], device: torch.device) -> Tensor:
    if not scalars:
        return torch.zeros(0, dtype=torch.float64, device=device)
    if len({scalar.is_cpu for scalar in scalars}) > 1:  # A partial offload.
        scalars = [scalar.to(device, non_blocking=True) for scalar in scalars]
    return torch.stack(list(scalars)).to(device, torch.float64, non_blocking=True)


def _largest(tensor: Tensor) -> Tensor:
    low, high = tensor.aminmax()
    return torch.maximum(-low, high)


def _exact_norm(tensor: Tensor, norm_type: float) -> Tensor:
    # In parts, to bound the size of the fp64 copy.
    parts = tensor.reshape(-1).split(device_of(tensor).chunk_size)
    norms = torch.stack([torch.linalg.vector_norm(part, norm_type, dtype=torch.float64) for part in parts])
    norm: Tensor = torch.linalg.vector_norm(norms, norm_type)
    return norm
