"""One ZeRO-3 parameter's partition, and DeepSpeed's attributes around it."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import deepspeed.comm as dist
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn
from torch.nn.functional import pad

from dsdecouple.backend.params import native_data, unwatched
from dsdecouple.backend.prefetches import wait_for_prefetches
from dsdecouple.backend.weight_gathers import has_plain_partition
from dsdecouple.errors import PhaseOrderError, UnsupportedError
from dsdecouple.requirements import uses

uses("engine", "_parameters")

_AVAILABLE = ZeroParamStatus.AVAILABLE
_OF_PARAMS = {"comm_dtype", "is_external_param", "nvme_swapper", "use_muon", "_z3_optimizer"}
_OF_MODULES = {
    *("all_parameters", "applied_pre_backward_ref_cnt", "post_bwd_fn", "pre_bwd_fn"),
    *("ds_external_parameters", "ds_grads_remaining", "ds_id", "ds_inflight_param_registry"),
    *("ds_model_granularity", "ds_recompute_parameters", "_external_params", "_original_parameters"),
}


class Partition:
    """Reads and writes the part of a parameter that this rank keeps."""

    def __init__(self, param: Any) -> None:
        self._param = param
        self.number: int = param.ds_id
        """The same on every rank."""
        self.group = param.ds_process_group
        self.is_watched = False
        self._before_watch: dict[str, Any] = {}

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._param.ds_shape)

    @property
    def is_gathered(self) -> bool:
        return self._param.ds_status is _AVAILABLE

    @property
    def is_in_use(self) -> bool:
        """Whether a module that it was gathered for is in its forward or its backward."""
        return bool(self._param.ds_active_sub_modules)

    @property
    def version(self) -> tuple[int, int]:
        return version_of(self._param)

    @property
    def is_in_memory(self) -> bool:
        return self._param.nvme_swapper is None and not hasattr(self._param.ds_tensor, "ds_quant_scale")

    @property
    def is_plain(self) -> bool:
        """Whether the partition is in memory as it is, and has the parameter's dtype."""
        stored = self._param.ds_tensor
        return self.is_in_memory and has_plain_partition(self._param) and stored.numel() == stored.ds_numel

    def padded(self) -> Tensor:
        """The partition, which has the same size on every rank."""
        stored = self._param.ds_tensor
        if not self.is_in_memory:
            raise UnsupportedError(
                "This weight is on NVMe or quantized by ZeRO++. Turn that off, or read and edit the weights "
                "inside deepspeed.zero.GatheredParameters()."
            )
        if stored.numel() != stored.ds_numel:
            raise PhaseOrderError(
                "This call needs a weight, which offload_states() has moved away. Call "
                "engine.reload_states() first."
            )
        padded: Tensor = stored.detach()
        return padded

    def before_write(self) -> None:
        wait_for_prefetches([self._param])

    def after_write(self) -> None:
        torch.autograd.graph.increment_version(self._param.ds_tensor)
        self.drop_secondary()

    def drop_secondary(self) -> None:
        self._param.ds_secondary_tensor = None  # hpZ makes it anew at the next release.

    def convert(self, dtype: torch.dtype) -> None:
        stored = self._param.ds_tensor
        stored.data = self.padded().to(dtype)

    def leave_buffer(self) -> None:
        """Give the partition memory of its own, in place of a view of the wrapper's flat buffer."""
        self._param.ds_tensor.data = self.padded().clone()

    def replace(self, whole: Tensor) -> None:
        """Partition a tensor of another shape in this one's place."""
        param = self._param
        with unwatched():
            param.data = whole.detach().to(compute_device(), copy=True)
            param.ds_shape, param.ds_numel, param.ds_status = whole.shape, whole.numel(), _AVAILABLE
            param.ds_tensor = param.ds_secondary_tensor = None
            param.partition()

    def watch(self, on_use: Callable[[bool], None]) -> None:
        """Have `on_use` told when `is_in_use` changes, and every write to the partition change `version`."""
        self.is_watched, attributes = True, vars(self._param)
        self._before_watch = {name: attributes[name] for name in ("item", "all_gather_coalesced")}
        del attributes["item"]  # It would gather the parameter, and never release it.
        attributes["all_gather_coalesced"] = unwatched_call(attributes["all_gather_coalesced"])
        attributes["ds_active_sub_modules"] = _Users(attributes["ds_active_sub_modules"], on_use)
        self._param.ds_tensor.__class__ = _Versioned

    def unwatch(self) -> None:
        self.is_watched, attributes = False, vars(self._param)
        attributes.update(self._before_watch, ds_active_sub_modules=set(attributes["ds_active_sub_modules"]))
        self._param.ds_tensor.__class__ = Tensor


class _Users(set[int]):
    """The modules that use a parameter now. Every path of ZeRO-3's goes through this set."""

    def __init__(self, modules: set[int], on_use: Callable[[bool], None]) -> None:
        super().__init__(modules)
        self._on_use = on_use

    def add(self, module: int) -> None:
        was_unused = not self
        set.add(self, module)
        if was_unused:
            self._on_use(True)

    def discard(self, module: object) -> None:
        if module in self:
            set.discard(self, module)
            if not self:
                self._on_use(False)

    def clear(self) -> None:
        if self:
            set.clear(self)
            self._on_use(False)


class _Versioned(Tensor):
    """A partition whose version counter also sees a write through `.data`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    data = property(Tensor.detach, native_data.__set__)


def version_of(param: Any) -> tuple[int, int]:
    """A value that changes with each write to the parameter's partition, other than DeepSpeed's update."""
    stored = param.ds_tensor
    return id(stored), stored._version


def unwatched_call(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with unwatched():
            return function(*args, **kwargs)

    return call


def own_attributes(param: Tensor) -> dict[str, Any]:
    """A parameter's Python attributes, without those that DeepSpeed or the layer has given it."""
    return {
        name: value
        for name, value in vars(param).items()
        if not (name.startswith(("ds_", "_ds_", "_dsdecouple")) or name in _OF_PARAMS or _is_foreign(value))
    }


def own_state(module: nn.Module) -> dict[str, Any]:
    """A module's attributes, without those and the hooks that DeepSpeed or the layer has given it."""
    state = {name: value for name, value in vars(module).items() if name not in _OF_MODULES}
    for name, value in state.items():
        if name == "_parameters":
            state[name] = dict(value.items())
        elif name.startswith(("_forward_", "_backward_")) and isinstance(value, dict):
            state[name] = type(value)((key, hook) for key, hook in value.items() if not _is_foreign(hook))
    return state


def _is_foreign(function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    home = getattr(function, "__module__", None) if callable(function) else None
    return str(home).partition(".")[0] in ("deepspeed", "dsdecouple")


def keep_attributes_on_compiled(model: nn.Module) -> None:
    """Let ZeRO-3 set its attributes on `torch.compile()`'s wrappers, which pass them to the module inside."""
    from torch._dynamo import OptimizedModule

    for module in model.modules():
        if isinstance(module, OptimizedModule) and not isinstance(module, _KeepsAttributes):
            wrapper: Any = type(module)
            object.__setattr__(module, "__class__", _keeping_attributes(wrapper))


class _KeepsAttributes:
    def __setattr__(self, name: str, value: object) -> None:
        is_zeros = name in _OF_MODULES or name == "_parameters"
        (partial(object.__setattr__, self) if is_zeros else super().__setattr__)(name, value)

    def __reduce__(self) -> Any:
        return type(self).__bases__[1], *super().__reduce__()[1:]


@cache
def _keeping_attributes(wrapper: Any) -> type:
    return type(wrapper.__name__, (_KeepsAttributes, wrapper), {})


def modifiers_of(block: Any) -> list[int] | None:
    """For each parameter of a `GatheredParameters`, the rank in its group whose values count, if any."""
    if block.src_rank is None:
        return None
    groups = [param.ds_process_group for param in block.params]
    return [torch.distributed.get_group_rank(group, block.src_rank_by_group[id(group)]) for group in groups]


def compute_device() -> torch.device:
    return torch.device(get_accelerator().current_device_name())


def all_gather(padded: Tensor, group: Any) -> Tensor:
    """Every rank's partition, one after the other, on the device that computes."""
    own = padded.to(compute_device())
    gathered = own.new_empty(dist.get_world_size(group) * own.numel())
    dist.allgather_fn(gathered.view(torch.uint8), own.view(torch.uint8), group=group)
    return gathered


def scatter(whole: Tensor | None, padded: Tensor, group: Any, rank: int) -> None:
    """Fill every rank's partition from the whole tensor that this rank of the group has."""
    own, parts = torch.empty_like(padded, device=compute_device()), None
    if whole is not None and dist.get_rank(group) == rank:
        flat, size = whole.to(own).reshape(-1), len(own)
        parts = [flat[start : start + size] for start in range(0, dist.get_world_size(group) * size, size)]
        parts = [part if len(part) == size else pad(part, (0, size - len(part))) for part in parts]
    as_bytes = parts and [part.view(torch.uint8) for part in parts]
    torch.distributed.scatter(own.view(torch.uint8), as_bytes, group=group, group_src=rank)
    padded.copy_(own)


def broadcast(whole: Tensor, group: Any, rank: int) -> None:
    """Give every rank the values that this rank of the group has in a contiguous tensor."""
    source = torch.distributed.get_global_rank(group, rank)
    dist.broadcast(whole.view(-1).view(torch.uint8), source, group=group)
