"""Makes the engines of the Trainer's `DeepSpeedStrategy`, for `fit`, `validate`, `test` and `predict`."""

import importlib
from typing import Any

from torch import nn

from dsdecouple.backend.params import has_partition
from dsdecouple.engine.opt_in import left_to_framework
from dsdecouple.errors import UnsupportedError
from dsdecouple.integrations.core.user_optimizer import UserOptimizer
from dsdecouple.integrations.lightning import building
from dsdecouple.integrations.lightning.assembly import Assembly, with_written_threshold
from dsdecouple.integrations.lightning.precision import making_engines

_LAST = "_dsdecouple_last_assembly"


def format_config(stock: Any, strategy: Any) -> None:
    if strategy.config is not None:
        strategy.config = with_written_threshold(strategy.config)
    stock()


def init_deepspeed(package: str, _stock: Any, strategy: Any) -> None:
    """Set up the strategy's engines. Stock's adds only a warning and an error, about clips that now work."""
    plugins = importlib.import_module(f"{package}.plugins")
    if not isinstance(strategy.precision_plugin, plugins.DeepSpeedPrecision):
        raise UnsupportedError(
            f"{type(strategy.precision_plugin).__name__} would run the backward past DeepSpeed. Use "
            "Trainer(precision=...), or derive the plugin from DeepSpeedPrecision."
        )
    module = strategy.model
    if not strategy.lightning_module.trainer.training:
        strategy._initialize_deepspeed_inference(module)
        return
    _release_earlier_engines(strategy, module)
    if strategy._layer_sync:  # Stock ignores sync_batchnorm=True, but undoes it at the end as DDP does.
        strategy._layer_sync.apply(module)
    with making_engines(strategy, module), left_to_framework():
        strategy._initialize_deepspeed_train(module)
    assembly = Assembly.find(strategy.model)
    if assembly is None:  # A subclass has made the engine in its own way.
        assembly = Assembly(strategy.model, [strategy.model])
        assembly.start({})
        _install(strategy, assembly)
        strategy.optimizers = strategy.optimizers  # Wraps them anew, now that their engine is known.
    _log_start(assembly, module.trainer, automatic=module.automatic_optimization)


def initialize_train(package: str, stock: Any, strategy: Any, model: nn.Module) -> None:
    if "optimizer" in strategy.config:
        stock(model)
        return
    lightning = importlib.import_module(f"{package}.core.optimizer")
    optimizers, configs = lightning._init_optimizers_and_lr_schedulers(model)
    if isinstance(optimizers[0], lightning._MockOptimizer):  # configure_optimizers() returned None.
        _install(strategy, building.assemble_without_optimizer(strategy, model))
        strategy.optimizers = optimizers
        return

    def initialize(module: nn.Module, given: UserOptimizer) -> Any:
        own = next((each.scheduler for each in configs if each.scheduler.optimizer is given.source), None)
        engine, _ = strategy._setup_model_and_optimizer(module, given.optimizer, own)
        if own is None and engine.lr_scheduler is not None:  # From the DeepSpeed config.
            configs.append(lightning.LRSchedulerConfig(engine.lr_scheduler, interval="step"))
        engine.lr_scheduler = None  # Lightning steps, saves and restores them.
        return engine

    assembly = building.assemble(strategy, model, optimizers, initialize)
    strategy._set_deepspeed_activation_checkpointing()
    _install(strategy, assembly)
    strategy.optimizers = [  # Hooks have to find the tensors outside the module in their optimizer's groups.
        given.source if given.outside else engine.optimizer for engine, given in assembly.optimizers.items()
    ]
    strategy.lr_scheduler_configs = configs


def initialize_inference(_stock: Any, strategy: Any, model: nn.Module) -> None:
    """Set up for evaluation, and reuse the module's engines if it has any.

    Stock's strips the module of all hooks, the user's too, and drops the optimizers of a `fit`.
    """
    last: Assembly | None = vars(strategy).get(_LAST)
    if last is not None and Assembly.find(last.front) is last and last.module is model:
        model.to(strategy.root_device)  # The end of each run moves it to the CPU.
        last.buffers_are_due = True
        strategy.model = last.front
    else:
        evaluate_only(strategy, model)


def evaluate_only(strategy: Any, module: nn.Module) -> None:
    _release_earlier_engines(strategy, module)
    _install(strategy, building.assemble_without_optimizer(strategy, module))


def _release_earlier_engines(strategy: Any, module: nn.Module) -> None:
    for assembly in building.sharing_parameters_with(module):
        assembly.release()
    strategy.optimizers, strategy.lr_scheduler_configs = [], []
    if any(map(has_partition, module.parameters())):
        # The end of a run has moved it to the CPU, and DeepSpeed leaves a partitioned module where it is.
        module.to(strategy.root_device)


def _install(strategy: Any, assembly: Assembly) -> None:
    strategy.model = assembly.front
    vars(strategy)[_LAST] = assembly
    assembly.share_buffers(lambda: True, every_update=strategy.lightning_module.automatic_optimization)


def _log_start(assembly: Assembly, trainer: Any, *, automatic: bool) -> None:
    clipping = None
    if trainer.gradient_clip_val:
        algorithm = getattr(trainer.gradient_clip_algorithm, "value", "norm")
        clipping = f"the Trainer's gradient_clip_val of {trainer.gradient_clip_val:g}, by {algorithm}"
    batches = trainer.accumulate_grad_batches
    loss = "not divided"
    if batches > 1:
        loss = (
            f"Lightning divides it by {batches}, once. Without the opt-in DeepSpeed divides it again, so "
            f"gradients are now {batches} times as large as in such a run"
        )
    scheduler = "Lightning steps it" if automatic else "the module steps it"
    assembly.log_start(clipping=clipping, loss=loss, scheduler=scheduler)
