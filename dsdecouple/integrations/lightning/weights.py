"""Reads full weights out of a checkpoint of either layout."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsdecouple.backend import checkpoint_files as files
from dsdecouple.integrations.lightning import layout
from dsdecouple.integrations.lightning.layout import SavedModel


def fp32_state_dict(checkpoint: str | PathLike[str]) -> dict[str, Any]:
    folder = Path(checkpoint)
    layout.prepare_to_read_alone(folder)
    if not layout.is_ours(folder):
        return in_fp32(files.weights(folder / layout.TAG))
    models = layout.read(folder).models
    return {
        f"{key}.{name}" if len(models) > 1 else name: value
        for key, model in models.items()
        for name, value in in_fp32(of_model(folder, model)).items()
    }


def in_fp32(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Copy weights, with floats in fp32. None keeps a flat buffer or a mapped file alive, and ties stay."""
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
