"""ZeRO-3's persistent parameters, which stock's update releases and then gathers with a collective each."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from dsdecouple.backend.weight_gathers import Bucket, alike, padded_size
from dsdecouple.overrides import overridden

_ALIGNMENT = 64  # Elements. Kernels are faster on aligned weights, and some take no others.


class Persistent:
    """They stay gathered through the update, as views of a buffer that one all-gather renews."""

    def __init__(self, params: Iterable[Any], device: torch.device) -> None:
        self._params = {id(param): param for param in params}
        self._device = device
        self._buckets: list[Bucket] = []

    def release_the_others(self, offload: Any, foreign: Iterable[Any]) -> None:
        """As `offload.partition_all_parameters()`. Other engines renew those that they keep gathered."""
        released = []
        kept = {*self._params, *(id(each) for each in foreign if each.ds_persist or each.is_external_param)}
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
            self._buckets = [_in_one_buffer(params, self._device) for params in alike(self._params.values())]
        for bucket in self._buckets:
            bucket.gather()

    def forget_buffers(self) -> None:
        """Each then lives only as long as a parameter is a view of it."""
        self._buckets = []


def _in_one_buffer(params: list[Any], device: torch.device) -> Bucket:
    sizes = list(map(padded_size, params))
    room = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    buffer = torch.empty(sum(room), dtype=params[0].ds_tensor.dtype, device=device)
    return Bucket(params, [part[:size] for size, part in zip(sizes, buffer.split(room), strict=True)])
