"""Checks that a checkpoint is complete before anything is loaded, and that an engine is fit to be saved."""

import warnings
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from dsdecouple.backend import parallelism
from dsdecouple.checkpoints import ranks, staging
from dsdecouple.errors import DecoupleError, UnsupportedError, incomplete_checkpoint, listing
from dsdecouple.state import registry

UNFINISHED = "dsdecouple_unfinished"
"""The file that marks an unfinished save of an earlier release, which wrote in place."""
_ZIP = b"PK"


def require_complete_updates(engines: Iterable[Any]) -> None:
    """Refuse a save of several engines, before the first is saved, if an update of one was interrupted."""
    for controller in filter(None, map(registry.find, engines)):
        controller.require_complete_update("This save")


def require_whole_weights(engine: Any, call: str, is_written: Callable[[Tensor], bool]) -> None:
    """Refuse to write one rank's slices or experts as if they were the model."""
    if names := [name for param, name in parallelism.parts_in(engine).items() if is_written(param)]:
        raise UnsupportedError(
            f"{call} would save only one rank's part of {listing(names)}. Nothing has been saved. Save a "
            "checkpoint on every rank, and convert it with DeepSpeed's ds_to_universal. Under AutoTP and "
            "Accelerate, you can also call accelerator.get_state_dict(model) on every rank, and save that."
        )


def prepare_to_read(folder: Path, check: Callable[[Path], None]) -> None:
    """Finish an interrupted save, and have rank 0 `check` the folder for all ranks, which call this."""
    staging.recover(folder)
    ranks.from_rank_0("Checking the checkpoint", lambda: check(folder))


def newest_whole(list_folders: Callable[[], list[Path]], check: Callable[[Path], None]) -> Path | None:
    """The last of these folders that passes `check`, or None if there are none. All ranks call this."""

    def refusal_of(folder: Path) -> DecoupleError | None:
        try:
            check(folder)
        except DecoupleError as error:
            return error
        return None

    refusals: list[DecoupleError] = []
    for folder in reversed(ranks.from_rank_0("Listing the checkpoints", list_folders)):
        staging.recover(folder)
        if (refusal := ranks.from_rank_0("Checking the checkpoint", partial(refusal_of, folder))) is None:
            for each in refusals if ranks.is_rank_0() else ():
                warnings.warn(f"This run resumes from {folder}, past a later one. {each}", stacklevel=2)
            return folder
        refusals.append(refusal)
    if refusals:
        raise refusals[0]
    return None


def check_finished(folder: Path, name: str) -> None:
    """Refuse a folder that lacks the entry `name` because the only save to it has stopped."""
    if (folder / UNFINISHED).exists():
        fault = f"the last save_state() to it did not finish, as the file {UNFINISHED} in it shows"
        raise incomplete_checkpoint(folder, [fault])
    if (folder / staging.STAGING).is_dir() and not (folder / name).exists():
        raise incomplete_checkpoint(folder, ["the first save to it did not finish"])


def check_not_truncated(folder: Path, patterns: Iterable[str]) -> None:
    files = sorted(file for pattern in patterns for file in folder.glob(pattern))
    if faults := [f"{file.relative_to(folder)} is cut short" for file in files if _is_cut_short(file)]:
        raise incomplete_checkpoint(folder, faults)


def _is_cut_short(file: Path) -> bool:
    """Whether a file of `torch.save` is truncated.

    It writes a zip archive, which ends in its index. A file in torch's older format cannot be checked.
    """
    with file.open("rb") as content:
        return _ZIP.startswith(content.read(len(_ZIP))) and not zipfile.is_zipfile(content)
