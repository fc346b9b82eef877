"""Reads the folder that DeepSpeed writes for one tag. Importing this does not import DeepSpeed."""

import math
import zipfile
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsdecouple.errors import UnsupportedError, incomplete_checkpoint
from dsdecouple.overrides import added, do_nothing, overridden
from dsdecouple.subclasses import deep_copy

MODEL_FILES = "*_model_states.pt"
WEIGHT_KEYS = ("module", "frozen_param_fragments")
"""The keys of the state dicts in a model file."""
RECORD = "dsdecouple_state"
"""The layer's key in the state dict that DeepSpeed's optimizer wrapper saves."""
TRAINED = "param_shapes"
"""The key in a model file of the shapes of the parameters with master weights, by name, for each master."""
LATEST = "latest"
UNIVERSAL = "zero"
"""The subfolder in which a universal checkpoint has its tensors."""
FURTHER_TAG = "dsdecouple_optimizer_{}"
"""The tag of each of a model's further engines, inside the first one's folder. Users keep these."""
STATE_FILES = ("*mp_rank_*_states.pt", f"{FURTHER_TAG.format('*')}/*mp_rank_*_states.pt")
"""Patterns for what a save writes to a tag's folder."""
TAG_FILES = (*STATE_FILES, f"{UNIVERSAL}/**/*.pt")
"""Patterns for all the files that a save over a tag outdates."""
_MODEL = "mp_rank_00_model_states.pt"
_OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def read(file: Path) -> dict[str, Any]:
    """Load a file, memory-mapped unless it has torch's older format.

    What the program keeps must be `copied`.
    """
    # DeepSpeed's files hold its own classes, and it reads them in the same way.
    mapped = zipfile.is_zipfile(file)
    content: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=False, mmap=mapped)
    return content


def copied(content: Any, *, but: Iterable[str | None] = ()) -> Any:
    """Deep-copy loaded content, `but` for the weights under these keys.

    The copy is free of its file, which a later save may overwrite.
    """
    state_dicts = [
        content if key is None else content.get(key) for key in but if isinstance(content, Mapping)
    ]
    spared = {
        id(value): value
        for state_dict in state_dicts
        if isinstance(state_dict, Mapping)
        for name, value in state_dict.items()
        if isinstance(value, Tensor) and not str(name).endswith("extra_state")  # Modules keep that.
    }
    return deep_copy(content, spared)


def client_state(folder: Path) -> dict[str, Any]:
    """What the program saved beside the engine's weights and optimizer, still mapped."""
    of_engine = WEIGHT_KEYS if has_partitions(folder) else (*WEIGHT_KEYS, "optimizer")
    return {key: value for key, value in model_state(folder).items() if key not in of_engine}


def folder_of(load_dir: Any, tag: object, *, is_universal: bool = False) -> Path:
    """The tag's folder, given the arguments of `load_checkpoint()`."""
    latest = Path(load_dir, "latest_universal" if is_universal else LATEST)
    return Path(load_dir, latest.read_text().strip() if tag is None and latest.is_file() else str(tag))


# No rank lists the folder to find a file, since it has one or two for every rank.


def model_file(folder: Path, rank: int = 0) -> Path:
    for name in (_MODEL, f"zero_pp_rank_{rank}_{_MODEL}"):
        if (folder / name).exists():
            return folder / name
    raise incomplete_checkpoint(folder.parent, [f"{folder.name}/{_MODEL} is missing"])


def optimizer_file(folder: Path, rank: int) -> Path:
    """The path of a rank's optimizer file, which need not exist."""
    in_bf16 = folder / f"bf16_{_OPTIMIZER.format(rank)}"
    return in_bf16 if in_bf16.exists() else folder / _OPTIMIZER.format(rank)


def model_state(folder: Path, rank: int = 0) -> dict[str, Any]:
    """What that rank has saved besides the optimizer's partitions."""
    return read(model_file(folder, rank))


def trained_shapes(folder: Path, rank: int) -> dict[str, torch.Size]:
    """Those of the parameters with master weights, by name, if the folder lists them."""
    names = (_MODEL, f"zero_pp_rank_{rank}_{_MODEL}", f"zero_pp_rank_0_{_MODEL}")
    file = next((folder / name for name in names if (folder / name).exists()), None)
    groups = read(file).get(TRAINED) if file else None
    return {name: shape for shapes in groups or () for name, shape in shapes.items()}


def is_of_zero3(folder: Path) -> bool:
    return not (folder / _MODEL).exists()


def has_partitions(folder: Path) -> bool:
    return optimizer_file(folder, 0).exists()


def optimizer_state(folder: Path, rank: int) -> dict[str, Any]:
    """What that rank's ZeRO wrapper has saved."""
    state: dict[str, Any] = read(optimizer_file(folder, rank))["optimizer_state_dict"]
    return state


def inner_state(of_wrapper: Mapping[str, Any]) -> Any:
    return of_wrapper.get("base_optimizer_state") or of_wrapper["optimizer_state_dict"]


def has_whole_states(folder: Path) -> bool:
    """Whether the optimizer's state belongs to whole parameters, and so suits any number of ranks."""
    record = optimizer_state(folder, 0).get(RECORD, {}) if has_partitions(folder) else {}
    return bool(record.get("kind", "elementwise") != "elementwise")


def check_tag(folder: Path, config: Mapping[str, Any]) -> None:
    """Refuse a folder that lacks a file which an engine with this config would read from this disk."""
    options = config.get("checkpoint") or {}
    is_elsewhere = options.get("load_universal") or options.get("use_node_local_storage")
    if not is_elsewhere and (config.get("zero_optimization") or {}).get("stage"):
        check_partitions(folder)


def check_partitions(folder: Path) -> None:
    """DeepSpeed finds that a partition is missing only after it has loaded the weights."""
    state = model_state(folder)
    ranks = range(state["dp_world_size"])
    paths = [optimizer_file(folder, rank) for rank in ranks]
    if is_of_zero3(folder):
        paths += [folder / f"zero_pp_rank_{rank}_{_MODEL}" for rank in ranks]
    paths += [
        path.with_name(path.name.replace("mp_rank_00", f"mp_rank_{rank:02}"))
        for path in {*paths, model_file(folder)}
        for rank in range(1, state["mp_world_size"])
    ]
    if faults := [f"{folder.name}/{path.name} is missing" for path in paths if not path.exists()]:
        raise incomplete_checkpoint(folder.parent, faults)


def incomplete_markers(names: Iterable[Path]) -> list[Path]:
    """For each tag among these files, an extra file name that makes DeepSpeed and its converters fail."""
    firsts = (name for name in names if name.name in (_MODEL, f"zero_pp_rank_0_{_MODEL}"))
    return [name.with_name(name.name.replace("mp_rank_00", "mp_rank_unfinished")) for name in firsts]


def weights(folder: Path) -> dict[str, Any]:
    """The model's state dict, with the master weights of a ZeRO stage above 0. Some values are lazy."""
    is_unpartitioned = (folder / _MODEL).exists()
    if not has_partitions(folder) and any(folder.glob("*expert_*_model_states.pt")):
        raise UnsupportedError(
            f"The checkpoint {folder.parent} keeps its MoE experts in files of their own, which only an "
            "engine reads. Load it into the model under DeepSpeed, and take the weights from there."
        )
    found = dict(model_state(folder)["module"]) if is_unpartitioned else {}
    return found | zero_masters(folder) if has_partitions(folder) or not is_unpartitioned else found


def zero0_masters(folder: Path, groups: list[list[str]], shapes: Mapping[str, list[int]]) -> dict[str, Any]:
    state = model_state(folder)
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


def zero_masters(folder: Path, moment: str | None = None) -> dict[str, Any]:
    """Lazy whole weights by name from ZeRO's master partitions, or the optimizer's moment with this key."""
    from deepspeed.utils import zero_to_fp32

    first = folder / f"bf16_{_OPTIMIZER.format(0)}"
    if first.exists() and "zero_stage" not in read(first)["optimizer_state_dict"]:
        return _bf16_masters(folder, moment)
    ranks = range(model_state(folder)["dp_world_size"])
    # Even in its lazy mode, the converter reads whole files and joins whole groups. It would also take
    # the files that a save on more ranks has left.
    with (
        added(zero_to_fp32, print=do_nothing),
        overridden(
            zero_to_fp32,
            tqdm=lambda items, **_: items,
            torch=_LazyTorch(moment),
            get_optim_files=lambda _: [str(optimizer_file(folder, rank)) for rank in ranks],
            get_model_state_files=lambda _: list(
                dict.fromkeys(str(model_file(folder, rank)) for rank in ranks)
            ),
        ),
    ):
        convert = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
        return dict(convert(str(folder.parent), folder.name, lazy_mode=True))


def is_lazy(value: object) -> bool:
    """Whether this stands for a partitioned parameter, as DeepSpeed's `GatheredTensor` does too."""
    return not torch.is_tensor(value) and hasattr(value, "contiguous")


def materialized(value: Any) -> Any:
    return value.contiguous() if is_lazy(value) else value


@dataclass(frozen=True, eq=False)
class Joined:
    """A lazy view of `torch.cat(parts)`, which is read in `contiguous()`."""

    parts: Sequence[Tensor]
    starts: Sequence[int]
    offset: int
    shape: torch.Size

    @classmethod
    def of(cls, parts: Sequence[Tensor], _dim: int = 0) -> "Joined":
        *starts, total = accumulate((part.numel() for part in parts), initial=0)
        return cls(parts, starts, 0, torch.Size([total]))

    def numel(self) -> int:
        return self.shape.numel()

    def narrow(self, _dim: int, start: int, length: int) -> "Joined":
        return replace(self, offset=self.offset + start, shape=torch.Size([length]))

    def view(self, shape: Sequence[int]) -> "Joined":
        return replace(self, shape=torch.Size(shape))

    def contiguous(self) -> Tensor:
        start, end = self.offset, self.offset + self.numel()
        reached = range(bisect_right(self.starts, start) - 1, bisect_right(self.starts, end))
        pieces = [self.parts[at][max(start - self.starts[at], 0) : end - self.starts[at]] for at in reached]
        return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(self.shape)


class _LazyTorch:
    cat = Joined.of

    def __init__(self, moment: str | None) -> None:
        self._moment = moment

    def load(self, file: str, **_options: object) -> dict[str, Any]:
        return _read_as_masters(Path(file), self._moment)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _read_as_masters(file: Path, moment: str | None) -> dict[str, Any]:
    """Read a file, with this optimizer moment in place of the master weights.

    A moment is laid out as its master is, so what joins the masters can join it.
    """
    content = read(file)
    if moment is not None and (saved := content.get("optimizer_state_dict")) is not None:
        masters = saved.get("single_partition_of_fp32_groups") or saved["fp32_flat_groups"]
        for position, state in inner_state(saved)["state"].items():
            if torch.is_tensor(state.get(moment)):
                masters[position] = state[moment][: masters[position].numel()]
    return content


def _bf16_masters(folder: Path, moment: str | None) -> dict[str, Any]:
    """Join the master weights of ZeRO-1 in bf16 with fp32 accumulation.

    That has its own wrapper, and DeepSpeed's converter refuses it.
    """
    state = model_state(folder)
    files = [folder / f"bf16_{_OPTIMIZER.format(rank)}" for rank in range(state["dp_world_size"])]
    saved = (_read_as_masters(file, moment)["optimizer_state_dict"] for file in files)
    by_rank = [own["single_partition_of_fp32_groups"] for own in saved]
    found: dict[str, Any] = {}
    for shapes, partitions in zip(state["param_shapes"], zip(*by_rank, strict=True), strict=True):
        flat, offset = Joined.of(partitions), 0
        for name, shape in shapes.items():
            found[name] = flat.narrow(0, offset, math.prod(shape)).view(shape)
            offset += math.prod(shape)
    return found | {alias: found[name] for alias, name in state["shared_params"].items() if name in found}
