"""Full weights out of a checkpoint of either layout, and whether they fit a module."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dsdecouple.backend import checkpoint_files as files
from dsdecouple.backend.params import full_shape
from dsdecouple.errors import DecoupleError
from dsdecouple.integrations.lightning import layout, staging
from dsdecouple.integrations.lightning.layout import SavedModel


def fp32_state_dict(checkpoint: str | PathLike[str]) -> dict[str, Any]:
    folder = Path(checkpoint)
    staging.prepare_to_read(folder)
    if not layout.is_ours(folder):
        return in_fp32(files.weights(folder / layout.TAG))
    models = layout.read(folder).models
    return {
        f"{key}.{name}" if len(models) > 1 else name: value
        for key, model in models.items()
        for name, value in in_fp32(of_model(folder, model)).items()
    }


def in_fp32(weights: Mapping[str, Any]) -> dict[str, Any]:
    """As copies, so that none keeps a flat buffer or a mapped file alive. Tied weights stay tied."""
    copies: dict[int, Any] = {}
    for value in weights.values():
        if id(value) not in copies:
            whole = files.materialized(value)
            if isinstance(whole, Tensor):
                dtype = torch.float32 if whole.is_floating_point() else whole.dtype
                whole = whole.detach().to(dtype, copy=True)
            copies[id(value)] = whole
    return {name: copies[id(value)] for name, value in weights.items()}


def of_model(folder: Path, model: SavedModel) -> dict[str, Any]:
    weights = files.read(folder / model.rest)
    for engine in model.engines:
        tag = folder / engine.folder / layout.TAG
        if engine.zero_stage:
            saved = files.zero_masters(tag)
        else:
            saved = files.zero0_masters(tag, engine.master_groups, engine.parameters)
        weights.update({name: saved[name] for name in engine.parameters})
    return weights | {alias: weights[name] for alias, name in model.aliases.items()}


def check_fit(module: nn.Module, shapes: Mapping[str, list[int] | None], *, strict: bool) -> None:
    """Raise what `load_state_dict` would, but before anything has changed."""
    own = module.state_dict(keep_vars=True)
    faults = [
        f"{name} has the shape {shape} there and {list(full_shape(own[name]))} here"
        for name, shape in shapes.items()
        if isinstance(own.get(name), nn.Parameter) and shape != list(full_shape(own[name]))
    ]
    if strict:
        faults += [f"it lacks {name}" for name in own if name not in shapes]
        faults += [f"the model lacks {name}" for name in shapes if name not in own]
    if faults:
        raise DecoupleError(
            f"The checkpoint does not fit {type(module).__name__}: {'; '.join(faults)}. Nothing has been "
            "loaded. Use the model that saved it, or load without strictness to pass over missing names."
        )


def shapes_of(weights: Mapping[str, Any]) -> dict[str, list[int] | None]:
    return {name: list(value.shape) if hasattr(value, "shape") else None for name, value in weights.items()}
