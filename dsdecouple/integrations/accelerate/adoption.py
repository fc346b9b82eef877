"""Takes on the engines that stock Accelerate prepared before the opt-in was switched on."""

from typing import Any

from dsdecouple.backend.lifetime import is_destroyed, is_engine
from dsdecouple.integrations.accelerate import configs, tensor_backward
from dsdecouple.integrations.accelerate.optimizer import PhasedOptimizer
from dsdecouple.integrations.accelerate.prepared import Prepared


def adopt(accelerator: Any) -> None:
    for engine in filter(is_engine, accelerator._models):
        if is_destroyed(engine) or Prepared.find(engine) is not None:
            continue
        configs.forget_unwritten_clipping(accelerator, engine.config)
        model = Prepared(accelerator, engine)
        wrappers = [wrapper for wrapper in accelerator._optimizers if wrapper.optimizer is engine.optimizer]
        model.has_lost_optimizer = bool(model.engines) and not wrappers
        for wrapper in wrappers:
            PhasedOptimizer.take_over(wrapper, engine.client_optimizer, engine.parameters()).bind(
                [model], [engine], []
            )
            model.announce(accelerator)
            tensor_backward.switch_on()
