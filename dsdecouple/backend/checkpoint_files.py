"""Reads the folder that DeepSpeed writes for one tag. Importing this does not import DeepSpeed."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from dsdecouple.errors import UnsupportedError, incomplete_checkpoint

ALL_FILES = "*_states.pt"
_MODEL = "mp_rank_00_model_states.pt"
_OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def read(file: Path, *, mapped: bool = True) -> dict[str, Any]:
    """What the program keeps must not be `mapped`, since a later save may overwrite the file."""
    # DeepSpeed's files hold its own classes, and it reads them in the same way.
    content: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=False, mmap=mapped)
    return content


def client_state(folder: Path, *, mapped: bool = True) -> dict[str, Any]:
    """What rank 0 saved besides the optimizer's partitions."""
    for name in (_MODEL, f"zero_pp_rank_0_{_MODEL}"):
        if (folder / name).exists():
            return read(folder / name, mapped=mapped)
    raise incomplete_checkpoint(folder.parent, [f"{folder.name}/{_MODEL} is missing"])


def has_partitions(folder: Path) -> bool:
    return any(folder.glob("*zero_pp_rank_*_optim_states.pt"))


def check_partitions(folder: Path) -> None:
    """DeepSpeed finds that a partition is missing only after it has loaded the weights."""
    ranks = range(client_state(folder)["dp_world_size"])
    names = [_OPTIMIZER.format(rank) for rank in ranks]
    if not (folder / _MODEL).exists():
        names += [f"zero_pp_rank_{rank}_{_MODEL}" for rank in ranks]
    if faults := [f"{folder.name}/{name} is missing" for name in names if not any(folder.glob(f"*{name}"))]:
        raise incomplete_checkpoint(folder.parent, faults)


def weights(folder: Path) -> dict[str, Any]:
    """The model's state dict, with the master weights of a ZeRO stage above 0. Some values are lazy."""
    is_unpartitioned = (folder / _MODEL).exists()
    if any(folder.glob("*expert_*_model_states.pt")) and not has_partitions(folder):
        raise UnsupportedError(
            f"The checkpoint {folder.parent} keeps its MoE experts in files of their own, which only an "
            "engine reads. Load it into the model under DeepSpeed, and take the weights from there."
        )
    found = dict(client_state(folder)["module"]) if is_unpartitioned else {}
    return found | zero_masters(folder) if has_partitions(folder) or not is_unpartitioned else found


def zero0_masters(folder: Path, groups: list[list[str]], shapes: Mapping[str, list[int]]) -> dict[str, Any]:
    state = client_state(folder)
    found = dict(state["module"])
    for position, names in enumerate(groups):
        if "fp32_groups" in state["optimizer"]:
            masters = state["optimizer"]["fp32_groups"][position]
        else:
            sizes = [math.prod(shapes[name]) for name in names]
            masters = state["optimizer"]["fp32_groups_flat"][position].split(sizes)
        # One wrapper keeps masters of frozen parameters too.
        found |= {
            name: each.view(shapes[name]) for name, each in zip(names, masters, strict=True) if name in shapes
        }
    return found


def zero_masters(folder: Path) -> dict[str, Any]:
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    first = folder / f"bf16_{_OPTIMIZER.format(0)}"
    if first.exists() and "zero_stage" not in read(first)["optimizer_state_dict"]:
        return _bf16_masters(folder)
    return dict(get_fp32_state_dict_from_zero_checkpoint(str(folder.parent), folder.name, lazy_mode=True))


def materialized(value: Any) -> Any:
    """DeepSpeed's lazy stand-in for a ZeRO-3 parameter reads its partitions in `contiguous()`."""
    return value if torch.is_tensor(value) or not hasattr(value, "contiguous") else value.contiguous()


def _bf16_masters(folder: Path) -> dict[str, Any]:
    """DeepSpeed's converter refuses ZeRO-1 in bf16 with fp32 accumulation, which has its own wrapper."""
    state = client_state(folder)
    files = [folder / f"bf16_{_OPTIMIZER.format(rank)}" for rank in range(state["dp_world_size"])]
    by_rank = [read(file)["optimizer_state_dict"]["single_partition_of_fp32_groups"] for file in files]
    found: dict[str, Any] = {}
    for shapes, partitions in zip(state["param_shapes"], zip(*by_rank, strict=True), strict=True):
        sizes = [math.prod(shape) for shape in shapes.values()]
        parts = torch.cat(partitions)[: sum(sizes)].split(sizes)
        found |= {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
    return found | {alias: found[name] for alias, name in state["shared_params"].items() if name in found}
