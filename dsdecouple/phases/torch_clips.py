"""`torch.nn.utils`' clip functions, which under ZeRO find no `.grad`."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dsdecouple import activation, registry
from dsdecouple.activation.patches import Patch, WrapInside
from dsdecouple.phases import joint
from dsdecouple.state import EngineState


def _clip_norm(
    parameters: list[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    return joint.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)


def _clip_value(parameters: list[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    joint.clip_grad_value_(parameters, clip_value)


def _watching(name: str, threshold_name: str, through_engines: Callable[..., Any]) -> Patch:
    def wrapper(wrapped: Callable[..., Any], _instance: None, args: Any, kwargs: Any) -> Any:
        if not registry.states() or not (args or "parameters" in kwargs):
            return wrapped(*args, **kwargs)
        kwargs = dict(kwargs)
        given, *others = args or [kwargs.pop("parameters")]
        parameters = [given] if isinstance(given, Tensor) else list(given)
        ids = {id(param) for param in parameters}
        states = [state for state in registry.states() if joint.stands_for(state, ids)]
        if not parameters:  # They may be from the empty groups of a ZeRO-3 optimizer.
            states = [
                state for state in registry.states() if state.partitioning and state.window.had_backward
            ]
        holders = [state for state in states if not state.in_gathered_grads]
        if holders and all(_clips_through_engine(state) for state in holders):
            return through_engines(parameters, *others, **kwargs)
        result = wrapped(parameters, *others, **kwargs)
        for state in states:
            _note_clip(state, name, float(others[0] if others else kwargs[threshold_name]))
        return result

    return WrapInside("torch.nn.utils.clip_grad", name, wrapper)


def _clips_through_engine(state: EngineState) -> bool:
    if not state.driven:
        return False
    # On ZeRO-0, `.grad` may be unreduced, and in fp16 it is the layer that has put the loss scale in.
    return activation.is_integrating() or (
        state.store.exposed and (state.phased or state.engine.fp16_enabled())
    )


def _note_clip(state: EngineState, name: str, threshold: float) -> None:
    if state.in_gathered_grads:
        state.window.clipped |= threshold != math.inf
    elif state.engine.zero_optimization() or (state.driven and state.store.loss_scale.active):
        state.warn_once(
            f"torch.nn.utils.{name}() sees no gradient under ZeRO, and a scaled one under a loss scale. "
            f"Call engine.{name}() instead."
        )


PATCHES = [
    _watching("clip_grad_norm_", "max_norm", _clip_norm),
    _watching("clip_grad_value_", "clip_value", _clip_value),
]
