"""Whole weights: out of a checkpoint of either layout, and into a module at any ZeRO stage."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dsdecouple.errors import DecoupleError
from dsdecouple.integrations import failed_saves, whole_weights
from dsdecouple.integrations.lightning import layout, staging
from dsdecouple.integrations.lightning.layout import SavedEngine, SavedModel

WHOLE_MODEL_STATES = "mp_rank_00_model_states.pt"
_BF16_PARTITION = "bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def fp32_state_dict(checkpoint: str | PathLike[str]) -> dict[str, Any]:
    folder = Path(checkpoint)
    staging.prepare_to_read(folder)
    if not layout.is_ours(folder):
        return in_fp32(of_stock(folder))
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
            whole = _whole(value)
            if isinstance(whole, Tensor):
                dtype = torch.float32 if whole.is_floating_point() else whole.dtype
                whole = whole.detach().to(dtype, copy=True)
            copies[id(value)] = whole
    return {name: copies[id(value)] for name, value in weights.items()}


def of_model(folder: Path, model: SavedModel) -> dict[str, Any]:
    weights = read(folder / model.rest)
    for engine in model.engines:
        saved = _of_engine(folder / engine.folder, engine)
        weights.update({name: saved[name] for name in engine.parameters})
    return weights | {alias: weights[name] for alias, name in model.aliases.items()}


def of_stock(folder: Path) -> dict[str, Any]:
    whole = folder / layout.TAG / WHOLE_MODEL_STATES
    weights: dict[str, Any] = dict(stock_state(folder)["module"]) if whole.exists() else {}
    if not whole.exists() or any(whole.parent.glob("*zero_pp_rank_*_optim_states.pt")):
        weights.update(_of_partitions(folder))
    return weights


def stock_state(folder: Path, *, mapped: bool = True) -> dict[str, Any]:
    """What rank 0 saved besides the optimizer's partitions."""
    for name in (WHOLE_MODEL_STATES, f"zero_pp_rank_0_{WHOLE_MODEL_STATES}"):
        if (folder / layout.TAG / name).exists():
            return read(folder / layout.TAG / name, mapped=mapped)
    raise failed_saves.incomplete(folder, [f"{layout.TAG}/{WHOLE_MODEL_STATES} is missing"])


def read(file: Path, *, mapped: bool = True) -> dict[str, Any]:
    """What the program keeps must not be `mapped`, since a later save may overwrite the file."""
    # DeepSpeed's files hold its own classes, and it reads them in the same way.
    content: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=False, mmap=mapped)
    return content


def shape_of(tensor: Any) -> list[int]:
    return list(getattr(tensor, "ds_shape", tensor.shape))


def check_fit(module: nn.Module, shapes: Mapping[str, list[int] | None], *, strict: bool) -> None:
    """Raise what `load_state_dict` would, but before anything has changed."""
    own = module.state_dict(keep_vars=True)
    faults = [
        f"{name} has the shape {shape} there and {shape_of(own[name])} here"
        for name, shape in shapes.items()
        if isinstance(own.get(name), nn.Parameter) and shape != shape_of(own[name])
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


def put(module: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load these entries of the state dict. Under ZeRO-3 one parameter at a time is whole."""
    own = module.state_dict(keep_vars=True)
    partitioned = [name for name, value in own.items() if name in weights and hasattr(value, "ds_id")]
    for name in partitioned:
        whole_weights.write(own[name], _whole(weights[name]))
    others = weights.keys() - partitioned
    module.load_state_dict({name: _whole(weights[name]) for name in others}, strict=False)


def refresh_masters(engines: Iterable[Any]) -> None:
    """After weights were loaded past the engines, whose next update would bring the old ones back."""
    for engine in engines:
        if engine.optimizer is not engine.basic_optimizer:
            engine.optimizer.refresh_fp32_params()


def _of_engine(folder: Path, engine: SavedEngine) -> dict[str, Any]:
    if engine.zero_stage:
        return _of_partitions(folder)
    state = stock_state(folder)
    weights = dict(state["module"])
    for position, names in enumerate(engine.master_groups):
        if "fp32_groups" in state["optimizer"]:
            masters = state["optimizer"]["fp32_groups"][position]
        else:
            sizes = [math.prod(engine.parameters[name]) for name in names]
            masters = state["optimizer"]["fp32_groups_flat"][position].split(sizes)
        for name, master in zip(names, masters, strict=True):
            if name in engine.parameters:  # One wrapper keeps masters of frozen parameters too.
                weights[name] = master.view(engine.parameters[name])
    return weights


def _of_partitions(folder: Path) -> dict[str, Any]:
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    first = folder / layout.TAG / _BF16_PARTITION.format(rank=0)
    if first.exists() and "zero_stage" not in read(first)["optimizer_state_dict"]:
        return _of_bf16_partitions(folder)
    return dict(get_fp32_state_dict_from_zero_checkpoint(str(folder), layout.TAG, lazy_mode=True))


def _of_bf16_partitions(folder: Path) -> dict[str, Any]:
    """DeepSpeed's converter refuses ZeRO-1 in bf16 with fp32 accumulation, which has its own wrapper."""
    state = stock_state(folder)
    files = [
        folder / layout.TAG / _BF16_PARTITION.format(rank=rank) for rank in range(state["dp_world_size"])
    ]
    by_rank = [read(file)["optimizer_state_dict"]["single_partition_of_fp32_groups"] for file in files]
    weights: dict[str, Any] = {}
    for shapes, partitions in zip(state["param_shapes"], zip(*by_rank, strict=True), strict=True):
        sizes = [math.prod(shape) for shape in shapes.values()]
        parts = torch.cat(partitions)[: sum(sizes)].split(sizes)
        weights |= {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
    return weights | {
        alias: weights[name] for alias, name in state["shared_params"].items() if name in weights
    }


def _whole(value: Any) -> Any:
    """DeepSpeed's lazy stand-in for a ZeRO-3 parameter reads its partitions in `contiguous()`."""
    return value if isinstance(value, Tensor) or not hasattr(value, "contiguous") else value.contiguous()
