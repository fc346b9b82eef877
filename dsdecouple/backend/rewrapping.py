"""Has DeepSpeed set an engine's optimizer wrapper and ZeRO-3's hooks up again, on the same objects."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from deepspeed.runtime import engine as engines
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.torch_autocast import init_autocast_params
from deepspeed.runtime.zero.partition_parameters import _init_external_params
from deepspeed.utils.z3_leaf_module import apply_zero_leaf_module_config
from torch import Tensor

from dsdecouple.backend import frozen_groups
from dsdecouple.backend.param_groups import note_groups
from dsdecouple.backend.params import has_partition
from dsdecouple.backend.precision import weights_dtype
from dsdecouple.overrides import added, do_nothing, overridden, overridden_if_present
from dsdecouple.requirements import require, uses

uses(
    "engine",
    """
    _backward_post_hook _config.zero_config.leaf_module _configure_bf16_optimizer _configure_fp16_optimizer
    _configure_zero_optimizer
    """,
)

_KEPT = """
    _global_grad_norm clip_grad custom_loss_scaler dynamic_loss_scale external_loss_scale loss_scale_config
    loss_scaler optimizer overflow torch_autocast_gradscaler
""".split()  # noqa: SIM905
"""What a wrapper has learnt in training, or been told by the program."""


def know_module(engine: Any) -> None:
    """Have the engine know its module as it is now. On ZeRO-3, all ranks call this."""
    module = engine.module
    named = {param: name for name, param in module.named_parameters()}
    has_new_modules = engine.zero_optimization_partition_weights() and not all(
        "_external_params" in vars(each) for each in module.modules()
    )
    has_changed = has_new_modules or named.keys() != engine.param_names.keys()
    engine.param_names.clear()  # The wrapper has the same dict.
    engine.param_names.update(named)
    if has_changed and engine.torch_autocast_enabled():
        lowered = engine.torch_autocast_lower_precision_safe_modules()
        init_autocast_params(engine, engine.torch_autocast_dtype(), lowered)
    if has_changed and engine.zero_optimization_partition_weights():
        apply_zero_leaf_module_config(module, engine._config.zero_config.leaf_module)
        _partition(engine, getattr(engine.optimizer, "parameter_offload", engine.optimizer))


def _partition(engine: Any, offload: Any) -> None:
    """The offload stays the same object, since a graph that awaits its backward calls it."""
    require(
        offload,
        """
        _convert_to_zero_parameters backward_hooks mark_persistent_parameters model_persistence_threshold
        param_coordinator._invalidate_trace param_numel_persistence_threshold setup_zero_stage3_hooks
        """,
    )
    offload.destroy()
    offload._convert_to_zero_parameters(engine.config, engine.module, engine.mpu)
    for module in engine.module.modules():
        _init_external_params(module)
    thresholds = offload.param_numel_persistence_threshold, offload.model_persistence_threshold
    offload.persistent_parameters[:] = offload.mark_persistent_parameters(*thresholds)
    offload.forward_hooks, offload.backward_hooks = [], []
    if not offload.param_coordinator.is_invalid_trace():
        offload.param_coordinator._invalidate_trace()
    offload.setup_zero_stage3_hooks()


def unwrap(engine: Any, group_count: int) -> None:
    """Take the hooks of a wrapper of this many groups off, and free its master weights and buffers."""
    wrapper = engine.optimizer
    offload = vars(wrapper).get("parameter_offload")
    with ExitStack() as stack:
        as_wrapped = SimpleNamespace(param_groups=[{}] * group_count, state={})
        stack.enter_context(overridden(wrapper, optimizer=as_wrapped))
        if offload is not None:
            stack.enter_context(overridden(offload, destroy=do_nothing))
        getattr(wrapper, "destroy", do_nothing)()
    frozen_groups.show_all(wrapper)
    # Also what the program or a framework has put over its methods.
    kept = {*_KEPT, *dir(type(wrapper)), "parameter_offload", frozen_groups.SHOWN}
    for name in vars(wrapper).keys() - kept:
        del vars(wrapper)[name]


def wrap(engine: Any, foreign: Sequence[Tensor]) -> None:
    """Run the wrapper's constructor again, for the parameters that require a gradient now.

    `foreign` are those of the module that another engine trains.
    """
    wrapper, optimizer = engine.optimizer, engine.basic_optimizer
    cls, kept = type(wrapper), dict(vars(wrapper))
    homes = [sys.modules[cls.__module__], engines]
    with ExitStack() as stack, ExitStack() as names:

        def construct(*args: Any, **kwargs: Any) -> Any:
            names.close()
            cls.__init__(wrapper, *args, **kwargs)
            return wrapper

        for home in homes:
            names.enter_context(overridden_if_present(home, **{cls.__name__: construct}))
        if (offload := kept.get("parameter_offload")) is not None:
            stack.enter_context(overridden(wrapper, initialize_ds_offload=lambda **_: offload))
        for param in filter(has_partition, engine.param_names):  # Its hook needs no gather.
            stack.enter_context(added(param, all_gather=do_nothing, partition=do_nothing))
        for param in foreign:
            stack.enter_context(added(param, _z3_optimizer=vars(param).get("_z3_optimizer")))
        note_groups(do_nothing, engine, optimizer)
        if cls is BF16_Optimizer:
            engine._configure_bf16_optimizer(optimizer)
        elif engine.zero_optimization():
            engine._configure_zero_optimizer(optimizer)
        else:
            engine._configure_fp16_optimizer(optimizer, weights_dtype(engine))
    vars(wrapper).update((name, kept[name]) for name in _KEPT if name in kept)
    if wrapper.optimizer is not optimizer:
        wrapper.optimizer.param_groups = list(optimizer.param_groups)
    if isinstance(wrapper, ZeROOptimizer) and engine._support_torch_style_backward:
        wrapper.register_grad_acc_post_hook(engine._backward_post_hook)
