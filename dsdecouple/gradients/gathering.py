"""Whole tensors on every rank, from their shards, a bucket at a time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import deepspeed.comm as dist
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from dsdecouple.backend.params import full_shape
from dsdecouple.backend.store import Store
from dsdecouple.buckets import in_buckets
from dsdecouple.shards import Shards

_BUCKET = 1 << 26


def gather(
    store: Store, shards: Shards, sharded_over: Mapping[int, ProcessGroup | None]
) -> Iterator[tuple[int, Tensor]]:
    """An fp32 copy for each key of `sharded_over`, on the engine's device."""
    by_group = defaultdict(list)
    for index, group in sorted(sharded_over.items()):
        by_group[group].append(index)
    for group, indices in by_group.items():
        for bucket in in_buckets(indices, lambda index: full_shape(store.params[index]).numel(), _BUCKET):
            yield from zip(bucket, _gather_bucket(store, bucket, shards, group), strict=True)


def _gather_bucket(
    store: Store, indices: Sequence[int], shards: Shards, group: ProcessGroup | None
) -> list[Tensor]:
    shapes = [full_shape(store.params[index]) for index in indices]
    sizes = [shape.numel() for shape in shapes]
    flat = torch.zeros(sum(sizes), dtype=torch.float32, device=store.engine.device)
    parts = flat.split(sizes)
    for index, part in zip(indices, parts, strict=True):
        if index in shards:
            shards[index].slice_of(part).copy_(shards[index].read())
    if group is not None:
        dist.all_reduce(flat, group=group)
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
