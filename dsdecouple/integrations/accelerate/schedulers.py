"""Decides who steps a scheduler: the loop or the engine.

A torch scheduler is the loop's, as on DDP. One of DeepSpeed's, or from a callable, is the engine's.
"""

from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper, DummyScheduler
from torch.optim.lr_scheduler import LRScheduler

from dsdecouple.backend.lifetime import is_deepspeeds_scheduler
from dsdecouple.integrations.accelerate import optimizer
from dsdecouple.integrations.accelerate.optimizer import PhasedOptimizer
from dsdecouple.integrations.accelerate.prepared import Prepared
from dsdecouple.integrations.core.outside import unscheduled_group


def is_scheduler(item: object) -> bool:
    return isinstance(item, LRScheduler) or belongs_to_engine(item)


def belongs_to_engine(scheduler: object) -> bool:
    return isinstance(scheduler, DummyScheduler) or is_deepspeeds_scheduler(scheduler)


def clash_with_config() -> ValueError:
    return ValueError(
        "A torch scheduler cannot go with a scheduler or an optimizer from the DeepSpeed config. Take "
        "those out of the config, or pass an accelerate.utils.DummyScheduler."
    )


def give_to_engine(wrapper: PhasedOptimizer, scheduler: Any) -> Any:
    engine = wrapper.engines[0]
    given = wrapper.models[0].optimizers.get(engine)
    if isinstance(scheduler, DummyScheduler) and given is not None and given.has_groups_outside:
        raise unscheduled_group()
    if engine.lr_scheduler is None:  # Stock hands it over only in some cases.
        if not isinstance(scheduler, DummyScheduler):
            engine.lr_scheduler = scheduler
        elif scheduler.lr_scheduler_callable is not None:
            engine.lr_scheduler = scheduler.lr_scheduler_callable(engine.basic_optimizer)
        else:
            raise ValueError("A DummyScheduler needs a scheduler in the config, or lr_scheduler_callable.")
    return DeepSpeedSchedulerWrapper(engine.lr_scheduler, wrapper)


def wrap(accelerator: Any, scheduler: Any) -> Any:
    """Prepare a scheduler that has not gone into the making of an engine."""
    scheduled = getattr(scheduler, "optimizer", None)
    owner = next(
        (each for each in optimizer.of(accelerator) if any(scheduled is it for it in (each, each.source))),
        None,
    )
    if belongs_to_engine(scheduler):
        return _wrap_late(owner, scheduler)
    if owner is not None and any(engine.lr_scheduler is not None for engine in owner.engines):
        raise clash_with_config()
    return AcceleratedScheduler(
        scheduler,
        accelerator._optimizers if owner is None else owner,
        step_with_optimizer=accelerator.step_scheduler_with_optimizer,
        split_batches=accelerator.split_batches,
    )


def _wrap_late(owner: PhasedOptimizer | None, scheduler: Any) -> Any:
    if not isinstance(scheduler, DummyScheduler):
        return scheduler  # The loop steps it, on stock as on DDP.
    if owner is None or len(owner.models) != 1:
        raise Prepared.refusal(
            "This DummyScheduler belongs to no engine. Pass it to prepare() with its optimizer and model."
        )
    return give_to_engine(owner, scheduler)
