"""Replaces the checkpoint in a folder so that, wherever a save stops, the old one or the new one is whole.

The new one is written to a subfolder. A journal then lists its files and those that they outdate, and from
there on anyone can finish the move. The folder itself stays, since it may hold the user's own files.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dsdecouple.errors import incomplete_checkpoint
from dsdecouple.integrations.core import failed_saves
from dsdecouple.integrations.lightning import layout

_STAGING = "dsdecouple-staging"
_NEW = f"{_STAGING}/new"
_JOURNAL = f"{_STAGING}/journal.json"


@contextmanager
def replacing(strategy: Any, folder: Path) -> Iterator[Path]:
    """Give the empty folder in which to write the checkpoint. All ranks call this."""
    leads = strategy.local_rank == 0  # On each machine, since their disks may be their own.
    failed_saves.on_some_ranks(leads, lambda: _finish_move(folder))
    failed_saves.on_some_ranks(leads, lambda: _discard(folder))
    try:
        failed_saves.on_some_ranks(leads, lambda: (folder / _NEW).mkdir(parents=True, exist_ok=True))
        yield folder / _NEW
        failed_saves.on_some_ranks(leads, lambda: _write_journal(folder, strategy.global_rank))
    except BaseException:
        if leads:
            with suppress(OSError):
                _discard(folder)
                folder.rmdir()  # An empty one would pass for the latest checkpoint.
        raise
    failed_saves.on_some_ranks(leads, lambda: _finish_move(folder))


def prepare_to_read(folder: Path) -> None:
    """Finish a save that was killed while it moved its files, and refuse what is not whole."""
    _finish_move(folder)
    if layout.is_ours(folder):
        return  # Its manifest has the size of each file.
    if (folder / _STAGING).is_dir() and not (folder / layout.TAG).is_dir():
        raise incomplete_checkpoint(folder, ["the first save to it did not finish"])
    if folder.is_dir():
        failed_saves.check_none_cut_short(folder, [f"{layout.TAG}/*.pt"])


def _write_journal(folder: Path, rank: int) -> None:
    new = {path.relative_to(folder / _NEW) for path in (folder / _NEW).rglob("*") if path.is_file()}
    outdated = {path.relative_to(folder) for path in layout.files_in(folder)} - new
    content = {"new": sorted(map(str, new)), "outdated": sorted(map(str, outdated))}
    unfinished = folder / f"{_JOURNAL}.{rank}"
    unfinished.write_text(json.dumps(content))
    unfinished.replace(folder / _JOURNAL)


def _finish_move(folder: Path) -> None:
    """Each step can be repeated, so several processes may do this at once."""
    try:
        journal = json.loads((folder / _JOURNAL).read_text())
    except (FileNotFoundError, NotADirectoryError):
        return
    for name in journal["new"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            (folder / _NEW / name).replace(folder / name)
    for name in journal["outdated"]:
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):  # It is not empty.
                (folder / parent).rmdir()
    _discard(folder)


def _discard(folder: Path) -> None:
    (folder / _JOURNAL).unlink(missing_ok=True)  # First, since it must not outlive a file that it lists.
    shutil.rmtree(folder / _STAGING, ignore_errors=True)
