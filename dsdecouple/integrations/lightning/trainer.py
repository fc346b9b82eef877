"""The Trainer's loops under `DeepSpeedStrategy`: backward, clip, update and toggling, as on DDP."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from dsdecouple.activation.patches import Patch, Wrap
from dsdecouple.errors import PhaseOrderError, RankMismatchError, UnsupportedError
from dsdecouple.integrations.lightning import averaging, backward, trainer_checkpoints, trainer_setup
from dsdecouple.integrations.lightning.assembly import (
    Assembly,
    assemblies,
    assembly_of,
    assembly_training,
    engine_behind,
    update,
)
from dsdecouple.integrations.lightning.optimizers import wrap_optimizer
from dsdecouple.integrations.lightning.patching import Property, method
from dsdecouple.overrides import overridden


def patches(package: str) -> list[Patch]:
    strategies = f"{package}.strategies.deepspeed"

    def strategy(name: str, handler: Callable[..., Any]) -> Patch:
        return method(strategies, f"DeepSpeedStrategy.{name}", handler)

    def precision(name: str, handler: Callable[..., Any]) -> Patch:
        return method(f"{package}.plugins.precision.deepspeed", f"DeepSpeedPrecision.{name}", handler)

    def module(name: str, handler: Callable[..., Any]) -> Patch:
        return method(f"{package}.core.module", f"LightningModule.{name}", handler)

    return [
        strategy("_format_config", trainer_setup.format_config),
        strategy("init_deepspeed", partial(trainer_setup.init_deepspeed, package)),
        strategy("_initialize_deepspeed_train", partial(trainer_setup.initialize_train, package)),
        strategy("_initialize_deepspeed_inference", trainer_setup.initialize_inference),
        strategy("save_checkpoint", trainer_checkpoints.save),
        strategy("load_checkpoint", trainer_checkpoints.load),
        strategy("_restore_zero_state", trainer_checkpoints.restore_full_weights),
        Property(strategies, "DeepSpeedStrategy.handles_gradient_accumulation", _handles_accumulation),
        precision("backward", partial(_backward, package)),
        precision("clip_gradients", _clip_gradients),
        precision("optimizer_step", _optimizer_step),
        module("optimizers", _optimizers),
        module("toggle_optimizer", _toggle_optimizer),
        module("untoggle_optimizer", _untoggle_optimizer),
        method(f"{package}.core.optimizer", "LightningOptimizer.__init__", wrap_optimizer),
        method(f"{package}.strategies.parallel", "ParallelStrategy.block_backward_sync", _block_sync),
        method(f"{package}.loops.optimization.automatic", "_AutomaticOptimization._training_step", _step),
        method(
            f"{package}.callbacks.gradient_accumulation_scheduler",
            "GradientAccumulationScheduler.on_train_start",
            _allow_changing_accumulation,
        ),
        method(f"{package}.tuner.lr_finder", "_LRFinder._exchange_scheduler", _exchange_scheduler),
        *averaging.patches(package),
        Wrap(
            f"{package}.utilities.deepspeed",
            "convert_zero_checkpoint_to_fp32_state_dict",
            lambda stock, _instance, args, kwargs: trainer_checkpoints.convert(stock, *args, **kwargs),
        ),
    ]


def stopping() -> None:
    for assembly in assemblies():
        trainer = vars(assembly.module).get("_trainer")
        if trainer is not None and trainer.state.fn == "fit" and trainer.state.status == "running":
            raise PhaseOrderError(
                "dsdecouple.disable() cannot be called during Trainer.fit(), whose engines were set up for "
                "the lightning opt-in. Call it before or after."
            )


def _handles_accumulation(stock_value: bool, strategy: Any) -> bool:
    """With False, Lightning ends each window itself, and runs the optimizer's hooks once for each."""
    return stock_value and assembly_of(strategy.model) is None


def _allow_changing_accumulation(stock: Any, _callback: Any, trainer: Any, pl_module: Any) -> None:
    """Stock refuses DeepSpeed by the strategy's class, but here Lightning ends each window."""
    if assembly_of(trainer.strategy.model) is not None:
        trainer = SimpleNamespace(strategy=None, accumulate_grad_batches=trainer.accumulate_grad_batches)
    stock(trainer, pl_module)


def _exchange_scheduler(stock: Any, _finder: Any, trainer: Any) -> None:
    """The learning-rate finder makes a torch scheduler, which refuses DeepSpeed's optimizers."""
    strategy = trainer.strategy
    assembly, optimizers = assembly_of(strategy.model), strategy.optimizers
    if assembly is None or not assembly.engines:
        stock(trainer)
        return
    strategy.optimizers = [engine.basic_optimizer for engine in assembly.engines]
    try:
        stock(trainer)
    finally:
        strategy.optimizers = optimizers


def _block_sync(stock: Any, strategy: Any) -> Any:
    assembly = assembly_of(strategy.model)
    return stock() if assembly is None else assembly.not_syncing()


def _step(stock: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
    """Let `training_step` return None if it does on every rank. Lightning refuses that, as it cannot tell."""
    strategy = loop.trainer.strategy
    if assembly_of(strategy.model) is None or strategy.world_size == 1:
        return stock(*args, **kwargs)
    training_step, skipped = strategy.training_step, False

    def agreeing(*args: Any, **kwargs: Any) -> Any:
        nonlocal skipped
        output = training_step(*args, **kwargs)
        skipped = output is None
        skips = torch.tensor(int(skipped), device=strategy.root_device)
        dist.all_reduce(skips)
        if 0 < (ranks := int(skips)) < strategy.world_size:
            raise RankMismatchError(
                f"training_step returned None on {ranks} of {strategy.world_size} ranks, and the others "
                "would wait for their gradients. Skip a batch on all ranks or on none."
            )
        return torch.zeros(()) if skipped else output

    with overridden(strategy, training_step=agreeing):
        result = stock(*args, **kwargs)
    return loop.output_result_cls(None) if skipped else result


def _backward(
    package: str, stock: Any, _plugin: Any, tensor: Any, model: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> None:
    assembly = assembly_training(model)
    if assembly is None:
        stock(tensor, model, optimizer, *args, **kwargs)
        return
    assembly.is_reached = True
    if getattr(model.backward, "__module__", None) == f"{package}.core.module":
        backward.backward(tensor, *args, **kwargs)
    else:  # The module has a backward hook of its own.
        with backward.taking_over_torch():
            model.backward(tensor, *args, **kwargs)


def _clip_gradients(
    stock: Any, _plugin: Any, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
) -> None:
    engine = engine_behind(optimizer)
    if engine is None or clip_val <= 0:
        stock(optimizer, clip_val, gradient_clip_algorithm)
    elif gradient_clip_algorithm == "value":
        engine.clip_grad_value_(clip_val)
    else:
        engine.clip_grad_norm_(clip_val)


def _optimizer_step(stock: Any, plugin: Any, optimizer: Any, model: Any, closure: Any, **kwargs: Any) -> Any:
    assembly, engine = assembly_training(model), engine_behind(optimizer)
    if assembly is None:
        return stock(optimizer, model, closure, **kwargs)
    if engine is None and assembly.engines:
        raise UnsupportedError(
            "This optimizer has no engine, because DeepSpeed makes them once, at the start of fit(). "
            "Return it from configure_optimizers(), or call fit() again."
        )
    with torch.enable_grad():
        result = closure()
        plugin._after_closure(model, optimizer)
    if engine is not None:
        update(engine, **kwargs)
    return result


def _optimizers(stock: Any, _module: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock leaves a single optimizer in its list if DeepSpeed has wrapped it."""
    found = stock(*args, **kwargs)
    is_single = isinstance(found, list) and len(found) == 1 and engine_behind(found[0]) is not None
    return found[0] if is_single else found


def _toggle_optimizer(stock: Any, module: Any, optimizer: Any) -> None:
    """Stock's freezes what is in `param_groups`, which under ZeRO is flat partitions."""
    assembly, engine = assembly_training(module), engine_behind(optimizer)
    if assembly is None or engine is None:
        stock(optimizer)
        return
    module._param_requires_grad_state = {param: param.requires_grad for param in assembly.trained()}
    for param in _of_other_optimizers(assembly, engine):
        param.requires_grad = False


def _untoggle_optimizer(stock: Any, module: Any, optimizer: Any) -> None:
    assembly, engine = assembly_training(module), engine_behind(optimizer)
    if assembly is None or engine is None:
        stock(optimizer)
        return
    own = set(assembly.trained_by(engine).values())
    for param, requires_grad in module._param_requires_grad_state.items():
        if param not in own:
            param.requires_grad = requires_grad
    module._param_requires_grad_state = {}


def _of_other_optimizers(assembly: Assembly, engine: Any) -> list[torch.nn.Parameter]:
    others = (other for other in assembly.engines if other is not engine)
    return [param for other in others for param in assembly.trained_by(other).values()]
