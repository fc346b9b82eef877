"""The patch on TRL's reference and reward models, which it gives to DeepSpeed past Accelerate."""

from collections.abc import Callable
from typing import Any

from dsdecouple.activation.patches import Decorate
from dsdecouple.integrations.accelerate import precision


def _in_mixed_precision(stock: Callable[..., Any]) -> Callable[..., Any]:
    def prepare_deepspeed(model: Any, accelerator: Any) -> Any:
        with precision.making_engine(accelerator, model):
            engine = stock(model, accelerator)
        precision.wrap_forward(accelerator, model)
        return engine

    return prepare_deepspeed


PATCHES = [Decorate("trl.models.utils", "prepare_deepspeed", _in_mixed_precision)]
