"""The live engines, in the order of their creation, without keeping any alive."""

import weakref

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

from dsdecouple.errors import DecoupleError
from dsdecouple.gradients.zero0 import GradStore
from dsdecouple.state import EngineState

_ATTRIBUTE = "_dsdecouple_state"
_references: list[weakref.ref[EngineState]] = []


def states() -> list[EngineState]:
    alive = (reference() for reference in _references.copy())
    return [state for state in alive if state is not None]


def find(engine: DeepSpeedEngine) -> EngineState | None:
    # Not getattr: an engine forwards unknown attributes to its module.
    state: EngineState | None = vars(engine).get(_ATTRIBUTE)
    return state


def state_of(engine: DeepSpeedEngine) -> EngineState:
    state = find(engine)
    if state is None:
        raise DecoupleError("This engine has been destroyed. Make a new one with deepspeed.initialize().")
    return state


def add(engine: DeepSpeedEngine) -> EngineState:
    state = vars(engine)[_ATTRIBUTE] = EngineState(engine)
    for other in states():
        _note_shared_parameter(state, other)
    _references[:] = [
        *(reference for reference in _references if reference() is not None),
        weakref.ref(state),
    ]
    _note_foreign_parameters()
    return state


def remove(state: EngineState) -> None:
    state.cleanup.close()
    del vars(state.engine)[_ATTRIBUTE]
    _references[:] = [reference for reference in _references if reference() not in (state, None)]
    for other in states():
        other.rivals.pop(state, None)
    _note_foreign_parameters()


def trainers_of(tensor: Tensor) -> list[EngineState]:
    return [state for state in states() if id(tensor) in state.trained]


def engine_of(module_or_param: object) -> DeepSpeedEngine:
    if isinstance(module_or_param, DeepSpeedEngine):
        return module_or_param
    if isinstance(module_or_param, torch.nn.Module):
        wanted = {id(param) for param in module_or_param.parameters()}
    elif isinstance(module_or_param, Tensor):
        wanted = {id(module_or_param)}
    else:
        raise TypeError(
            f"module_or_param must be a module or a parameter, not {type(module_or_param).__name__}."
        )
    trainers = [state for state in states() if not wanted.isdisjoint(state.trained)]
    if not trainers:
        raise ValueError(
            "No engine trains module_or_param. Pass a model that has been through deepspeed.initialize() "
            "with an optimizer, or a part of it that is not frozen."
        )
    if len(trainers) > 1:
        raise ValueError(
            f"{len(trainers)} engines train module_or_param. Pass a submodule or a parameter that only one "
            "of them trains, or call destroy() on an engine that is no longer used."
        )
    return trainers[0].engine


def _note_shared_parameter(state: EngineState, other: EngineState) -> None:
    shared = next((param for key, param in state.trained.items() if key in other.trained), None)
    if shared is not None and not (_can_share(state) and _can_share(other)):
        state.rivals[other], other.rivals[state] = state.name_of(shared), other.name_of(shared)


def _can_share(state: EngineState) -> bool:
    """Whether the engine uses a parameter and its `.grad` just as a torch optimizer does."""
    return state.has_store and state.store.updates_in_place and not state.store.loss_scale.active


def _note_foreign_parameters() -> None:
    alive = states()
    for state in alive:
        if state.has_store and isinstance(state.store, GradStore):
            state.store.foreign_params = [
                param
                for param in state.engine.param_names
                if id(param) not in state.trained and any(id(param) in other.trained for other in alive)
            ]
