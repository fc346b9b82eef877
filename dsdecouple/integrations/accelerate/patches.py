"""The patches on `Accelerator`. Each passes straight through in a run without DeepSpeed."""

from dsdecouple.activation.patches import Patch, Wrap, Wrapper
from dsdecouple.integrations.accelerate import (
    checkpoints,
    engines,
    gradients,
    plain_backward,
    prepare,
    unprepared,
)

_WRAPPERS: dict[str, Wrapper] = {
    "prepare": prepare.prepare,
    "prepare_model": prepare.prepare_model,
    "prepare_optimizer": prepare.prepare_one,
    "prepare_scheduler": prepare.prepare_one,
    "backward": gradients.under_deepspeed(gradients.backward),
    "no_sync": gradients.no_sync,
    "unscale_gradients": gradients.under_deepspeed(gradients.unscale_gradients),
    "clip_grad_norm_": gradients.under_deepspeed(gradients.clip_grad_norm_),
    "clip_grad_value_": gradients.under_deepspeed(gradients.clip_grad_value_),
    "save_state": checkpoints.save_state,
    "load_state": checkpoints.load_state,
    "get_state_dict": checkpoints.get_state_dict,
    "free_memory": checkpoints.free_memory,
}

PATCHES: list[Patch] = [
    Wrap("accelerate.accelerator", f"Accelerator.{name}", wrapper) for name, wrapper in _WRAPPERS.items()
]


def started() -> None:
    if engines.alive():
        plain_backward.switch_on()


def stopping() -> None:
    plain_backward.switch_off()
    unprepared.switch_off()
    for record in engines.alive():
        record.phased = False  # The layer forgets an engine's phase calls when it is switched off.
