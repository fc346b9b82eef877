"""The calls at which an engine follows the program's unfreezing, new groups and new parameters.

The earliest is the best, since until then a rank holds such a parameter's whole gradient.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dsdecouple.backend import frozen_groups
from dsdecouple.backend.compiler import eager
from dsdecouple.backend.params import has_partition
from dsdecouple.backend.precision import weights_dtype
from dsdecouple.backprop import autograd
from dsdecouple.engine import relayout
from dsdecouple.errors import PhaseOrderError, UnsupportedError, listing
from dsdecouple.optimizers.new_groups import require_inside, tensors_of
from dsdecouple.overrides import Stock
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.layout import Changes
from dsdecouple.state.skeletons import model_of
from dsdecouple.state.values import Activity
from dsdecouple.weights.partitioned import Weight


def follow(controller: Controller, call: str, *, of_module: bool = False) -> None:
    """Follow the changes of an engine's optimizer, or `of_module` too, before a call that all ranks make."""
    if controller.is_updating or not _is_following(controller):
        return
    found = {each: _find(each, of_module=of_module) for each in _of_its_model(controller, of_module)}
    if any(changes.added or changes.has_lost_some for changes in found.values()) or (
        not of_module and found[controller].is_regrouped and controller.siblings
    ):
        found = {each: _find(each, of_module=True) for each in _of_its_model(controller, True)}
    is_renamed = any(changes.added or changes.has_lost_some for changes in found.values())
    for each, changes in found.items():  # The engine around the whole model comes first.
        if changes.are_any or is_renamed:
            carry_out(each, call, changes, to_train(each, changes))


def follow_at_phase_call(controller: Controller, call: str) -> None:
    if controller.is_supported and not controller.is_driven and _find(controller).are_any:
        controller.start_driving()
    follow(controller, call)


def follow_if_possible(controller: Controller, call: str) -> None:
    """A model that has only lost parameters may stay as it is. With its adapters merged, it has to."""
    engines = _of_its_model(controller, True)
    found = (_find(each, of_module=True)._replace(has_lost_some=False) for each in engines)
    if all(map(_is_at_leisure, engines)) and any(changes.are_any for changes in found):
        follow(controller, call, of_module=True)


def to_train(controller: Controller, changes: Changes) -> set[Tensor]:
    """The parameters that have had master weights and are still the optimizer's, and the unfrozen ones."""
    if not controller.backend.has_store:
        return set()
    store, members = controller.store, set(chain(*changes.groups))
    if store.masters.are_the_params:  # Its reduction finds out by itself when a rank has unfrozen one.
        is_alone = controller.engine.seq_dp_world_size == 1
        dormant = (
            controller.frozen_at_start if is_alone else (store.params[at] for at in store.reduction.dormant)
        )
        return members.difference(dormant)
    model = model_of(controller.engine.module)
    require_inside([model], members.difference(*controller.layout.groups))
    if len(members) < sum(map(len, changes.groups)):
        raise ValueError("A parameter is in the optimizer's groups twice. Take one of the two out.")
    if not (trained := members.intersection([*store.params, *changes.unfrozen], model.parameters())):
        raise UnsupportedError(
            "The optimizer no longer has any parameter of the model that it has trained, and DeepSpeed "
            "needs one. Give it the new parameters with add_param_group()."
        )
    if back := [
        name
        for name, param in model.named_parameters()
        if param in trained and param in controller.layout.lost
    ]:
        raise UnsupportedError(
            f"The optimizer's state of {listing(back)} was dropped when that left the optimizer or the "
            "model. To keep a state, leave the parameter in both, and freeze it. To start afresh, make a new "
            "nn.Parameter of its values."
        )
    for param in filter(has_partition, trained.difference(store.params)):
        Weight.of(param).padded()  # It refuses one that is quantized.
    return trained


def carry_out(controller: Controller, call: str, changes: Changes, trained: set[Tensor]) -> None:
    if controller.backend.has_store:
        call = f"{call}, after a change of what is trained,"
        controller.require_ready(call, is_phase=True)
        controller.store.require_reloaded(*controller.store.offloaded())
        if controller.view is not None and controller.view.is_in_call:
            raise PhaseOrderError(f"{call} cannot be called inside gathered_optimizer_state().")
    controller.layout.compare(changes)
    relayout.lay_out(controller, changes, trained)


@eager
def before_forward(controller: Controller) -> None:
    """Below ZeRO-3, and for a model that is held whole, one rank may run a forward alone."""
    if not _is_following(controller) or autograd.current_task() != -1:
        return
    weights = controller.weight_edits.partitioned
    gathers = bool(weights) and not weights[0].blocks
    engines = _of_its_model(controller, True)
    if not all(map(_is_at_leisure, engines)):
        return
    if weights and (gathers or torch.is_grad_enabled()) and controller.layout.has_grown():
        follow(controller, "A forward", of_module=True)
    for each in engines if torch.is_grad_enabled() else ():
        follow(each, "A forward")
        if gathers and each.is_driven:
            each.layout.collectives_coming()


@contextmanager
def around_backward() -> Iterator[None]:
    """Follow the changes for a forward that has gone past the engine.

    A weight that has to be cast waits until the backward is done, since the graph may have saved it.
    """
    changed = {
        each: changes
        for each in registry.controllers()
        if each.is_driven and (changes := _find(each)).are_any
    }
    for each, changes in changed.items():
        if _is_at_leisure(each) and all(
            param.dtype == weights_dtype(each.engine) for param in changes.unfrozen
        ):
            follow(each, "A backward")
    yield
    for each in filter(_is_at_leisure, changed):
        follow(each, "A backward")


def add_param_group(controller: Controller, stock: Stock, param_group: Any) -> None:
    """That of the optimizer that DeepSpeed was given. The new layout waits, since more groups may come."""
    store, params = controller.store, tensors_of(param_group)
    if not store.masters.are_the_params:
        require_inside([model_of(controller.engine.module)], params)
        if not controller.is_driven:
            controller.warn_once(
                "A stock loop cannot train a group from add_param_group(). Call engine.start_phases() first."
            )
    stock(param_group)
    if (inner := store.inner_optimizer) is not controller.engine.basic_optimizer:
        inner.param_groups.append(param_group)
    if controller.is_driven:
        frozen_groups.hide_later_groups(store.optimizer, len(controller.layout.groups))
    # A forward would not wait for rank 0's values, or ZeRO-3's hooks, if it went past the engine.
    known = [each.engine.param_names for each in _of_its_model(controller, True)]
    if _is_at_leisure(controller) and not all(any(param in each for each in known) for param in params):
        follow(controller, "add_param_group()", of_module=True)


def _find(controller: Controller, *, of_module: bool = False) -> Changes:
    return controller.layout.changes(registry.trainers_of, of_module=of_module)


def _of_its_model(controller: Controller, are_all: bool) -> list[Controller]:
    others = controller.siblings if are_all else ()
    return [
        each
        for each in registry.controllers()
        if each is controller or (each in others and _is_following(each))
    ]


def _is_following(controller: Controller) -> bool:
    if controller.backend.has_optimizer:
        return controller.is_driven
    return controller.has_real_weights


def _is_at_leisure(controller: Controller) -> bool:
    """Whether it can be laid out now. If not, a later call does that, or raises."""
    if not controller.backend.has_store:
        return True
    is_idle = controller.is_at_rest() and controller.activity is Activity.IDLE and controller.fault is None
    is_in_use = controller.is_updating or (controller.view is not None and controller.view.is_in_call)
    return is_idle and not (is_in_use or controller.store.offloaded())
