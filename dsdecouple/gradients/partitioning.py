"""When ZeRO-3 holds parameters whole, in the backwards that stock does not expect."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus


class Partitioning:
    """The gathering and releasing of one ZeRO-3 engine's parameters."""

    def __init__(self, offload: DeepSpeedZeRoOffload) -> None:
        self.offload = offload
        self.built_second_order_graph = False
        self.releases_after = -1
        """The backward at whose end `release_unused()` is going to run."""
        self._holds: Counter[Any] = Counter()

    @classmethod
    def of(cls, engine: DeepSpeedEngine) -> "Partitioning | None":
        offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
        return cls(offload) if isinstance(offload, DeepSpeedZeRoOffload) else None

    @contextmanager
    def holding(self, params: Iterable[Any]) -> Iterator[None]:
        """Keep these parameters whole, through any forward and backward."""
        params = sorted(set(params), key=lambda param: param.ds_id)
        if any(param.ds_status == ZeroParamStatus.INFLIGHT for param in params):
            self._settle_prefetches()
        before = [(param, param.is_external_param, param.ds_status) for param in params]
        self._holds.update(params)
        for param in params:
            param.is_external_param = True  # ZeRO-3's hooks never release these.
        try:
            self.gather_held()
            yield
        finally:
            self._holds -= Counter(params)
            for param, was_external, status in before:
                param.is_external_param = was_external
                if status == ZeroParamStatus.NOT_AVAILABLE and not param.ds_active_sub_modules:
                    param.partition()

    @property
    def is_holding(self) -> bool:
        return bool(self._holds)

    @property
    def is_in_module_backward(self) -> bool:
        coordinator = self.offload.get_param_coordinator()
        return bool(coordinator._PartitionedParameterCoordinator__active_backward_submodules)

    def gather_held(self) -> None:
        """Gather what is being held, which an update releases all the same."""
        for param in self._holds:
            if param.ds_status == ZeroParamStatus.NOT_AVAILABLE:
                param.all_gather()

    def releases_any(self, module: torch.nn.Module) -> bool:
        params: Iterator[Any] = module.parameters()
        return any(not (param.ds_persist or param.is_external_param) for param in params)

    @staticmethod
    def allow_another_backward(module: Any) -> None:
        # ZeRO-3 gathers for a backward only as often as it has seen a forward.
        module.applied_pre_backward_ref_cnt += 1

    def release_counts(self) -> list[tuple[Any, int]]:
        """How many input gradients each module awaits before its release. A backward uses these up."""
        modules = self.offload.module.modules()
        return [(module, vars(module).get("ds_grads_remaining", 0)) for module in modules]

    @staticmethod
    def restore_release_counts(counts: list[tuple[Any, int]]) -> None:
        for module, count in counts:
            module.ds_grads_remaining = count

    def release_unused(self) -> None:
        """Release what a backward has gathered or prefetched for parts of the graph that never ran."""
        self.offload.release_backward_leftovers()
        self._settle_prefetches()
        for param in self.offload.module.parameters():
            kept = param.ds_persist or param.is_external_param or param.ds_active_sub_modules
            if param.ds_status == ZeroParamStatus.AVAILABLE and not kept:
                param.partition()

    def _settle_prefetches(self) -> None:
        self.offload.get_param_coordinator()._clean_inflight_param_registry()
