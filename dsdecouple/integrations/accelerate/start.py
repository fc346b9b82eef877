"""When the opt-in starts to drive an engine: the line that says so, and engines that stock has prepared."""

from typing import Any

from dsdecouple.integrations import common
from dsdecouple.integrations.accelerate import configs, engines, plain_backward, training_arguments
from dsdecouple.integrations.accelerate.engines import Prepared
from dsdecouple.integrations.accelerate.optimizer import PhasedOptimizer


def log(accelerator: Any, record: Prepared) -> None:
    arguments = training_arguments.of(accelerator)
    clipping = common.describe_threshold(record.threshold)
    loss = f"accelerator.backward() divides it by {accelerator.gradient_accumulation_steps}"
    scheduler = "the loop steps it"
    if arguments is not None:
        loss, scheduler = "the Trainer divides it", "the Trainer steps it"
        if arguments.max_grad_norm > 0:
            clipping = f"the Trainer's max_grad_norm of {arguments.max_grad_norm:g}"
    if record.engine.lr_scheduler is not None:
        scheduler = "the engine steps it, once per update"
    common.log_start(record.engine, "accelerate", clipping=clipping, loss=loss, scheduler=scheduler)


def adopt(accelerator: Any) -> None:
    """Take on the engines that were prepared before the opt-in was switched on."""
    for engine in accelerator._models:
        if not engines.is_engine(engine) or engines.find(engine) is not None:
            continue
        configs.forget_unwritten_clipping(accelerator, engine.config)
        record = Prepared(accelerator, engine, common.written_threshold(engine.config))
        wrappers = [wrapper for wrapper in accelerator._optimizers if wrapper.optimizer is engine.optimizer]
        record.has_lost_optimizer = record.trains and not wrappers
        for wrapper in wrappers:
            PhasedOptimizer.take_over(wrapper, engine.client_optimizer, engine.parameters()).bind(
                [record], []
            )
            log(accelerator, record)
            plain_backward.switch_on()
