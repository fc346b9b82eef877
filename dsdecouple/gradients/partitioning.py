"""When ZeRO-3 holds parameters whole, in the backwards that stock does not expect."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import z3_leaf_module

from dsdecouple.gradients.wholes import Wholes

_all: weakref.WeakValueDictionary[int, DeepSpeedZeRoOffload] = weakref.WeakValueDictionary()


class Partitioning:
    """The gathering and releasing of one ZeRO-3 engine's parameters."""

    def __init__(self, offload: DeepSpeedZeRoOffload) -> None:
        self.offload = offload
        self.built_second_order_graph = False
        self.releases_after = -1
        """The backward at whose end `release_unused()` is going to run."""
        self.scalars = [
            param
            for param in offload.module.parameters()
            if getattr(param, "ds_numel", 0) == 1 and not param.ds_persist
        ]
        """The parameters of one element that get released, which the usual persistence threshold prevents."""
        self._holds: Counter[Any] = Counter()
        self.wholes = Wholes(offload.persistent_parameters, self._holds)
        _all[id(offload)] = offload

    @classmethod
    def of(cls, engine: DeepSpeedEngine) -> "Partitioning | None":
        offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
        return cls(offload) if isinstance(offload, DeepSpeedZeRoOffload) else None

    @contextmanager
    def holding(self, params: Iterable[Any]) -> Iterator[None]:
        """Keep these parameters whole, through any forward and backward, and keep the edits to them."""
        params = sorted({param for param in params if hasattr(param, "ds_id")}, key=lambda param: param.ds_id)
        settle_prefetches_of(params)
        self.wholes.keep_edits(params)
        before = [(param, param.is_external_param, param.ds_status) for param in params]
        self._holds.update(params)
        for param in params:
            param.is_external_param = True  # ZeRO-3's hooks never release these.
        try:
            self.gather_held()
            self.wholes.note(params)
            yield
        finally:
            self.wholes.keep_edits(params)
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

    def gather_held(self, *, anew: bool = False) -> None:
        """Gather what is being held, which an update or a checkpoint releases all the same."""
        for param in self._holds:
            if anew:
                param.partition()
            if param.ds_status == ZeroParamStatus.NOT_AVAILABLE:
                param.all_gather()

    def settle_foreign_prefetches(self, module: torch.nn.Module) -> None:
        """An engine waits only for its own prefetches, and another may share this module."""
        if len(_all) > 1:
            own = (
                self.offload.get_param_coordinator()._PartitionedParameterCoordinator__inflight_param_registry
            )
            params = module.parameters(recurse=z3_leaf_module(module))
            settle_prefetches_of([param for param in params if param not in own], but=self.offload)

    def releases_any(self, module: torch.nn.Module) -> bool:
        params: Iterator[Any] = module.parameters()
        return any(not (param.ds_persist or param.is_external_param) for param in params)

    def allow_repeated_backwards(self, cleanup: ExitStack) -> None:
        """ZeRO-3 gathers for a module's backward only as often as it has seen its forward."""
        for module in self.offload.module.modules():
            stock = vars(module).get("pre_bwd_fn")
            if stock is not None:
                module.pre_bwd_fn = _always_gathering(stock)
                cleanup.callback(_put_back, module, module.pre_bwd_fn, stock)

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
        _settle_prefetches(self.offload)
        for param in self.offload.module.parameters():
            kept = param.ds_persist or param.is_external_param or param.ds_active_sub_modules
            if param.ds_status == ZeroParamStatus.AVAILABLE and not kept:
                param.partition()


def _always_gathering(stock: Any) -> type:
    def backward(context: Any, *grads: Any) -> Any:
        module = context.module
        module.applied_pre_backward_ref_cnt = max(module.applied_pre_backward_ref_cnt, 1)
        return stock.backward(context, *grads)

    return type(stock.__name__, (stock,), {"backward": staticmethod(backward)})


def _put_back(module: Any, ours: type, stock: type) -> None:
    if vars(module).get("pre_bwd_fn") is ours:  # An engine that shares the module may have put its own.
        module.pre_bwd_fn = stock


def settle_prefetches_of(params: list[Any], *, but: DeepSpeedZeRoOffload | None = None) -> None:
    """A parameter in flight can be neither gathered nor released. Any engine may have asked for it."""
    if any(getattr(param, "ds_status", None) == ZeroParamStatus.INFLIGHT for param in params):
        for offload in list(_all.values()):
            if offload is not but:
                _settle_prefetches(offload)


def _settle_prefetches(offload: DeepSpeedZeRoOffload) -> None:
    offload.get_param_coordinator()._clean_inflight_param_registry()
