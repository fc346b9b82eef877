"""Saves that fail, as on a full disk: raising on every rank, and finding the files that were cut short."""

from __future__ import annotations

import os
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import wrapt

from dsdecouple.errors import DecoupleError
from dsdecouple.overrides import do_nothing

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

_ZIP = b"PK"


@contextmanager
def failing_together(before_write: Callable[[], None] = do_nothing) -> Iterator[None]:
    """Raise a failure of `torch.save` at the end, on all ranks. Else the others would wait at a barrier."""
    failures: list[Exception] = []
    thread = threading.current_thread()

    def save(wrapped: Callable[..., None], _instance: None, args: Any, kwargs: Any) -> None:
        target = args[1] if len(args) > 1 else kwargs.get("f")
        if threading.current_thread() is not thread:
            wrapped(*args, **kwargs)
            return
        try:
            before_write()
            wrapped(*args, **kwargs)
        except Exception as error:
            if not isinstance(target, str | os.PathLike):  # Its caller is about to read the buffer.
                raise
            failures.append(error)

    with wrapt.scoped_function_wrapper(torch, "save", save):
        yield
    _raise_on_every_rank(failures[0] if failures else None)


def on_some_ranks(is_due: bool, work: Callable[[], object]) -> None:
    """Every rank waits for those that do the work, and raises if one of them fails."""
    failure = None
    try:
        if is_due:
            work()
    except OSError as error:
        failure = error
    _raise_on_every_rank(failure)


def require_whole_updates(engines: Iterable[DeepSpeedEngine]) -> None:
    """For all of them before the first is saved."""
    from dsdecouple import registry

    for state in filter(None, map(registry.find, engines)):
        state.require_whole_update("This save")


def writes_in_background(engine: DeepSpeedEngine) -> bool:
    """DeepSpeed's decoupled writer goes on until the next update."""
    return engine.checkpoint_engine is not None and bool(engine.checkpoint_engine.is_decoupled())


def wait_for_background_writer(engine: DeepSpeedEngine) -> None:
    if writes_in_background(engine):
        engine._commit_decoupled_checkpoint()


def check_none_cut_short(folder: Path, patterns: Iterable[str]) -> None:
    files = sorted(file for pattern in patterns for file in folder.glob(pattern))
    if faults := [f"{file.relative_to(folder)} is cut short" for file in files if _is_cut_short(file)]:
        raise incomplete(folder, faults)


def incomplete(folder: Path, faults: list[str]) -> DecoupleError:
    return DecoupleError(
        f"The checkpoint {folder} is incomplete: {'; '.join(faults)}. Nothing has been loaded. "
        "Copy it again, or use an earlier one."
    )


def _is_cut_short(file: Path) -> bool:
    """`torch.save` writes a zip archive, which ends in its index. torch's older format cannot be told."""
    with file.open("rb") as content:
        return _ZIP.startswith(content.read(len(_ZIP))) and not zipfile.is_zipfile(content)


def _raise_on_every_rank(failure: Exception | None) -> None:
    causes: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(causes, failure and f"{type(failure).__name__}: {failure}")
    if failure is not None:
        raise failure
    for rank, cause in enumerate(causes):
        if cause is not None:
            raise DecoupleError(f"The save has failed on rank {rank} ({cause}). Mend that, and save again.")
