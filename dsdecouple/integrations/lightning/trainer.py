"""The Trainer's loops under `DeepSpeedStrategy`: backward, clip, update and toggling, as on DDP."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import wrapt

import dsdecouple
from dsdecouple.activation.patches import Getter, Patch, Wrap, method, methods
from dsdecouple.engine.closures import check_closure
from dsdecouple.errors import PhaseOrderError, UnsupportedError
from dsdecouple.integrations.core.backward import AutogradCall, backward
from dsdecouple.integrations.lightning import (
    averaging,
    finetuning,
    precision,
    skipping,
    trainer_checkpoints,
    trainer_setup,
)
from dsdecouple.integrations.lightning.assembly import (
    Assembly,
    assembly_training,
    assembly_with,
    engine_behind,
)
from dsdecouple.integrations.lightning.optimizers import wrap_optimizer
from dsdecouple.state import registry


def patches(package: str) -> list[Patch]:
    strategies = f"{package}.strategies.deepspeed"
    return [
        *methods(
            strategies,
            "DeepSpeedStrategy",
            _format_config=trainer_setup.format_config,
            init_deepspeed=partial(trainer_setup.init_deepspeed, package),
            _initialize_deepspeed_train=partial(trainer_setup.initialize_train, package),
            _initialize_deepspeed_inference=trainer_setup.initialize_inference,
            optimizer_state=_optimizer_state,
            save_checkpoint=trainer_checkpoints.save,
            load_checkpoint=trainer_checkpoints.load,
            _restore_zero_state=trainer_checkpoints.restore_full_weights,
        ),
        Wrap(strategies, "DeepSpeedStrategy.handles_gradient_accumulation", _handles_accumulation, Getter),
        *methods(
            f"{package}.plugins.precision.deepspeed",
            "DeepSpeedPrecision",
            backward=partial(_backward, package),
            clip_gradients=_clip_gradients,
            optimizer_step=_optimizer_step,
        ),
        *methods(
            f"{package}.core.module",
            "LightningModule",
            optimizers=_optimizers,
            toggle_optimizer=_toggle_optimizer,
            untoggle_optimizer=_untoggle_optimizer,
        ),
        method(f"{package}.core.optimizer", "LightningOptimizer.__init__", wrap_optimizer),
        method(f"{package}.strategies.parallel", "ParallelStrategy.block_backward_sync", _block_sync),
        method(
            f"{package}.loops.optimization.automatic",
            "_AutomaticOptimization._training_step",
            skipping.training_step,
        ),
        method(f"{package}.callbacks", "GradientAccumulationScheduler.on_train_start", _allow_changing_steps),
        method(f"{package}.tuner.lr_finder", "_LRFinder._exchange_scheduler", _exchange_scheduler),
        method(
            f"{package}.utilities.deepspeed",
            "convert_zero_checkpoint_to_fp32_state_dict",
            trainer_checkpoints.convert,
        ),
        *averaging.patches(package),
        *finetuning.patches(package),
        *precision.patches(package, is_fabric=False),
    ]


def stopping() -> None:
    for assembly in Assembly.alive():
        trainer = vars(assembly.module).get("_trainer")
        if trainer is not None and trainer.state.fn == "fit" and trainer.state.status == "running":
            raise PhaseOrderError(
                "dsdecouple.disable() cannot be called during Trainer.fit(), whose engines were set up for "
                "the lightning opt-in. Call it before or after."
            )


def _handles_accumulation(stock_value: bool, strategy: Any) -> bool:
    """Whether DeepSpeed handles gradient accumulation, which it does not under the opt-in.

    Lightning then ends each window itself, and runs the optimizer's hooks once for each.
    """
    return stock_value and Assembly.find(strategy.model) is None


def _allow_changing_steps(stock: Any, _callback: Any, trainer: Any, pl_module: Any) -> None:
    """Let `GradientAccumulationScheduler` run under DeepSpeed.

    Stock refuses DeepSpeed by the strategy's class, but here Lightning ends each window.
    """
    if Assembly.find(trainer.strategy.model) is not None:
        trainer = SimpleNamespace(strategy=None, accumulate_grad_batches=trainer.accumulate_grad_batches)
    stock(trainer, pl_module)


def _exchange_scheduler(stock: Any, _finder: Any, trainer: Any) -> None:
    """Give the learning-rate finder the inner optimizers, since its torch scheduler refuses DeepSpeed's."""
    strategy = trainer.strategy
    assembly, optimizers = Assembly.find(strategy.model), strategy.optimizers
    if assembly is None or not assembly.engines:
        stock(trainer)
        return
    strategy.optimizers = [engine.basic_optimizer for engine in assembly.engines]
    try:
        stock(trainer)
    finally:
        strategy.optimizers = optimizers


def _optimizer_state(stock: Any, _strategy: Any, optimizer: Any) -> Any:
    """The state of the engine's optimizer, for the Trainer's dictionary, from which a save drops it again."""
    engine = engine_behind(optimizer)
    return stock(optimizer if engine is None else engine.optimizer)


def _block_sync(stock: Any, strategy: Any) -> Any:
    assembly = Assembly.find(strategy.model)
    return stock() if assembly is None else assembly.no_sync()


def _backward(
    package: str, stock: Any, _plugin: Any, tensor: Any, model: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> None:
    is_running = False

    def through_engines(of_torch: Any, _instance: None, args: Any, kwargs: Any) -> None:
        nonlocal is_running
        if is_running:
            of_torch(*args, **kwargs)
            return
        is_running = True
        try:
            AutogradCall(*args, **kwargs).run(Assembly)
        finally:
            is_running = False

    if (assembly := assembly_training(model)) is None:
        stock(tensor, model, optimizer, *args, **kwargs)
        return
    assembly.note_reached()
    if getattr(model.backward, "__module__", None) == f"{package}.core.module":
        backward(Assembly, tensor, *args, **kwargs)
    else:  # The module has a backward hook of its own, which calls torch.
        with wrapt.scoped_function_wrapper(torch.autograd, "backward", through_engines):
            model.backward(tensor, *args, **kwargs)


def _clip_gradients(
    stock: Any, _plugin: Any, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
) -> None:
    engine = engine_behind(optimizer)
    if engine is None or clip_val <= 0:
        stock(optimizer, clip_val, gradient_clip_algorithm)
    elif registry.controller_of(engine).outside is not None:
        by_value = gradient_clip_algorithm == "value"
        clip = dsdecouple.clip_grad_value_ if by_value else dsdecouple.clip_grad_norm_
        clip(assembly_with(engine).optimized_with(engine), clip_val)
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
    if engine is not None:
        check_closure(engine)
    with torch.enable_grad():
        result = closure()
        if engine is not None:  # The window's last training_step may have returned None.
            registry.controller_of(engine).whole_grads.window_ended()
        plugin._after_closure(model, optimizer)
    if engine is not None:
        assembly_with(engine).update(engine, step_scheduler=False, **kwargs)
    return result


def _optimizers(stock: Any, _module: Any, *args: Any, **kwargs: Any) -> Any:
    """Return a single optimizer bare. Stock leaves it in its list if DeepSpeed has wrapped it."""
    found = stock(*args, **kwargs)
    is_single = isinstance(found, list) and len(found) == 1 and engine_behind(found[0]) is not None
    return found[0] if is_single else found


def _toggle_optimizer(stock: Any, module: Any, optimizer: Any) -> None:
    """Freeze what only the other optimizers train.

    Stock's freezes what is in `param_groups`, which under ZeRO is flat partitions.
    """
    assembly, engine = assembly_training(module), engine_behind(optimizer)
    if assembly is None or engine is None:
        stock(optimizer)
        return
    state = {
        param: param.requires_grad for each in assembly.engines for param in assembly.optimized_with(each)
    }
    module._param_requires_grad_state = state
    for param in state.keys() - assembly.optimized_with(engine):
        param.requires_grad = False


def _untoggle_optimizer(stock: Any, module: Any, optimizer: Any) -> None:
    assembly, engine = assembly_training(module), engine_behind(optimizer)
    if assembly is None or engine is None:
        stock(optimizer)
        return
    own = set(assembly.optimized_with(engine))
    for param, requires_grad in module._param_requires_grad_state.items():
        if param not in own:
            param.requires_grad = requires_grad
    module._param_requires_grad_state = {}
