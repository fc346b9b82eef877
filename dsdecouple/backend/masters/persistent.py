"""ZeRO-3's persistent parameters, which stock's update releases and then gathers with a collective each."""

from types import SimpleNamespace
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from dsdecouple.backend.weight_gathers import Bucket, alike, has_plain_partition, padded_size
from dsdecouple.backend.wrapper import Wrapper
from dsdecouple.overrides import overridden

_ALIGNMENT = 64  # Elements. Kernels are faster on aligned weights, and some take no others.


class Persistent:
    """An engine's persistent parameters, kept gathered as views of a buffer that one all-gather renews.

    Frozen ones are renewed too, since a program may write their partitions, as for a moving average.
    """

    def __init__(self, wrapper: Wrapper) -> None:
        self._wrapper = wrapper
        self._buffered: list[int] = []
        """The `id` of each parameter that `_buckets` is for."""
        self._buckets: list[Bucket] = []

    def release_the_others(self) -> None:
        """Do as `partition_all_parameters()` does. Other engines renew those that they keep gathered."""
        offload, released = self._wrapper.optimizer.parameter_offload, []
        foreign: list[Any] = self._wrapper.foreign_params
        kept = {id(param) for param in self._renewed()}
        kept.update(id(param) for param in foreign if param.ds_persist or param.is_external_param)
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
        params = self._renewed()
        if (ids := list(map(id, params))) != self._buffered:
            self._buckets = [_in_one_buffer(own, self._wrapper.engine.device) for own in alike(params)]
            self._buffered = ids
        for bucket in self._buckets:
            bucket.gather()
        persistent = self._wrapper.optimizer.persistent_parameters
        if others := [param for param in persistent if param.ds_status is ZeroParamStatus.NOT_AVAILABLE]:
            others[0].all_gather(others)

    def forget_buffers(self) -> None:
        """Let each buffer live only as long as a parameter is a view of it."""
        self._buckets, self._buffered = [], []

    def _renewed(self) -> list[Any]:
        """Those that go in the buffers: all but other engines', and frozen ones that are quantized."""
        wrapper = self._wrapper
        foreign = set(map(id, wrapper.foreign_params))
        return [
            param
            for param in wrapper.optimizer.persistent_parameters
            if id(param) in wrapper.index_of or (id(param) not in foreign and has_plain_partition(param))
        ]


def _in_one_buffer(params: list[Any], device: torch.device) -> Bucket:
    sizes = list(map(padded_size, params))
    room = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    buffer = torch.empty(sum(room), dtype=params[0].ds_tensor.dtype, device=device)
    return Bucket(params, [part[:size] for size, part in zip(sizes, buffer.split(room), strict=True)])
