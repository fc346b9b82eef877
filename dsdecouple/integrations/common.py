"""What the frameworks' opt-ins share: the clipping rule, the start-up line, and an engine's start and end."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING

from dsdecouple.overrides import overridden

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


def start_phases(engine: DeepSpeedEngine) -> None:
    """Make a new engine's first phase call, after which every `step()` and `zero_grad()` is real."""
    from dsdecouple.gradients.shards import assign_grad

    # An earlier run may have left gradients, which ZeRO-0 would apply here.
    left = {param: param.grad for param in engine.module.parameters() if param.grad is not None}
    for param in left:
        param.grad = None
    try:
        engine.optimizer_step()
    finally:
        for param, grad in left.items():
            assign_grad(param, grad)


def release_gathered(engine: DeepSpeedEngine) -> None:
    """`empty_partition_cache()`, which by itself fails once the module has new parameters, such as LoRA's."""
    from torch import nn

    offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    if hasattr(offload, "partition_all_parameters"):
        partitioned = nn.ParameterList(param for param in engine.param_names if hasattr(param, "ds_id"))
        vars(partitioned)["ds_external_parameters"] = tuple
        with overridden(offload, module=partitioned):
            offload.partition_all_parameters()


def destroy(engine: DeepSpeedEngine) -> None:
    """Leave its module fit for a new engine."""
    from dsdecouple import registry

    release_gathered(engine)
    engine.destroy()
    in_use = {module for state in registry.states() for module in state.engine.module.modules()}
    for module in set(engine.module.modules()) - in_use:
        # ZeRO-3 keeps these if it finds them, and they would go on calling the old engine.
        vars(module).pop("pre_bwd_fn", None)
        vars(module).pop("post_bwd_fn", None)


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
