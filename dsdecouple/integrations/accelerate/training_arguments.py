"""The arguments of the Hugging Face Trainer that owns an Accelerator."""

from typing import Any

_ARGUMENTS = "_dsdecouple_training_arguments"


def attach(accelerator: Any, arguments: Any) -> None:
    vars(accelerator)[_ARGUMENTS] = arguments


def of(accelerator: Any) -> Any:
    """The `TrainingArguments`, if a Trainer owns this Accelerator."""
    return vars(accelerator).get(_ARGUMENTS)


def has_filled_clipping(accelerator: Any) -> bool:
    """Whether the config's threshold is only a copy of `max_grad_norm`, which the Trainer applies itself."""
    arguments = of(accelerator)
    if arguments is None:
        return False
    if not arguments.deepspeed:
        return bool(accelerator.deepspeed_plugin.gradient_clipping == "auto")
    from accelerate.utils import HfDeepSpeedConfig

    return bool(HfDeepSpeedConfig(arguments.deepspeed).get_value("gradient_clipping") == "auto")
