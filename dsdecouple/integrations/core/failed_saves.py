"""Saves that fail, as on a full disk: raising on every rank, and finding the files that were cut short."""

import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import wrapt

from dsdecouple.backend.checkpoints import small_writes
from dsdecouple.errors import DecoupleError, incomplete_checkpoint
from dsdecouple.overrides import do_nothing, overridden
from dsdecouple.state import registry

_ZIP = b"PK"


@contextmanager
def failing_together(
    engines: Iterable[Any],
    is_part_of_save: Callable[[Path], bool],
    before_write: Callable[[], None] = do_nothing,
) -> Iterator[None]:
    """Raise a failed write at the end, on all ranks. Otherwise the others would wait at a barrier.

    A `torch.save` of the program's own, as in a hook, raises at once.
    """
    failures: list[Exception] = []

    def attempt(write: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        try:
            write(*args, **kwargs)
        except Exception as error:  # torch reports a full disk as a RuntimeError.
            failures.append(error)

    def save(wrapped: Callable[..., None], _instance: None, args: Any, kwargs: Any) -> None:
        def write() -> None:
            before_write()
            wrapped(*args, **kwargs)

        target = args[1] if len(args) > 1 else kwargs.get("f")
        if isinstance(target, str | os.PathLike) and is_part_of_save(Path(target)):
            attempt(write)
        else:
            write()

    with ExitStack() as stack:
        stack.enter_context(wrapt.scoped_function_wrapper(torch, "save", save))
        for engine in engines:
            for owner, name in small_writes(engine):
                stack.enter_context(overridden(owner, **{name: partial(attempt, getattr(owner, name))}))
        yield
    _raise_on_every_rank(failures[0] if failures else None)


def on_some_ranks(is_due: bool, work: Callable[[], object]) -> None:
    """Every rank waits for those that do the work, and raises if one of them fails."""
    failure = None
    try:
        if is_due:
            work()
    except Exception as error:
        failure = error
    _raise_on_every_rank(failure)


def require_complete_updates(engines: Iterable[Any]) -> None:
    """For all of them before the first is saved."""
    for controller in filter(None, map(registry.find, engines)):
        controller.require_complete_update("This save")


def check_none_cut_short(folder: Path, patterns: Iterable[str]) -> None:
    files = sorted(file for pattern in patterns for file in folder.glob(pattern))
    if faults := [f"{file.relative_to(folder)} is cut short" for file in files if _is_cut_short(file)]:
        raise incomplete_checkpoint(folder, faults)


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
