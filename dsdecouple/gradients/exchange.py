"""The exchange of updated weights that ends an update on ZeRO-1 and ZeRO-2."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import deepspeed.comm as dist
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from dsdecouple.overrides import overridden

_LARGE = 4 << 20  # Bytes. Below this, one collective is as fast as several.


def exchanging_in_place(optimizer: Any, flat_groups: Sequence[Tensor]) -> AbstractContextManager[None]:
    """gloo's all-gather fills a temporary as large as its result. A broadcast from each rank needs none."""
    on_gloo = all(torch.distributed.get_backend(group) == "gloo" for group in optimizer.real_dp_process_group)
    if not on_gloo or sum(flat.nbytes for flat in flat_groups) < _LARGE:
        return nullcontext()
    return overridden(sys.modules[type(optimizer).__module__], all_gather_dp_groups=broadcast_partitions)


def broadcast_partitions(
    partitioned_param_groups: Sequence[Sequence[Tensor]],
    dp_process_group: Sequence[ProcessGroup],
    **_unused: object,
) -> None:
    works = [
        dist.broadcast(partition.detach(), dist.get_global_rank(group, rank), group, async_op=True)
        for partitions, group in zip(partitioned_param_groups, dp_process_group, strict=True)
        for rank, partition in enumerate(partitions)
        if len(partitions) > 1
    ]
    for work in works:
        work.wait()
