"""Patches the `WeightAveraging` callback, which edits the weights of a checkpoint."""

from collections.abc import Mapping
from typing import Any

from dsdecouple.activation.patches import Patch, methods
from dsdecouple.integrations.core import state_dicts
from dsdecouple.integrations.lightning.assembly import assembly_training
from dsdecouple.overrides import overridden

CURRENT = "current_model_state"
AVERAGED = "dsdecouple_averaged_weights"


def patches(package: str) -> list[Patch]:
    return methods(
        f"{package}.callbacks.weight_averaging",
        "WeightAveraging",
        on_load_checkpoint=_load,
    )


def for_saving(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint with the averaged weights under a key of their own.

    The callback has put the average under "state_dict", in whose place the engines save their own.
    """
    if CURRENT not in checkpoint:
        return checkpoint
    return {**checkpoint, AVERAGED: checkpoint["state_dict"], CURRENT: {}}


def has_average(state: Mapping[str, Any]) -> bool:
    return AVERAGED in state


def restored(state: dict[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Put a loaded state back as the callback wrote it.

    `current` is empty where the engines have loaded those weights.
    """
    if has_average(state):
        state.update({"state_dict": state.pop(AVERAGED), CURRENT: current})
    return state


def _load(stock: Any, _callback: Any, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
    if assembly_training(pl_module) is None:
        stock(trainer, pl_module, checkpoint)
        return
    current: dict[str, Any] = {}
    with overridden(pl_module, load_state_dict=current.update):  # Torch's cannot load partitioned weights.
        stock(trainer, pl_module, checkpoint)
    if current:
        state_dicts.load(pl_module, current)
