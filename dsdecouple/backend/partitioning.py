"""Controls when ZeRO-3 gathers and releases parameters, in the backwards that stock does not expect."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.runtime.zero.utils import apply_to_tensors_only
from deepspeed.utils import z3_leaf_module
from torch import Tensor, nn
from torch.autograd import forward_ad

from dsdecouple.backend.compiler import eager
from dsdecouple.backend.params import has_partition, is_gathered, unwatched
from dsdecouple.backend.prefetches import offloads, wait_for_prefetches
from dsdecouple.backend.weight_gathers import gather_weights
from dsdecouple.errors import UnsupportedError, cannot_transform
from dsdecouple.overrides import intercept, while_alive
from dsdecouple.requirements import require, require_in_code, uses

uses("torch", "_C._functorch.get_interpreter_stack autograd.forward_ad._current_level")

ModuleHook: TypeAlias = Callable[[Callable[[nn.Module], None], nn.Module], None]
"""A handler for one of ZeRO-3's module hooks, called with `(stock, module)`."""


class Partitioning:
    """Gathers, holds and releases one ZeRO-3 engine's parameters."""

    def __init__(self, offload: DeepSpeedZeRoOffload) -> None:
        require(
            offload,
            """
            _DeepSpeedZeRoOffload__allgather_stream
            param_coordinator._PartitionedParameterCoordinator__active_backward_submodules
            param_coordinator._PartitionedParameterCoordinator__inflight_param_registry
            param_coordinator._clean_inflight_param_registry partition_all_parameters
            fast_sharding_for_leaf_module forward_hooks
            post_sub_module_backward_function post_sub_module_forward_function release_backward_leftovers
            pre_sub_module_backward_function pre_sub_module_forward_function
            """,
        )
        require_in_code(
            "deepspeed.runtime.zero.parameter_offload",
            """
            _external_params _in_forward _original_parameters applied_pre_backward_ref_cnt ds_grads_remaining
            ds_inflight_param_registry ds_model_granularity ds_recompute_parameters post_bwd_fn pre_bwd_fn
            """,
        )
        require_in_code(
            "deepspeed.runtime.zero.partition_parameters",
            """
            ds_active_sub_modules ds_external_parameters ds_id ds_numel ds_persist ds_process_group
            ds_secondary_tensor ds_shape ds_status ds_tensor final_location is_external_param nvme_swapper
            all_gather_coalesced ds_quant_scale src_rank src_rank_by_group
            """,
        )
        self._offload = offloads[id(offload)] = offload
        self._coordinator = offload.param_coordinator
        self._holds: Counter[Any] = Counter()
        self._before_holds: dict[Any, tuple[bool, bool]] = {}
        """Whether each held parameter was external, and gathered, before its first hold.

        Holds need not end in the order in which they began.
        """
        self._has_graph_in_hold = False
        self.submodules_entered = 0
        """How often a forward or a backward has come to a module below the root, and so may have gathered."""
        self.scalars = [
            param
            for param in offload.module.parameters()
            if getattr(param, "ds_numel", 0) == 1 and not param.ds_persist
        ]
        """The parameters of one element that get released, which the usual persistence threshold prevents."""

    @classmethod
    def of(cls, engine: DeepSpeedEngine) -> "Partitioning | None":
        offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
        return cls(offload) if isinstance(offload, DeepSpeedZeRoOffload) else None

    @contextmanager
    def holding(self, params: Iterable[Any]) -> Iterator[None]:
        """Keep these parameters gathered, through any forward and backward."""
        params = sorted(set(filter(has_partition, params)), key=lambda param: param.ds_id)
        wait_for_prefetches(params)
        self._holds.update(params)
        for param in params:
            self._before_holds.setdefault(param, (param.is_external_param, is_gathered(param)))
            param.is_external_param = True  # ZeRO-3's hooks never release these.
        try:
            self.gather_held()
            yield
        finally:
            self._holds -= Counter(params)
            for param in (each for each in params if each not in self._holds):
                param.is_external_param, was_gathered = self._before_holds.pop(param)
                if not was_gathered and not param.ds_active_sub_modules:
                    param.partition()

    @property
    def is_holding(self) -> bool:
        return bool(self._holds)

    @property
    def has_released_a_graph(self) -> bool:
        """Whether a gradient made with `create_graph=True` has outlived the hold of its parameters."""
        return self._has_graph_in_hold and not self.is_holding

    def note_graph_created(self) -> None:
        """Note a backward with `create_graph=True`."""
        self._has_graph_in_hold = self.is_holding

    def note_graph_used(self) -> None:
        """Note a backward that has ended well, and so was any double backward that the hold was for."""
        self._has_graph_in_hold &= not self.is_holding

    def gather_held(self, *, anew: bool = False) -> None:
        """Gather what is being held, which an update or a checkpoint releases all the same."""
        if anew:
            for param in self._holds:
                param.partition()
        if missing := [param for param in self._holds if param.ds_status == ZeroParamStatus.NOT_AVAILABLE]:
            gather_weights(missing, torch.device(get_accelerator().current_device_name()))

    def watch_modules(
        self,
        cleanup: ExitStack,
        *,
        after_forward: ModuleHook,
        before_backward: ModuleHook,
        after_leaf_forward: Callable[..., Any],
        on_other_output: Callable[[nn.Module, object], list[Tensor] | None],
        on_no_gradient: Callable[[], Callable[[Any], None] | None],
    ) -> None:
        """Intercept ZeRO-3's module hooks until `cleanup` closes.

        `on_no_gradient` gives, at each forward, what to call for an output that gets no gradient.
        `on_other_output` is called with a module and its output, if that is not one tensor. It returns the
        tensors that ZeRO-3 cannot find there.
        """
        hooks = [
            ("pre_sub_module_forward_function", while_alive(self, Partitioning._gather)),
            ("pre_sub_module_backward_function", while_alive(self, Partitioning._gather)),
            ("pre_sub_module_backward_function", before_backward),
            ("post_sub_module_backward_function", while_alive(self, Partitioning._release_after_backward)),
            ("post_sub_module_forward_function", after_forward),
        ]
        for name, hook in hooks:
            cleanup.callback(intercept(self._offload, name, hook))
        if self._offload.fast_sharding_for_leaf_module:  # It assigns `.data` after the release.
            cleanup.callback(intercept(self._coordinator, "release_sub_module", _call_unwatched))
        for handle in self._offload.forward_hooks[1::2]:  # Each module has one before, and one after.
            if handle.id in (registered := handle.hooks_dict_ref() or {}):
                cleanup.callback(replace_hook, registered, handle.id, registered[handle.id])
                registered[handle.id] = partial(_with_any_output, registered[handle.id], on_other_output)
        _cache_signatures(cleanup, LinearFunctionForZeroStage3.forward)
        for module in self._offload.module.modules():
            if (stock := vars(module).get("pre_bwd_fn")) is not None:
                _cache_signatures(cleanup, stock.forward, module.post_bwd_fn.forward)
                module.pre_bwd_fn = _always_gathering(stock, on_no_gradient)
                cleanup.callback(_put_back, module, module.pre_bwd_fn, stock)
                if z3_leaf_module(module):
                    handle = module.register_forward_hook(after_leaf_forward, prepend=True, with_kwargs=True)
                    cleanup.callback(handle.remove)

    def enter_backward(self, module: Any) -> None:
        """Gather for a module's backward, unless that has been done."""
        if module.ds_id not in self._coordinator._PartitionedParameterCoordinator__active_backward_submodules:
            self._offload.pre_sub_module_backward_function(module)

    def is_entered_leaf(self, module: Any) -> bool:
        """Whether this is a leaf module that the backward has already entered through another output."""
        entered = self._coordinator._PartitionedParameterCoordinator__active_backward_submodules
        return (
            module.ds_id in entered and z3_leaf_module(module) and all(map(is_gathered, module.parameters()))
        )

    @property
    def is_in_module_backward(self) -> bool:
        return bool(self._coordinator._PartitionedParameterCoordinator__active_backward_submodules)

    def releases_any(self, module: Any) -> bool:
        return not all(map(_stays, module.parameters()))

    def save_release_counts(self) -> Callable[[], None]:
        """Save how many input gradients each module awaits before its release. Returns what restores them."""
        modules = self._offload.module.modules()
        return partial(_restore_counts, [(each, vars(each).get("ds_grads_remaining", 0)) for each in modules])

    def release_unused(self) -> None:
        """Release what a backward has gathered or prefetched for parts of the graph that never ran."""
        self._offload.release_backward_leftovers()
        self._coordinator._clean_inflight_param_registry()
        for param in self._offload.module.parameters():
            if is_gathered(param) and not (_stays(param) or param.ds_active_sub_modules):
                param.partition()

    def _gather(self, stock: Callable[[nn.Module], None], module: nn.Module) -> None:
        if is_transforming():  # The program has called a module past its engine.
            raise cannot_transform()
        self.submodules_entered += module is not self._offload.module
        # An engine waits only for its own prefetches, and another may share this module.
        if len(offloads) > 1:
            own = self._coordinator._PartitionedParameterCoordinator__inflight_param_registry
            params = module.parameters(recurse=z3_leaf_module(module))
            wait_for_prefetches([param for param in params if param not in own], but=self._offload)
        try:
            stock(module)
        except AttributeError as error:
            named = module.named_parameters(recurse=z3_leaf_module(module))
            if (name := next((name for name, param in named if not has_partition(param)), None)) is None:
                raise
            raise UnsupportedError(
                f"ZeRO-3 does not know the tensor that {type(module).__name__}.{name} is now, as after a new "
                "nn.Parameter, load_state_dict(assign=True), functional_call() or torch.export. Copy "
                "values into the parameter that it had, or make the call on a copy.deepcopy() of the model."
            ) from error

    def _release_after_backward(self, stock: Callable[[nn.Module], None], module: nn.Module) -> None:
        # A double backward leaves modules that it has not entered, and stock asserts that none does.
        if self.is_in_module_backward:
            stock(module)


def is_transforming() -> bool:
    """Whether `vmap` or forward-mode differentiation is running, for which ZeRO-3's hooks have no rules."""
    if forward_ad._current_level >= 0:
        return True
    transforms = torch._C._functorch.get_interpreter_stack()
    return bool(transforms) and any(each.key().name == "Vmap" for each in transforms)


def order_gathers_after_writes() -> None:
    """Make ZeRO-3's gathers wait for the writes on the current stream.

    ZeRO-3 gathers on a stream of its own, which would not wait for a write to a partition.
    """
    for offload in list(offloads.values()):  # Engines can share a module.
        if (stream := offload._DeepSpeedZeRoOffload__allgather_stream) is not None:
            stream.wait_stream(get_accelerator().current_stream())


def map_tensors(function: Callable[[Tensor], Tensor], output: object) -> object:
    """Apply `function` to those of a module's outputs that ZeRO-3 puts its hooks on."""
    return apply_to_tensors_only(function, output)


def ds_ids_of(module: nn.Module) -> tuple[int, ...]:
    """ZeRO-3's ids of the parameters that are gathered with this module."""
    params: Iterable[Any] = module.parameters(recurse=z3_leaf_module(module))
    return tuple(param.ds_id for param in params if has_partition(param))


def gathers_for(module: Any) -> bool:
    """Whether ZeRO-3 gathers any parameter with this module."""
    return bool(ds_ids_of(module) or module.ds_external_parameters())


def gathered_by_lookup(parameters: Any, name: str) -> Tensor | None:
    """The parameter that a lookup of this name will gather, or None.

    In a forward, a module's dict of parameters gathers one that is asked for by name.
    """
    param: Tensor | None = parameters.get(name)
    return param if parameters._in_forward and param is not None and not is_gathered(param) else None


def params_in_bucket(optimizer: Any, dtype: object) -> list[Tensor]:
    return list(optimizer.ipg_buckets[dtype].params)


@eager
def _with_any_output(
    stock: Any, on_other_output: Any, module: nn.Module, inputs: object, output: object
) -> Any:
    """ZeRO-3's hook after a forward, which fails on an output that has no `__dict__`."""
    if type(output) is not Tensor:
        hidden = on_other_output(module, output)
        output = output if isinstance(output, list | tuple | dict) or hasattr(output, "__dict__") else hidden
    return stock(module, inputs, output)


def replace_hook(hooks: dict[int, Any], key: int, hook: Any) -> None:
    if key in hooks:
        hooks[key] = hook


def _call_unwatched(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with unwatched():
        stock(*args, **kwargs)


def _stays(param: Any) -> bool:
    return bool(param.ds_persist or param.is_external_param)


def _always_gathering(stock: Any, on_no_gradient: Callable[[], Callable[[Any], None] | None]) -> type:
    """A subclass of ZeRO-3's pre-backward function that gathers in every backward.

    ZeRO-3 gathers for a module's backward only as often as it has seen its forward.
    """

    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        stock.setup_context(context, inputs, output)
        context.on_no_gradient = on_no_gradient()
        context.set_materialize_grads(context.on_no_gradient is None)

    def backward(context: Any, *grads: Any) -> Any:
        module = context.module
        if module.applied_pre_backward_ref_cnt < 1:  # Setting a module's attribute is slow.
            module.applied_pre_backward_ref_cnt = 1
        if grads[0] is None:
            context.on_no_gradient(context)
        return stock.backward(context, *grads)

    methods = {"setup_context": staticmethod(setup_context), "backward": staticmethod(backward)}
    return type(stock.__name__, (stock,), methods)


def _cache_signatures(cleanup: ExitStack, *functions: Any) -> None:
    """Spare `Function.apply` its inspection of `forward`, which ZeRO-3 pays several times in each module."""
    for function in functions:
        function.__signature__ = inspect.signature(function)
        cleanup.callback(vars(function).pop, "__signature__", None)


def _put_back(module: Any, ours: type, stock: type) -> None:
    if vars(module).get("pre_bwd_fn") is ours:  # An engine that shares the module may have put its own.
        module.pre_bwd_fn = stock


def _restore_counts(counts: list[tuple[Any, int]]) -> None:
    for module, count in counts:
        module.ds_grads_remaining = count
