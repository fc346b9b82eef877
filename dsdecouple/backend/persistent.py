"""ZeRO-3's persistent parameters, which stock's update releases and then gathers with a collective each."""

from collections import defaultdict
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import deepspeed.comm as dist
import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from dsdecouple.overrides import overridden

_ALIGNMENT = 64  # Elements. Kernels are faster on aligned weights, and some take no others.


class Persistent:
    """They stay gathered through the update, as views of a buffer that one all-gather renews."""

    def __init__(self, params: Iterable[Any], device: torch.device) -> None:
        self._params = {id(param): param for param in params}
        self._device = device
        self._buckets: list[_Bucket] = []

    def release_the_others(self, offload: Any, foreign: Iterable[Any]) -> None:
        """As `offload.partition_all_parameters()`. Other engines renew their own persistent ones."""
        released, kept = [], {*self._params, *(id(param) for param in foreign if param.ds_persist)}
        for param in offload.module.parameters():
            param.ds_active_sub_modules.clear()
            stays = id(param) in kept and param.ds_status is ZeroParamStatus.AVAILABLE
            if not stays and param.ds_status is not ZeroParamStatus.NOT_AVAILABLE:
                released.append(("", param))
        module = SimpleNamespace(
            named_parameters=lambda recurse: released,
            ds_external_parameters=offload.module.ds_external_parameters,
        )
        with overridden(offload, module=module):
            offload.partition_all_parameters()

    def gather(self) -> None:
        if not self._buckets:
            alike = defaultdict(list)
            for param in self._params.values():
                alike[param.ds_process_group, param.ds_tensor.dtype, param.ds_tensor.device].append(param)
            self._buckets = [_Bucket(params, self._device) for params in alike.values()]
        for bucket in self._buckets:
            bucket.gather()

    def forget_buffers(self) -> None:
        """Each then lives only as long as a parameter is a view of it."""
        self._buckets = []


class _Bucket:
    def __init__(self, params: list[Any], device: torch.device) -> None:
        self._params, self._group = params, params[0].ds_process_group
        self._ranks = dist.get_world_size(self._group)
        self._sizes = [param.ds_tensor.ds_numel for param in params]
        room = [-(-size * self._ranks // _ALIGNMENT) * _ALIGNMENT for size in self._sizes]
        buffer = torch.empty(sum(room), dtype=params[0].ds_tensor.dtype, device=device)
        self._by_rank, self._whole = [], []
        for param, size, part in zip(params, self._sizes, buffer.split(room), strict=True):
            self._by_rank.append(part[: size * self._ranks].view(self._ranks, size))
            self._whole.append(part[: param.ds_numel].view(param.ds_shape))

    @torch.no_grad()
    def gather(self) -> None:
        own = torch.cat([param.ds_tensor for param in self._params])
        own = own.to(self._whole[0].device, non_blocking=True)
        gathered = own.new_empty(self._ranks * own.numel())
        dist.allgather_fn(gathered, own, group=self._group)
        torch.split_with_sizes_copy(gathered.view(self._ranks, -1), self._sizes, dim=1, out=self._by_rank)
        for param, whole in zip(self._params, self._whole, strict=True):
            param.data, param.ds_status = whole, ZeroParamStatus.AVAILABLE
