"""Gathers many ZeRO-3 parameters in one collective, where stock's `all_gather()` makes one for each."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import deepspeed.comm as dist
import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor

from dsdecouple.backend.params import native_data, unwatched
from dsdecouple.buckets import GATHER_BUCKET, in_buckets
from dsdecouple.overrides import Stock
from dsdecouple.requirements import is_before


def waiting_for_each(
    stock: Stock, _init: Any, param_list: Sequence[Tensor], *args: Any, **kwargs: Any
) -> None:
    """Gather these parameters, and wait for each.

    Before 0.19.8, stock waits only for the last of these gathers, and gloo ends them in any order.
    """
    is_in_order = not is_before("0.19.8") or torch.distributed.get_backend() == "nccl"
    for params in [param_list] if is_in_order else ([param] for param in param_list):
        stock(params, *args, **kwargs)


class Bucket:
    """Parameters that are `alike()` and gathered in one collective.

    Each has a flat tensor of its `padded_size()` to become its data.
    """

    def __init__(self, params: list[Any], flats: Sequence[Tensor]) -> None:
        self._params, self._group = params, params[0].ds_process_group
        self._ranks = dist.get_world_size(self._group)
        self._sizes = [param.ds_tensor.ds_numel for param in params]
        self._by_rank = [flat.view(self._ranks, size) for flat, size in zip(flats, self._sizes, strict=True)]
        self._whole = [
            flat[: param.ds_numel].view(param.ds_shape) for param, flat in zip(params, flats, strict=True)
        ]

    @torch.no_grad()
    def gather(self) -> None:
        own = torch.cat([param.ds_tensor for param in self._params])
        own = own.to(self._whole[0].device, non_blocking=True)
        gathered = own.new_empty(self._ranks * own.numel())
        dist.allgather_fn(gathered, own, group=self._group)
        torch.split_with_sizes_copy(gathered.view(self._ranks, -1), self._sizes, dim=1, out=self._by_rank)
        with unwatched():
            for param, whole in zip(self._params, self._whole, strict=True):
                native_data.__set__(param, whole)
                param.ds_status = ZeroParamStatus.AVAILABLE


def alike(params: Iterable[Any]) -> Iterable[list[Any]]:
    by_kind = defaultdict(list)
    for param in params:
        by_kind[param.ds_process_group, param.ds_tensor.dtype, param.ds_tensor.device].append(param)
    return by_kind.values()


def padded_size(param: Any) -> int:
    return int(param.ds_tensor.ds_numel * dist.get_world_size(param.ds_process_group))


def has_plain_partition(param: Any) -> bool:
    """Whether a parameter's partition is in memory and has its dtype.

    A frozen one may be quantized, and one of an engine without an optimizer swapped out.
    """
    return bool(param.ds_tensor.dtype == param.dtype and param.ds_tensor.final_location != "nvme")


def gather_weights(params: Sequence[Any], device: torch.device) -> None:
    """Gather parameters in buckets, each into its own memory, so that it can be saved or released alone."""
    plain = []
    for param in params:
        if has_plain_partition(param):
            plain.append(param)
        else:
            param.all_gather()
    for own in alike(plain):
        for bucket in in_buckets(own, padded_size, GATHER_BUCKET):
            if len(bucket) == 1:  # Stock needs no second copy for that.
                bucket[0].all_gather()
            else:
                flats = [torch.empty(padded_size(each), dtype=each.dtype, device=device) for each in bucket]
                Bucket(bucket, flats).gather()
