"""DeepSpeed's calls that save, load, release or move weights, and would lose what the loop has done."""

import inspect
from collections.abc import Callable
from typing import Any

from deepspeed import DeepSpeedEngine

from dsdecouple import registry
from dsdecouple.activation.patches import Patch, Wrap
from dsdecouple.gradients.wholes import forget_second_copies
from dsdecouple.state import EngineState


def optimizer_state_dict(state: EngineState, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state.require_whole_update("optimizer.state_dict()")
    state.weight_edits.keep()
    return original(*args, **kwargs)


def _save(wrapped: Callable[..., Any], engine: DeepSpeedEngine, args: Any, kwargs: Any) -> Any:
    state = registry.find(engine)
    if state is not None:
        state.require_whole_update("This save")
    return _release(wrapped, engine, args, kwargs)


def _release(wrapped: Callable[..., Any], engine: DeepSpeedEngine, args: Any, kwargs: Any) -> Any:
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
            forget_second_copies(engine.module.parameters())  # DeepSpeed keeps those of frozen ones.
        state.weight_edits.after_load()
        options = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        if options.get("load_optimizer_states", True) and not options.get("load_module_only", False):
            state.is_half_updated = False
    return path, client_state


def _move_states(wrapped: Callable[..., None], engine: DeepSpeedEngine, args: Any, kwargs: Any) -> None:
    state = registry.find(engine)
    if state is None or not state.has_store:
        wrapped(*args, **kwargs)
        return
    if state.partitioning is not None:
        state.partitioning.wholes.keep_edits()
    wrapped(*args, **kwargs)
    state.store.follow_buffers()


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
    Wrap(_ENGINE, "DeepSpeedEngine.save_checkpoint", _save),
    Wrap(_ENGINE, "DeepSpeedEngine.save_16bit_model", _save),
    Wrap(_ENGINE, "DeepSpeedEngine.empty_partition_cache", _release),
    Wrap(_ENGINE, "DeepSpeedEngine._zero3_consolidated_16bit_state_dict", _save),
    Wrap(_ENGINE, "DeepSpeedEngine.load_checkpoint", _load),
    Wrap(_ENGINE, "DeepSpeedEngine.offload_states", _move_states),
    Wrap(_ENGINE, "DeepSpeedEngine.reload_states", _move_states),
    Wrap("deepspeed.runtime.zero.partition_parameters", "GatheredParameters.__exit__", _leave_gathered),
]
