"""DeepSpeed's calls that save, load or release weights, and would lose the loop's edits of them."""

from collections.abc import Callable
from typing import Any

from deepspeed import DeepSpeedEngine

from dsdecouple import registry
from dsdecouple.activation.patches import Patch, Wrap
from dsdecouple.state import EngineState


def optimizer_state_dict(state: EngineState, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state.weight_edits.keep()
    return original(*args, **kwargs)


def _save_or_release(wrapped: Callable[..., Any], engine: DeepSpeedEngine, args: Any, kwargs: Any) -> Any:
    state = registry.find(engine)
    if state is None:
        return wrapped(*args, **kwargs)
    state.weight_edits.keep()
    result = wrapped(*args, **kwargs)
    if state.partitioning is not None:
        state.partitioning.gather_held()
    return result


def _load(wrapped: Callable[..., Any], engine: DeepSpeedEngine, args: Any, kwargs: Any) -> Any:
    path, client_state = wrapped(*args, **kwargs)
    state = registry.find(engine)
    if state is not None and path is not None:
        if state.partitioning is not None:
            state.partitioning.gather_held(anew=True)
        state.weight_edits.after_load()
    return path, client_state


def _leave_gathered(wrapped: Callable[..., Any], block: Any, args: Any, kwargs: Any) -> Any:
    states = registry.states() if block.enabled else []
    partitionings = [state.partitioning for state in states if state.partitioning is not None]
    for partitioning in partitionings:
        partitioning.wholes.keep_edits(block.params)
    result = wrapped(*args, **kwargs)
    for partitioning in partitionings:
        partitioning.gather_held()
    return result


_ENGINE = "deepspeed.runtime.engine"

PATCHES: list[Patch] = [
    Wrap(_ENGINE, "DeepSpeedEngine.save_checkpoint", _save_or_release),
    Wrap(_ENGINE, "DeepSpeedEngine.save_16bit_model", _save_or_release),
    Wrap(_ENGINE, "DeepSpeedEngine.empty_partition_cache", _save_or_release),
    Wrap(_ENGINE, "DeepSpeedEngine._zero3_consolidated_16bit_state_dict", _save_or_release),
    Wrap(_ENGINE, "DeepSpeedEngine.load_checkpoint", _load),
    Wrap("deepspeed.runtime.zero.partition_parameters", "GatheredParameters.__exit__", _leave_gathered),
]
