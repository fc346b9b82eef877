"""The controllers of the live engines, in the order of their creation, without keeping any alive."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from dsdecouple.backend.lifetime import is_destroyed, is_engine
from dsdecouple.errors import DecoupleError

if TYPE_CHECKING:
    from dsdecouple.state.controller import Controller

_ATTRIBUTE = "_dsdecouple_controller"
_WHILE_OFF = "_dsdecouple_controller_while_off"
_references: list[weakref.ref[Controller]] = []
_set_aside: list[weakref.ref[Controller]] = []


def controllers() -> list[Controller]:
    return [controller for reference in _references.copy() if (controller := reference()) is not None]


def find(engine: object) -> Controller | None:
    # Not getattr: an engine forwards unknown attributes to its module.
    controller: Controller | None = vars(engine).get(_ATTRIBUTE)
    return controller


def controller_of(engine: object) -> Controller:
    controller = find(engine)
    if controller is None:
        raise DecoupleError("This engine has been destroyed. Make a new one with deepspeed.initialize().")
    return controller


def add(controller: Controller) -> None:
    vars(controller.engine).pop(_WHILE_OFF, None)
    vars(controller.engine)[_ATTRIBUTE] = controller
    _find_conflicts(controller)
    _set([*controllers(), controller])


def renew(controller: Controller) -> None:
    """Note that an engine trains other parameters than it did."""
    _find_conflicts(controller)
    _set(controllers())


def _find_conflicts(controller: Controller) -> None:
    for other in (each for each in controllers() if each is not controller):
        shared = next((param for key, param in controller.trained.items() if key in other.trained), None)
        if shared is not None and not (_can_share(controller) and _can_share(other)):
            controller.conflict_found(other, shared)
            other.conflict_found(controller, shared)


def remove(controller: Controller) -> None:
    controller.cleanup.close()
    del vars(controller.engine)[_ATTRIBUTE]
    _set([other for other in controllers() if other is not controller])
    for other in controllers():
        other.conflict_ended(controller)
        controller.conflict_ended(other)


def set_aside(controller: Controller) -> None:
    """Remove a controller while the layer is off. It stays on its engine, where `find()` does not look."""
    _set_aside[:] = map(weakref.ref, [*waiting(), controller])
    remove(controller)
    vars(controller.engine)[_WHILE_OFF] = controller


def waiting() -> list[Controller]:
    """The controllers that have been set aside, and not added again."""
    alive = filter(None, (reference() for reference in _set_aside))
    return [each for each in alive if _WHILE_OFF in vars(each.engine) and not is_destroyed(each.engine)]


def trainers_of(tensor: Tensor) -> list[Controller]:
    return [controller for controller in controllers() if id(tensor) in controller.trained]


def engine_of(module_or_param: object) -> Any:
    if is_engine(module_or_param):
        return module_or_param
    if isinstance(module_or_param, nn.Module):
        wanted = {id(param) for param in module_or_param.parameters()}
    elif isinstance(module_or_param, Tensor):
        wanted = {id(module_or_param)}
    else:
        raise TypeError(
            f"module_or_param must be a module or a parameter, not {type(module_or_param).__name__}."
        )
    trainers = [controller for controller in controllers() if not wanted.isdisjoint(controller.trained)]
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


def _can_share(controller: Controller) -> bool:
    """Whether the engine uses a parameter and its `.grad` just as a torch optimizer does."""
    backend = controller.backend
    return backend.has_store and backend.store.masters.are_the_params and not backend.store.loss_scale.active


def _set(alive: list[Controller]) -> None:
    _references[:] = map(weakref.ref, alive)
    for controller in alive:
        if controller.backend.has_store:
            untrained = (each for each in controller.engine.param_names if id(each) not in controller.trained)
            controller.store.set_foreign_params(list(filter(trainers_of, untrained)))
