"""The folder that holds a checkpoint of several engines. docs/formats.md describes it.

Users keep these for years: a change that version 1's reader would misread needs a new version, and the
readers of the old ones stay.
"""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dsdecouple.backend.checkpoint_files import LATEST, TAG_FILES
from dsdecouple.checkpoints import checks, staging
from dsdecouple.errors import DecoupleError, incomplete_checkpoint

VERSION = 1
MANIFEST = "dsdecouple.json"
STATE = "state.pt"
TAG = "checkpoint"
_FORMAT = "dsdecouple-lightning"
_MODELS = "dsdecouple-models"


@dataclass
class SavedEngine:
    """The manifest's entry for one engine."""

    folder: str
    """The subfolder that `engine.save_checkpoint` wrote."""
    zero_stage: int
    parameters: dict[str, list[int]]
    """The shape of each parameter that it trains, by name."""
    groups: list[list[str]]
    """The optimizer's parameter groups, in whose order its state is. Empty if DeepSpeed made it."""
    master_groups: list[list[str]]
    """On ZeRO-0 in 16 bits, the order of the fp32 master weights, which DeepSpeed does not save."""


@dataclass
class SavedModel:
    """The manifest's entry for one model."""

    rest: str
    """The file with all of the state dict that no engine trains."""
    aliases: dict[str, str]
    """Further names of trained parameters that are tied."""
    engines: list[SavedEngine]


@dataclass
class Manifest:
    """The index of a checkpoint: how many ranks saved it, and its models by key."""

    world_size: int
    models: dict[str, SavedModel]


def model_folder(position: int) -> str:
    return f"{_MODELS}/{position}"


def is_ours(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (folder / _MODELS).exists()


def prepare_to_read(folder: Path) -> None:
    """Refuse a checkpoint, in either layout, that is not whole. All ranks call this."""
    checks.prepare_to_read(folder, _check)


def prepare_to_read_alone(folder: Path) -> None:
    """Refuse an incomplete checkpoint without a collective, for a lone reader such as a converter."""
    staging.finish_move(folder)
    _check(folder)


def _check(folder: Path) -> None:
    if is_ours(folder):
        sizes = _content(folder)["files"]
        if faults := [fault for name, size in sizes.items() if (fault := _fault(folder, name, size))]:
            raise incomplete_checkpoint(folder, faults)
    elif folder.is_dir():
        checks.check_finished(folder, TAG)
        checks.check_not_truncated(folder, [f"{TAG}/*.pt"])


def replacing(
    folder: Path, if_not_shared: str | None = "Use a shared folder."
) -> AbstractContextManager[Path]:
    """Give the folder in which to write a checkpoint that replaces this one, in either layout."""

    def patterns() -> Iterator[str]:  # Read once an interrupted save has been finished.
        yield from (LATEST, *(f"{TAG}/{pattern}" for pattern in TAG_FILES))
        if is_ours(folder):
            yield from (MANIFEST, STATE, f"{_MODELS}/**/*")

    return staging.replacing(folder, patterns(), if_not_shared=if_not_shared)


def finish(folder: Path, manifest: Manifest) -> None:
    """Write the manifest, once every rank has written everything else."""
    paths = [folder / STATE, *sorted((folder / _MODELS).rglob("*.pt"))]
    files = {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}
    content = {"format": _FORMAT, "version": VERSION, **asdict(manifest), "files": files}
    (folder / MANIFEST).write_text(json.dumps(content, indent=1))


def read(folder: Path) -> Manifest:
    content = _content(folder)
    models = {
        name: SavedModel(model["rest"], model["aliases"], [SavedEngine(**each) for each in model["engines"]])
        for name, model in content["models"].items()
    }
    return Manifest(content["world_size"], models)


def _content(folder: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads((folder / MANIFEST).read_text())
    except FileNotFoundError:
        raise incomplete_checkpoint(folder, [f"{MANIFEST}, which is written last, is missing"]) from None
    except ValueError as error:
        raise incomplete_checkpoint(folder, [f"{MANIFEST} cannot be read ({error})"]) from None
    if content.get("format") != _FORMAT or content.get("version") != VERSION:
        raise DecoupleError(
            f"The checkpoint {folder} has version {content.get('version')} of the layout "
            f"{content.get('format')!r}, and this release reads version {VERSION}. Upgrade dsdecouple."
        )
    return content


def _fault(folder: Path, name: str, size: int) -> str | None:
    if not (folder / name).is_file():
        return f"{name} is missing"
    found = (folder / name).stat().st_size
    return None if found == size else f"{name} has {found} bytes, not {size}"
