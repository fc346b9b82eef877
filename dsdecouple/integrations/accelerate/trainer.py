"""The patches on the Hugging Face Trainer's set-up and saves. It gets its phases from Accelerate.

transformers can be installed without Accelerate, so this module does not import it.
"""

from functools import partial
from typing import Any

from dsdecouple.activation.patches import method
from dsdecouple.backend import parallelism
from dsdecouple.backend.checkpoints import consolidating_by
from dsdecouple.backend.lifetime import is_engine
from dsdecouple.backend.params import is_real
from dsdecouple.backend.precision import weights_dtype
from dsdecouple.checkpoints import checks
from dsdecouple.engine.precision import is_as_on_ddp
from dsdecouple.integrations.accelerate import trainer_checkpoints, training_arguments, ulysses
from dsdecouple.integrations.accelerate.prepared import Prepared
from dsdecouple.integrations.core import state_dicts
from dsdecouple.overrides import Stock, added, overridden

_KEPT = "_dsdecouple_kept_engine"


def kept_engine(accelerator: Any) -> Any:
    """The engine that a second `train()` goes on with, although it starts with `free_memory()`."""
    return vars(accelerator).get(_KEPT)


def _claim_accelerator(trainer: Any) -> None:
    if trainer.is_deepspeed_enabled:
        training_arguments.attach(trainer.accelerator, trainer.args)


def _create_accelerator(stock: Stock, trainer: Any, *args: Any, **kwargs: Any) -> None:
    stock(*args, **kwargs)
    _claim_accelerator(trainer)


def _train(stock: Stock, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not trainer.is_deepspeed_enabled:
        return stock(resume_from_checkpoint, *args, **kwargs)
    checkpoint = trainer_checkpoints.to_resume(trainer, resume_from_checkpoint)
    _claim_accelerator(trainer)
    engine = trainer.model_wrapped
    kept = engine if _can_reuse_engine(trainer, engine) else None
    if kept is None and is_engine(engine):
        trainer.model_wrapped = trainer.model  # Stock would destroy the engine, and then train with it.
    _replace_earlier_trainers(trainer)
    with added(trainer.accelerator, **{_KEPT: kept}), ulysses.with_epochs(trainer.accelerator):
        return stock(checkpoint, *args, **kwargs)


def _replace_earlier_trainers(trainer: Any) -> None:
    """Release the engines of earlier Trainers that hold this model's parameters.

    Training a model in stages takes a Trainer for each, and nothing ends the engine of the one before.
    """
    params = set(trainer.model.parameters())
    for model in Prepared.alive():
        if model.training_arguments is not None and model.front not in trainer.accelerator._models:
            is_partitioned = model.front.zero_optimization_partition_weights()
            wanted = params.intersection(model.front.param_names)
            if any(is_partitioned or param.requires_grad for param in wanted):
                model.release()


def _can_reuse_engine(trainer: Any, engine: Any) -> bool:
    """Whether a second `train()` can reuse this engine.

    On DDP a second `train()` keeps the optimizer's moments, and starts a new schedule.
    """
    model = Prepared.find(engine)
    if model is None or not model.engines:
        return False
    is_replaced = trainer.model_init is not None or trainer.args.auto_find_batch_size
    has_same_optimizer = getattr(trainer.optimizer, "optimizer", None) is engine.optimizer
    return not is_replaced and has_same_optimizer and engine.lr_scheduler is None


def _save_model(stock: Stock, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Gather a PEFT model's weights as any other's, so that the main process can save alone."""
    engine = trainer.model_wrapped
    if (
        not is_engine(engine)
        or parallelism.has_split_params(engine)
        or not any(map(is_real, engine.parameters()))
    ):
        return stock(*args, **kwargs)

    def gather(exclude_frozen_parameters: bool = False) -> object:
        checks.require_complete_updates([engine])
        frozen = {
            param for param in engine.parameters() if exclude_frozen_parameters and not param.requires_grad
        }
        weights = state_dicts.on_host(engine.module, keep=trainer.args.should_save, but=frozen)
        return weights if trainer.args.should_save else None

    with consolidating_by(engine, gather):
        return stock(*args, **kwargs)


def _deepspeed_init(stock: Stock, _instance: None, *args: Any, **kwargs: Any) -> Any:
    """Run the Trainer's `deepspeed_init`, but keep the optimizer and scheduler given, which stock drops."""
    trainer = args[0] if args else kwargs["trainer"]
    optimizer, scheduler = trainer.optimizer, trainer.lr_scheduler
    if kwargs.get("inference"):
        return _init_for_evaluation(trainer, partial(stock, *args, **kwargs))
    if kept_engine(trainer.accelerator) is not None:
        return optimizer, scheduler

    from accelerate.optimizer import AcceleratedOptimizer
    from accelerate.utils import DummyOptim

    config = trainer.accelerator.deepspeed_plugin.deepspeed_config
    if optimizer is None or isinstance(optimizer, AcceleratedOptimizer | DummyOptim) or "optimizer" in config:
        return stock(*args, **kwargs)
    with overridden(trainer, create_optimizer=lambda: optimizer):
        _, configured_scheduler = stock(*args, **kwargs)
    return optimizer, configured_scheduler or scheduler


def _init_for_evaluation(trainer: Any, stock: Stock) -> Any:
    """Run `deepspeed_init` for evaluation, on any ZeRO stage.

    Stock refuses this below ZeRO-3, and spoils the config's optimizer and scheduler for a `train()`.
    """
    config = trainer.accelerator.deepspeed_plugin.hf_ds_config
    for_training = {key: config.config.pop(key) for key in ("optimizer", "scheduler") if key in config.config}
    try:
        with overridden(config, is_zero3=lambda: True):
            return stock()
    finally:
        config.config.update(for_training)


def _prepare_input(stock: Stock, trainer: Any, data: Any) -> Any:
    """Leave a batch's dtypes alone, unless stock has cast the whole model."""
    engine = trainer.model_wrapped
    is_cast = is_engine(engine) and weights_dtype(engine).itemsize == 2 and not is_as_on_ddp(engine)
    with overridden(trainer, is_deepspeed_enabled=trainer.is_deepspeed_enabled and is_cast):
        return stock(data)


PATCHES = [
    method("transformers.trainer", "Trainer._prepare_input", _prepare_input),
    method("transformers.trainer", "Trainer.create_accelerator_and_postprocess", _create_accelerator),
    method("transformers.trainer", "Trainer.train", _train),
    method("transformers.trainer", "Trainer._save_checkpoint", trainer_checkpoints.save),
    method("transformers.trainer", "Trainer.save_model", _save_model),
    method("transformers.trainer", "deepspeed_init", _deepspeed_init),
]
