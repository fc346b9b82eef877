"""The `WeightAveraging` callback. It reads and writes whole weights, and edits the checkpoint's."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from dsdecouple.activation.patches import Patch, methods
from dsdecouple.integrations.core import state_dicts
from dsdecouple.integrations.lightning.assembly import assembly_training
from dsdecouple.overrides import overridden

_CURRENT = "current_model_state"
_AVERAGED = "dsdecouple_averaged_weights"


def patches(package: str) -> list[Patch]:
    return methods(
        f"{package}.callbacks.weight_averaging",
        "WeightAveraging",
        on_train_batch_end=_update,
        on_train_epoch_end=_update,
        _swap_models=_gathering,
        _copy_average_to_current=_gathering,
        on_load_checkpoint=_load,
    )


def for_saving(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The callback has put the average under "state_dict", in whose place the engines save their own."""
    if _CURRENT not in checkpoint:
        return checkpoint
    return {**checkpoint, _AVERAGED: checkpoint["state_dict"], _CURRENT: {}}


def has_average(state: Mapping[str, Any]) -> bool:
    return _AVERAGED in state


def restored(state: dict[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """As the callback wrote it. `current` is empty where the engines have loaded those weights."""
    if has_average(state):
        state.update({"state_dict": state.pop(_AVERAGED), _CURRENT: current})
    return state


def _update(stock: Any, callback: Any, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
    average = callback._average_model
    if average is None or assembly_training(pl_module) is None:
        stock(trainer, pl_module, *args, **kwargs)
        return
    # Not around the whole hook, which mostly decides that no update is due.
    with overridden(average, update_parameters=partial(_gathering, average.update_parameters, callback)):
        stock(trainer, pl_module, *args, **kwargs)


def _gathering(stock: Any, _callback: Any, pl_module: Any) -> None:
    assembly = assembly_training(pl_module)
    with nullcontext() if assembly is None else assembly.front.keep_gathered():
        stock(pl_module)


def _load(stock: Any, _callback: Any, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
    if assembly_training(pl_module) is None:
        stock(trainer, pl_module, checkpoint)
        return
    current: dict[str, Any] = {}
    with overridden(pl_module, load_state_dict=current.update):  # Torch's cannot load partitioned weights.
        stock(trainer, pl_module, checkpoint)
    if current:
        state_dicts.load(pl_module, current)
