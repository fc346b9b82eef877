"""What the frameworks' opt-ins share: the clipping rule, and the line that rank 0 logs at the start."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

_log = logging.getLogger("dsdecouple")


def written_threshold(config: Mapping[str, object]) -> float | None:
    """The `gradient_clipping` above 0 that somebody wrote in a DeepSpeed config, if any.

    Ask before the framework fills in "auto" or a default of its own.
    """
    value = config.get("gradient_clipping")
    if isinstance(value, bool) or not isinstance(value, Real):
        return None
    return float(value) if float(value) > 0 else None


def clip_unless_clipped(engine: DeepSpeedEngine, threshold: float | None) -> None:
    """Apply a written threshold ahead of an update, unless the loop's own clip has won."""
    if threshold is not None and not engine.was_clipped():
        engine.clip_grad_norm_(threshold)


def describe_threshold(threshold: float | None) -> str:
    if threshold is None:
        return "only the loop's own call clips, since no threshold is written in the DeepSpeed config"
    return f"the loop's own call, or else the DeepSpeed config's threshold of {threshold:g}"


def log_start(engine: DeepSpeedEngine, opt_in: str, *, clipping: str, loss: str, scheduler: str) -> None:
    """Say on rank 0 which threshold applies, who divides the loss and who steps the scheduler."""
    if engine.global_rank == 0:
        _log.warning(
            "dsdecouple (%s) drives %s. Clipping: %s. Loss: %s. Scheduler: %s.",
            opt_in,
            type(engine.module).__name__,
            clipping,
            loss,
            scheduler,
        )
