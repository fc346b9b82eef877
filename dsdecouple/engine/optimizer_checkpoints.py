"""Saving and loading a wrapped optimizer. What DeepSpeed's format lacks goes in a record beside it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.distributed as dist

from dsdecouple.backend import checkpoints
from dsdecouple.backend.checkpoint_files import RECORD, copied
from dsdecouple.backend.frozen_groups import hidden_groups, shown_groups
from dsdecouple.backend.param_groups import settings_of
from dsdecouple.errors import DecoupleError
from dsdecouple.optimizers.elementwise import ElementwiseView
from dsdecouple.optimizers.everything import CopiesView, GlobalView
from dsdecouple.optimizers.kinds import Kind
from dsdecouple.optimizers.per_tensor import PerTensorView
from dsdecouple.optimizers.states import State
from dsdecouple.optimizers.view import Record, View
from dsdecouple.overrides import Stock, do_nothing, overridden
from dsdecouple.state.controller import Controller

# Users keep these: docs/formats.md has the layout, and every later release reads version 1.
_VERSION = 1
_FROZEN_GROUPS = "dsdecouple_frozen_groups"


def state_dict(controller: Controller, stock: Stock) -> Any:
    controller.require_complete_update("optimizer.state_dict()")
    controller.weight_edits.sync_masters()
    view = controller.view
    saved, record = (stock(), None) if view is None else view.save(stock)
    if hidden := hidden_groups(controller.store.optimizer):
        settings = {position: settings_of(group) for position, group in hidden.items()}
        saved[_FROZEN_GROUPS] = {"version": _VERSION, "settings": settings}
    if view is not None and record is not None:
        optimizer, update = type(view.optimizer).__name__, controller.engine.global_steps
        saved[RECORD] = {
            "version": _VERSION,
            "kind": view.choice.kind.value,
            "optimizer": optimizer,
            "update": update,
            **record,
        }
    return saved


def load_state_dict(controller: Controller, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    with checkpoints.serial_load_handoff(kwargs) as end_turn:

        def load() -> Any:
            try:
                return stock(*args, **kwargs)
            finally:
                end_turn()

        saved, loads_states = checkpoints.own_state_dict(controller.store.optimizer, args, kwargs)
        has_states = isinstance(saved, Mapping) and loads_states
        with loading_frozen_groups(controller, saved) if has_states else nullcontext():
            record = record_in(controller, saved) if has_states else None
            return _load(controller, load, record, loads_states=loads_states)


def _load(controller: Controller, stock: Stock, record: Record | None, *, loads_states: bool) -> Any:
    """Load a wrapper's state and the layer's record. It makes no collective before it has called `stock`."""
    if isinstance(controller.view, CopiesView):
        with controller.view.as_saved():
            result = stock()
        controller.close_view()
        controller.open_view()
        return result
    if record is None:
        with replacing_state(controller, None, keeps_state=not loads_states):
            return stock()

    is_whole = check(controller, record) is not Kind.ELEMENTWISE
    if is_whole and controller.store.masters.are_whole:  # The state is DeepSpeed's own.
        result = stock()
        controller.open_view(record)
        return result
    with (
        replacing_state(controller, record),
        overridden(controller.store.inner_optimizer, load_state_dict=do_nothing)
        if is_whole
        else nullcontext(),
    ):
        result = stock()
    if is_whole:
        _require_one_update(controller, record)
    if isinstance(controller.view, ElementwiseView | PerTensorView | GlobalView) and (
        is_whole or controller.view.has_deepspeed_layout
    ):
        controller.view.restore(record)
    return result


@contextmanager
def loading_frozen_groups(controller: Controller, saved: Mapping[str, Any]) -> Iterator[None]:
    """Restore the settings of the wholly frozen groups, which DeepSpeed's own state lacks.

    If they are not saved, a group follows the first trained one in all but the settings that are its own.
    """
    wrapper, entry = (
        controller.store.optimizer,
        saved.get(_FROZEN_GROUPS, {"version": _VERSION, "settings": {}}),
    )
    _require_known(entry)
    first, groups = shown_groups(wrapper)[0], wrapper.optimizer.param_groups
    own = {
        position: {key for key, value in group.items() if not _is_same(value, groups[first].get(key))}
        for position, group in hidden_groups(wrapper).items()
    }
    yield
    groups = wrapper.optimizer.param_groups
    for position, keys in own.items():
        alike = {key: value for key, value in settings_of(groups[first]).items() if key not in keys}
        groups[position].update(copied(entry["settings"].get(position, alike)))


def _is_same(setting: object, other: object) -> bool:
    return setting is other or (isinstance(setting, int | float) and setting == other)


def record_in(controller: Controller, saved: Mapping[str, Any]) -> Record | None:
    """The layer's record, with every group. Without `_FROZEN_GROUPS`, it lacks those that are hidden."""
    record: Record | None = saved.get(RECORD)
    if record is None or _FROZEN_GROUPS in saved:
        return record
    for position, group in hidden_groups(controller.store.optimizer).items():
        if "scalars" in record:
            record["scalars"].insert(1 + position, {})  # The optimizer's own come first.
        if record.get("state_dict"):
            unknown = [-1] * len(controller.layout.groups[position])
            record["state_dict"]["param_groups"].insert(position, settings_of(group) | {"params": unknown})
    return record


def _require_known(entry: Mapping[str, Any]) -> None:
    if entry["version"] > _VERSION:
        raise DecoupleError("This checkpoint is from a later release of dsdecouple. Upgrade dsdecouple.")


def check(controller: Controller, record: Record) -> Kind:
    _require_known(record)
    kind, own = Kind(record["kind"]), type(controller.engine.basic_optimizer).__name__
    if kind is not Kind.ELEMENTWISE and record["optimizer"] != own:
        raise DecoupleError(
            f"The checkpoint has the state of {record['optimizer']}, and this optimizer is {own}. Resume "
            "with that, or pass load_optimizer_states=False."
        )
    return kind


def cohorts_by_name(record: Record | None) -> dict[str, State]:
    """The counts of each parameter that has had an update, in the groups where those differ."""
    return {name: counts for names, counts in (record["cohorts"] if record else ()) for name in names}


@contextmanager
def replacing_state(
    controller: Controller, record: Record | None, *, keeps_state: bool = False
) -> Iterator[None]:
    """Put the optimizer as DeepSpeed has it for a load inside, and then reopen its view for `record`."""
    store, was_open = controller.store, controller.view is not None
    controller.close_view()
    states = [(each, each.state) for each in store.inner_optimizers if "state" in vars(each)]
    try:
        yield
        for each, state in states:  # The program may hold this object.
            if each.state is not state:
                state.clear()
                state.update(each.state)
                each.state = state
        if not keeps_state:
            View.forget_state(store)
        for master in store.masters if record and Kind(record["kind"]) is not Kind.ELEMENTWISE else ():
            store.inner_optimizer.state.pop(master.tensor, None)
        was_open |= record is not None
    finally:
        if was_open:
            controller.open_view(record)


def _require_one_update(controller: Controller, record: Record) -> None:
    updates: list[int | None] = [None] * dist.get_world_size()
    dist.all_gather_object(updates, record["update"])
    if len(set(updates)) > 1:
        controller.half_updated()  # The weights have been loaded.
        raise DecoupleError(
            f"The ranks' files in this checkpoint are from different updates ({updates}), as after a save "
            "over it that failed. Load another checkpoint."
        )
