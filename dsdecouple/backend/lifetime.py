"""Finding, telling apart, destroying and remaking engines. Importing this does not import DeepSpeed."""

import gc
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from dsdecouple.backend.params import has_partition
from dsdecouple.overrides import Stock, intercept, overridden
from dsdecouple.requirements import uses

uses("engine", "_compile_kwargs")


def is_engine(model: object) -> bool:
    deepspeed = sys.modules.get("deepspeed")
    return deepspeed is not None and issubclass(type(model), deepspeed.DeepSpeedEngine)


def has_wrapper(engine: Any) -> bool:
    """Whether DeepSpeed has put a wrapper of its own, with master weights, around the optimizer."""
    return engine.optimizer is not engine.basic_optimizer


def is_deepspeeds_scheduler(scheduler: object) -> bool:
    from deepspeed.runtime.lr_schedules import VALID_LR_SCHEDULES

    return type(scheduler).__name__ in VALID_LR_SCHEDULES


def existing_engines() -> list[Any]:
    """Every engine in this process whose constructor has finished, and that has not been destroyed."""
    engine_class = sys.modules["deepspeed"].DeepSpeedEngine
    engines = [found for found in gc.get_objects() if issubclass(type(found), engine_class)]
    return [engine for engine in engines if "_compile_kwargs" in vars(engine) and not is_destroyed(engine)]


def module_of(model: Any) -> nn.Module:
    """The module inside an engine, or `model` itself if it is not one."""
    module: nn.Module = model.module if is_engine(model) else model
    return module


def is_destroyed(engine: object) -> bool:
    return bool(vars(engine).get("_destroyed"))


def mark_destroyed(engine: object) -> None:
    vars(engine)["_destroyed"] = True  # DeepSpeed 0.19 keeps no record of it.


def release_gathered(engine: Any) -> None:
    """Release an engine's gathered ZeRO-3 parameters.

    `empty_partition_cache()` by itself fails once the module has new parameters, such as LoRA's.
    """
    offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    if hasattr(offload, "partition_all_parameters"):
        partitioned = nn.ParameterList(filter(has_partition, engine.param_names))
        vars(partitioned)["ds_external_parameters"] = tuple
        with overridden(offload, module=partitioned):
            offload.partition_all_parameters()


def forget_module_hooks(engine: Any, *, but: Container[nn.Module]) -> None:
    """Remove ZeRO-3's backward hook functions from a destroyed engine's modules, `but` for these.

    A new ZeRO-3 engine keeps them if it finds them, and they would go on calling the destroyed one.
    """
    for module in engine.module.modules():
        if module not in but:
            vars(module).pop("pre_bwd_fn", None)
            vars(module).pop("post_bwd_fn", None)


def share_prefetches(module: nn.Module, other: nn.Module) -> None:
    """Have the update of a ZeRO-3 engine around `other` wait for what `module`'s engine is prefetching."""
    if hasattr(module, "ds_inflight_param_registry"):
        other.ds_inflight_param_registry = module.ds_inflight_param_registry


@contextmanager
def reinitializing(engine: Any, destroy: Callable[[], None]) -> Iterator[None]:
    """Have `deepspeed.initialize` make this very object anew, once it has accepted its arguments."""
    deepspeed: Any = sys.modules["deepspeed"]
    engine_class = deepspeed.DeepSpeedEngine

    def reinitialize(**kwargs: Any) -> Any:
        deepspeed.DeepSpeedEngine = engine_class
        destroy()
        vars(engine).clear()
        engine_class.__init__(engine, **kwargs)
        return engine

    with overridden(deepspeed, DeepSpeedEngine=reinitialize):
        yield


def prepare_cpu() -> None:
    """Set DeepSpeed up for a CPU: skip a compilation that training does not need, and allow its slow fp16."""
    deepspeed = sys.modules["deepspeed"]
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.get_accelerator().is_fp16_supported = lambda: True


def share_devices() -> None:
    """Let a node have more ranks than GPUs. DeepSpeed would give each the GPU of its local rank."""
    accelerator = sys.modules["deepspeed"].get_accelerator()
    count = accelerator.device_count()

    def wrapped_around(stock: Stock, index: Any = None) -> Any:
        return stock(int(index) % count if isinstance(index, int | str) else index)

    for name in ("device", "device_name", "set_device"):
        intercept(accelerator, name, wrapped_around)
    accelerator.communication_backend_name = lambda: "gloo"  # NCCL wants a GPU for each rank.
