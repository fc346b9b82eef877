"""Carries edits of whole ZeRO-3 parameters into their partitions, which a release does not."""

from collections.abc import Collection, Iterable
from typing import Any

import deepspeed.comm as dist
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor

from dsdecouple.gradients.fingerprints import Fingerprints


class Wholes:
    """The parameters that stay whole between forwards. `among` narrows a call to some of them."""

    def __init__(self, persistent: Collection[Any], held: Collection[Any]) -> None:
        self.includes_persistent = False
        """A stock loop loses its edits to those."""
        self._persistent = dict.fromkeys(persistent)
        self._held = held
        self._fingerprints = Fingerprints()

    def note(self, among: Iterable[Any] | None = None) -> None:
        self._fingerprints.note({param.ds_id: _own_run(param) for param in self._chosen(among)})

    def keep_edits(self, among: Iterable[Any] | None = None) -> None:
        params = {
            param.ds_id: param
            for param in self._chosen(among)
            if param.ds_status == ZeroParamStatus.AVAILABLE
            and (self.includes_persistent or param in self._held)
        }
        runs = {key: _own_run(param) for key, param in params.items()}
        edited = {key: runs[key] for key in self._fingerprints.changed(runs)}
        for key, run in edited.items():
            params[key].ds_tensor.detach()[: run.numel()].copy_(run)
        self._fingerprints.note(edited)
        forget_second_copies(params.values())  # Edited or not: the edit may be in another rank's run.

    def _chosen(self, among: Iterable[Any] | None) -> list[Any]:
        return [
            param
            for param in ([*self._persistent, *self._held] if among is None else among)
            if (param in self._persistent or param in self._held)
            and param.ds_tensor.dtype == param.dtype  # A frozen one may be quantized.
        ]


def forget_second_copies(params: Iterable[Any]) -> None:
    """Hierarchical partitioning (hpZ) gathers from a second copy, and makes a missing one at a release."""
    for param in params:
        param.ds_secondary_tensor = None


def _own_run(param: Any) -> Tensor:
    """This rank's part of a parameter: out of the whole where that is there, and without padding."""
    size = param.ds_tensor.ds_numel
    start = min(size * dist.get_rank(param.ds_process_group), param.ds_numel)
    numel = min(size, param.ds_numel - start)
    is_whole = param.ds_status == ZeroParamStatus.AVAILABLE
    run: Tensor = param.detach().reshape(-1)[start:] if is_whole else param.ds_tensor.detach()
    return run[:numel]
