"""The patches that let Fabric's `DeepSpeedStrategy` train any number of models and optimizers, as on DDP."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

import dsdecouple
from dsdecouple.activation.patches import Patch, method, methods
from dsdecouple.backend.lifetime import has_wrapper
from dsdecouple.engine.closures import check_closure
from dsdecouple.errors import UnsupportedError
from dsdecouple.integrations.core.backward import backward
from dsdecouple.integrations.core.user_optimizer import UserOptimizer
from dsdecouple.integrations.lightning import building, fabric_checkpoints, precision
from dsdecouple.integrations.lightning.assembly import (
    Assembly,
    assembly_with,
    engine_behind,
    forget_dropped,
    with_written_threshold,
)
from dsdecouple.integrations.lightning.optimizers import wrap_optimizer
from dsdecouple.overrides import overridden
from dsdecouple.state.registry import controller_of


def patches(package: str) -> list[Patch]:
    plugins = f"{package}.plugins.precision.deepspeed"
    return [
        *methods(
            f"{package}.strategies.deepspeed",
            "DeepSpeedStrategy",
            setup_module_and_optimizers=_setup_with_optimizers,
            setup_module=_setup_module,
            clip_gradients_norm=_clip_norm,
            clip_gradients_value=_clip_value,
            save_checkpoint=fabric_checkpoints.save,
            load_checkpoint=fabric_checkpoints.load,
        ),
        *methods(plugins, "DeepSpeedPrecision", backward=_backward, optimizer_step=_optimizer_step),
        *methods(
            f"{package}.fabric", "Fabric", backward=_backward_of_any, no_backward_sync=_no_backward_sync
        ),
        method(f"{package}.wrappers", "_FabricOptimizer.__init__", wrap_optimizer),
        *precision.patches(package, is_fabric=True),
    ]


def _setup_with_optimizers(
    _stock: Any, strategy: Any, module: nn.Module, optimizers: list[Any], scheduler: Any = None
) -> tuple[Any, list[Any], Any]:
    if len(optimizers) > 1 and "scheduler" in strategy.config:
        raise UnsupportedError(
            "setup() returns one scheduler, and the DeepSpeed config would make one for each optimizer. "
            "Take it out of the config, and make a torch scheduler for each."
        )
    _release_previous_setup(strategy, module, optimizers)

    def initialize(part: nn.Module, given: UserOptimizer) -> Any:
        return strategy._initialize_engine(part, given.optimizer, scheduler if part is module else None)[0]

    with overridden(strategy, config=with_written_threshold(strategy.config)):
        assembly = building.assemble(strategy, module, optimizers, initialize)
    _install(strategy, assembly)
    is_unwritten = "gradient_clipping" not in strategy.config
    for engine in assembly.engines:
        # Stock Fabric steps DeepSpeed's wrapper, which clips at the default threshold.
        controller_of(engine).default_clip_replaced(
            "lightning", None, warns=is_unwritten and has_wrapper(engine)
        )
    strategy._set_deepspeed_activation_checkpointing()
    loss = "only the loop divides it, whatever gradient_accumulation_steps is"
    assembly.log_start(loss=loss, scheduler="the loop steps it")
    if assembly.has_single_engine:
        scheduler = assembly.front.lr_scheduler
    return assembly.front, [engine.optimizer for engine in assembly.engines], scheduler


def _setup_module(stock: Any, strategy: Any, module: nn.Module) -> Any:
    if "optimizer" in strategy.config:  # Fabric returns no optimizer then, so the loop drives the engine.
        with precision.making_engines(strategy, module):
            return stock(module)
    _release_previous_setup(strategy, module, [])
    _install(strategy, building.assemble_without_optimizer(strategy, module))
    return strategy.model


def _release_previous_setup(strategy: Any, module: nn.Module, optimizers: Sequence[Any]) -> None:
    """Release the engines of an earlier setup of this module, and refuse a clash with another module's."""
    wanted = {param for optimizer in optimizers for param in building.parameters_of(optimizer)}
    if building.sharing_parameters_with(module):
        forget_dropped()
    earlier = building.sharing_parameters_with(module)
    for other in (other for other in earlier if other.module is not module):
        for param, name in other.trained().items():
            if param in wanted:
                raise UnsupportedError(
                    f"The optimizer of an earlier setup() has {name} too, and under DeepSpeed each would "
                    "keep a master copy of its own. Give it to one optimizer only."
                )
        if strategy.zero_stage_3:
            theirs = set(other.module.parameters())
            name = next(name for name, param in module.named_parameters() if param in theirs)
            raise UnsupportedError(
                f"{name} is also in a model of an earlier setup(), and ZeRO-3 cannot gather it for two. "
                "Put both models into one module, and pass that to setup() with all their optimizers."
            )
    for other in earlier:
        if other.module is module:
            other.release()


def _install(strategy: Any, assembly: Assembly) -> None:
    strategy._deepspeed_engine = assembly.front
    # A loop may evaluate on one rank only, which a broadcast would turn into a hang.
    assembly.share_buffers(torch.is_grad_enabled)

    # The backward does not say which models it is for, and a rank may have used none of their parameters.
    def watch(output: Tensor) -> None:
        if output.grad_fn is not None:
            output.register_hook(assembly.note_reached)

    def after_forward(_engine: object, _inputs: object, outputs: object) -> None:
        if torch.is_grad_enabled() and assembly.untrained_to_average():
            apply_to_collection(outputs, Tensor, watch, allow_frozen=True)

    assembly.front.register_forward_hook(after_forward)


def _backward_of_any(stock: Any, fabric: Any, *args: Any, **kwargs: Any) -> None:
    """Run `fabric.backward()` without `model=`, which stock demands once there are several.

    As on DDP, the loss decides who gets a gradient.
    """
    is_ours = Assembly.find(vars(fabric.strategy).get("_deepspeed_engine")) is not None
    with overridden(fabric, _models_setup=1) if is_ours else nullcontext():
        stock(*args, **kwargs)


def _backward(stock: Any, _plugin: Any, tensor: Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
    if Assembly.find(model) is None:
        stock(tensor, model, *args, **kwargs)
    else:
        backward(Assembly, tensor, *args, **kwargs)


def _no_backward_sync(stock: Any, _fabric: Any, module: Any, enabled: bool = True) -> Any:
    wrapped = getattr(getattr(module, "_orig_mod", module), "_forward_module", None)
    assembly = Assembly.find(getattr(wrapped, "_orig_mod", wrapped)) or Assembly.find(wrapped)
    if assembly is None:
        return stock(module, enabled)
    return assembly.no_sync() if enabled else nullcontext()


def _optimizer_step(stock: Any, _plugin: Any, optimizer: Any, **kwargs: Any) -> Any:
    engine = engine_behind(optimizer)
    if engine is None:
        return stock(optimizer, **kwargs)
    closure = kwargs.pop("closure", None)
    if closure is not None:
        check_closure(engine)
    with torch.enable_grad():
        result = None if closure is None else closure()
    assembly_with(engine).update(engine, step_scheduler=False, **kwargs)
    return result


def _clip_norm(
    stock: Any,
    _strategy: Any,
    module: Any,
    optimizer: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = True,
) -> Any:
    engine = engine_behind(optimizer)
    if engine is None:
        return stock(module, optimizer, max_norm, norm_type, error_if_nonfinite)
    params = assembly_with(engine).optimized_with(engine)
    return dsdecouple.clip_grad_norm_(params, max_norm, norm_type, error_if_nonfinite)


def _clip_value(stock: Any, _strategy: Any, module: Any, optimizer: Any, clip_val: float) -> None:
    engine = engine_behind(optimizer)
    if engine is None:
        stock(module, optimizer, clip_val)
    else:
        dsdecouple.clip_grad_value_(assembly_with(engine).optimized_with(engine), clip_val)
