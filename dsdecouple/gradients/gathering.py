"""Whole tensors on every rank, from their shards, a bucket at a time."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import deepspeed.comm as dist
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from dsdecouple.backend import parallelism
from dsdecouple.backend.params import full_shape
from dsdecouple.backend.store import Store
from dsdecouple.buckets import GATHER_BUCKET, in_buckets
from dsdecouple.devices.transfers import upload
from dsdecouple.shards import Shards


def gather(
    store: Store, shards: Shards, sharded_over: Mapping[int, ProcessGroup | None]
) -> Iterator[tuple[int, Tensor]]:
    """Whole fp32 copies, one for each key of `sharded_over`, on the engine's device."""
    for bucket, group in _buckets(store, sharded_over):
        flat, wholes = _lay_out(store, bucket, shards)
        if group is not None:
            dist.all_reduce(flat, group=group)
        yield from wholes.items()


def gather_gradients(store: Store, shards: Shards, indices: Collection[int]) -> Iterator[tuple[int, Tensor]]:
    """The whole gradients of those that any rank has used. Late ones and the usage flags travel along."""
    reduction, usage, divisor = store.reduction, store.reduction.usage, parallelism.divisor(store.engine)
    for bucket, group in _buckets(
        store, {index: reduction.placements[index].sharded_over for index in indices}
    ):
        doubted = [index for index in bucket if index in usage.in_doubt]
        flat, wholes = _lay_out(store, bucket, shards, spare=len(doubted))
        flags = flat[flat.numel() - len(doubted) :]
        if doubted:
            flags.copy_(upload([index in usage.reached for index in doubted], flat.dtype, flat.device))
        for index in reduction.late.keys() & wholes.keys():
            wholes[index].view(-1).add_(reduction.late[index].read(), alpha=1 / divisor)
        if group is not None:
            dist.all_reduce(flat, group=group)
        summed = zip(doubted, flags.tolist(), strict=True) if reduction.lacks_any(doubted) else ()
        reduction.resolve(doubted, unused=[index for index, flag in summed if not flag])
        yield from ((index, whole) for index, whole in wholes.items() if index not in usage.unused)


def _buckets(
    store: Store, sharded_over: Mapping[int, ProcessGroup | None]
) -> Iterator[tuple[list[int], ProcessGroup | None]]:
    by_group = defaultdict(list)
    for index, group in sorted(sharded_over.items()):
        by_group[group].append(index)
    for group, indices in by_group.items():
        for bucket in in_buckets(
            indices, lambda index: full_shape(store.params[index]).numel(), GATHER_BUCKET
        ):
            yield bucket, group


def _lay_out(
    store: Store, indices: Sequence[int], shards: Shards, spare: int = 0
) -> tuple[Tensor, dict[int, Tensor]]:
    """Zeros, but for this rank's shards, and each parameter's view of them."""
    shapes = [full_shape(store.params[index]) for index in indices]
    sizes = [shape.numel() for shape in shapes]
    flat = torch.zeros(sum(sizes) + spare, dtype=torch.float32, device=store.engine.device)
    wholes = {}
    for index, part, shape in zip(indices, flat.split([*sizes, spare]), shapes, strict=False):
        if index in shards:
            shards[index].slice_of(part).copy_(shards[index].read())
        wholes[index] = part.view(shape)
    return flat, wholes
