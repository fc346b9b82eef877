"""The patches on `Accelerator`. Each passes straight through in a run without DeepSpeed."""

from collections.abc import Callable
from typing import Any

from dsdecouple.activation.patches import methods
from dsdecouple.integrations.accelerate import (
    checkpoints,
    gradients,
    precision,
    prepare,
    tensor_backward,
    unprepared,
)
from dsdecouple.integrations.accelerate.adoption import adopt
from dsdecouple.integrations.accelerate.prepared import Prepared
from dsdecouple.overrides import Stock, do_nothing


def _under_deepspeed(handler: Stock, first: Callable[[Any], None] = do_nothing) -> Stock:
    def guarded(stock: Stock, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
        if accelerator.distributed_type != "DEEPSPEED":
            return stock(*args, **kwargs)
        first(accelerator)
        return handler(stock, accelerator, *args, **kwargs)

    return guarded


PATCHES = methods(
    "accelerate.accelerator",
    "Accelerator",
    prepare=_under_deepspeed(prepare.prepare, adopt),
    prepare_model=_under_deepspeed(prepare.prepare_model),
    prepare_optimizer=_under_deepspeed(prepare.prepare_one),
    prepare_scheduler=_under_deepspeed(prepare.prepare_one),
    backward=_under_deepspeed(gradients.backward, adopt),
    no_sync=_under_deepspeed(gradients.no_sync, adopt),
    join_uneven_inputs=_under_deepspeed(gradients.join_uneven_inputs),
    unscale_gradients=_under_deepspeed(gradients.unscale_gradients, adopt),
    clip_grad_norm_=_under_deepspeed(gradients.clip_grad_norm_, adopt),
    clip_grad_value_=_under_deepspeed(gradients.clip_grad_value_, adopt),
    save_state=_under_deepspeed(checkpoints.save_state),
    load_state=_under_deepspeed(checkpoints.load_state),
    get_state_dict=_under_deepspeed(checkpoints.get_state_dict),
    free_memory=checkpoints.free_memory,
)
PATCHES += precision.PATCHES


def started() -> None:
    for model in Prepared.alive():
        model.windows_without_step = 0
        tensor_backward.switch_on()


def stopping() -> None:
    tensor_backward.switch_off()
    unprepared.switch_off()
