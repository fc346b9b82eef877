"""Lays an engine out as a checkpoint is, which may train other parameters than the engine does so far."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from dsdecouple.backend import checkpoint_files as files
from dsdecouple.backend.frozen_groups import shown_groups
from dsdecouple.backend.params import full_shape
from dsdecouple.engine import changes
from dsdecouple.errors import DecoupleError, listing
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.skeletons import model_of

_CALL = "load_checkpoint()"


def entries(controller: Controller) -> dict[str, Any]:
    """Client state that names the master weights of ZeRO-0, as DeepSpeed does on the other stages."""
    store = controller.store
    if not controller.is_driven or store.masters.are_the_params or controller.engine.zero_optimization():
        return {}
    groups = store.masters.grouped_params()
    return {files.TRAINED: [{controller.name_of(param): param.shape for param in own} for own in groups]}


def match(controller: Controller, folder: Path) -> None:
    """Get ready to load the optimizer's state. The next forward takes on what else is unfrozen."""
    engine, store = controller.engine, controller.store
    if store.masters.are_the_params or engine.load_universal_checkpoint():
        changes.follow(controller, _CALL, of_module=True)
        return
    if not (saved := files.trained_shapes(folder, engine.global_rank)):
        return  # Only a driven engine can have changed, and that writes them.
    found = controller.layout.changes(registry.trainers_of, of_module=True)
    members = set(chain(*found.groups))
    named = dict(model_of(engine.module).named_parameters())
    if missing := [name for name in saved if named.get(name) not in members]:
        if saved.keys() - named.keys() and sorted(saved.values()) == sorted(map(full_shape, store.params)):
            return  # Only the names differ, and DeepSpeed goes by position.
        raise DecoupleError(
            f"{folder} trains {listing(missing)}, which this optimizer does not have. Nothing has been "
            "loaded. Before the load, add the adapters and call add_param_group() as the saved run had, or "
            "pass load_optimizer_states=False."
        )
    trained = set[Tensor](named[name] for name in saved)
    in_order = [id(param) for param in chain(*found.groups) if param in trained]
    if not engine.zero_optimization() and in_order != [id(named[name]) for name in saved]:
        raise DecoupleError(
            f"{folder} has the optimizer's parameters in another order, and on ZeRO-0 each would get "
            "another's weights. Nothing has been loaded. Make the groups in the order of the saved run, or "
            "pass load_optimizer_states=False."
        )
    if trained != set(store.params) or (controller.is_driven and found._replace(unfrozen=[]).are_any):
        controller.start_driving()
        changes.carry_out(controller, _CALL, found, trained)


@contextmanager
def filling_scheduler(controller: Controller) -> Iterator[None]:
    """Keep the scheduler's entries for wholly frozen groups, if the one that was saved had none."""
    settings = getattr(controller.engine.lr_scheduler, "__dict__", {})
    before = {key: list(value) for key, value in settings.items() if isinstance(value, list)}
    yield
    if controller.store.masters.are_the_params:
        return
    shown, count = shown_groups(controller.store.optimizer), len(controller.layout.groups)
    for key, own in before.items():
        if isinstance(loaded := settings.get(key), list) and len(loaded) == len(shown) < len(own) == count:
            settings[key] = [loaded[shown.index(at)] if at in shown else own[at] for at in range(count)]
