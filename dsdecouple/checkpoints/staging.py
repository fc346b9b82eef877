"""Replaces a checkpoint so that, wherever a save stops, the earlier one or the new one is whole.

The new one is written to a staging folder. A journal then lists its files and those that they outdate, and
from there on anyone can finish moving them into place. Only files are renamed: the checkpoint's folder may
hold the user's own, or be a mount point. docs/formats.md has the journal's format.
"""

import errno
import glob
import json
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from dsdecouple.backend.checkpoint_files import incomplete_markers
from dsdecouple.checkpoints import ranks
from dsdecouple.checkpoints.writes import flush
from dsdecouple.errors import DecoupleError, UnsupportedError

_Result = TypeVar("_Result")

STAGING = "dsdecouple-staging"
_BESIDE = f".{STAGING}-"
_JOURNAL = "journal.json"
_PREPARED = "prepared.json"
"""The journal's name before the commit, which waits until every disk has one."""


@contextmanager
def replacing(folder: Path, patterns: Iterable[str], *, if_not_shared: str | None) -> Iterator[Path]:
    """Give an empty folder of the same name, in which to write the checkpoint. All ranks call this.

    Files in `folder` that match these glob patterns are the earlier checkpoint's, and go with it.
    `if_not_shared` is the remedy where machines have disks of their own, or None if the writer suits that.
    """
    if is_staged(folder):  # It is a part of a larger checkpoint.
        yield folder
        return
    recover(folder)
    inside, beside = _places(folder)
    seen = ranks.gathered("Staging the checkpoint", lambda: (os.path.lexists(folder), secrets.token_hex(4)))
    # A folder that is new stays away until it is whole, or scripts would take it for the latest checkpoint.
    staging = inside if any(exists for exists, _ in seen) else beside
    staged = staging / seen[0][1] / _name_of(folder)
    leads = False

    def claim() -> None:
        """Try to make the staging folder. On each disk, the rank that makes it does the rest.

        Machines may have disks of their own.
        """
        nonlocal leads
        with suppress(FileExistsError):
            staged.mkdir(parents=True)
            leads = True
            _discard(beside if staging == inside else inside)
            for earlier in set(staging.iterdir()) - {staged.parent}:
                _discard(earlier) if earlier.is_dir() else earlier.unlink(missing_ok=True)

    try:
        ranks.on_some(ranks.is_rank_0(), "Staging the checkpoint", claim)
        ranks.on_some(not leads, "Staging the checkpoint", claim)
        if if_not_shared is not None:
            leaders = sum(ranks.gathered("Staging the checkpoint", lambda: leads))
            ranks.gathered(
                "Staging the checkpoint", lambda: _require_one_disk(folder, leaders, if_not_shared)
            )
        yield staged
        ranks.gathered("Finishing the checkpoint", lambda: None)
        ranks.on_some(leads, "Listing the checkpoint", lambda: _prepare(folder, staging, staged, patterns))
    except BaseException as error:
        if leads and ranks.is_shared(error):  # Otherwise a rank may still be writing there.
            _discard(staging)
        raise
    ranks.on_some(leads, "Committing the checkpoint", lambda: _commit(folder))
    ranks.on_some(leads, "Moving the checkpoint into place", lambda: finish_move(folder))


def _require_one_disk(folder: Path, count: int, remedy: str) -> None:
    if count > 1:
        raise UnsupportedError(
            f"{folder} is not the same folder on all machines, so a run could not resume from it. Nothing "
            f"has been saved. {remedy}"
        )


def replace_file(file: Path, write: Callable[[Path], _Result]) -> _Result:
    """Replace a checkpoint that is one file, and so needs no journal. `write` gets the path to write to."""
    file = file.resolve()
    staged = file.with_name(f"{_BESIDE}{file.name}.{ranks.own()}.partial")
    try:
        staged.unlink(missing_ok=True)  # From a kill.
        result = write(staged)
        if staged.exists():
            flush(staged)
            staged.replace(file)
        return result
    finally:
        staged.unlink(missing_ok=True)


def written_before(last: Path, patterns: Iterable[str]) -> Iterator[str]:
    """Patterns for `replacing()`: the matching files that are no newer than a checkpoint's `last` file.

    A program has put any newer one there since.
    """
    for path in (path for each in patterns for path in last.parent.glob(each)) if last.exists() else ():
        if path.lstat().st_mtime_ns <= last.stat().st_mtime_ns:
            yield glob.escape(path.name)


def link_neighbours(folder: Path, staged: Path) -> None:
    """Symlink what is beside `folder` to beside `staged`, so that a writer can append to a file there."""
    with suppress(OSError):  # Not every disk has links.
        for neighbour in folder.absolute().parent.iterdir():
            if not is_staged(neighbour) and not os.path.lexists(staged.with_name(neighbour.name)):
                staged.with_name(neighbour.name).symlink_to(neighbour)


def is_staged(path: Path) -> bool:
    return any(part == STAGING or part.startswith(_BESIDE) for part in path.parts)


def recover(folder: Path) -> None:
    """Finish a save that was killed after its commit on any disk. All ranks call this."""
    step = "Finishing an interrupted save"
    if any(ranks.gathered(step, lambda: any((place / _JOURNAL).exists() for place in _places(folder)))):
        ranks.gathered(step, lambda: _commit(folder))
        ranks.from_rank_0(step, lambda: finish_move(folder))  # On a shared disk, this leaves nothing.
        ranks.gathered(step, lambda: finish_move(folder))


def finish_move(folder: Path) -> None:
    """Carry out this disk's journal, if there is one. Several processes may do so at once."""
    for staging in _places(folder):
        try:
            journal = json.loads((staging / _JOURNAL).read_text())
        except (FileNotFoundError, NotADirectoryError):
            continue
        try:
            for name in journal["new"]:
                _move(staging / journal.get("source", "new") / name, folder / name)
            for name in journal["outdated"]:
                (folder / name).unlink(missing_ok=True)
                for parent in Path(name).parents[:-1]:
                    with suppress(OSError):  # It is not empty.
                        (folder / parent).rmdir()
        except OSError as error:
            raise DecoupleError(
                f"The files of the last save to {folder} are whole, but some are still in {staging}, and "
                f"cannot be moved into place ({error}). Mend that, or copy both to where they can."
            ) from error
        _discard(staging)


def discard_abandoned(parent: Path, pattern: str) -> None:
    """Free what killed saves to these folders have left. No other job may be saving in `parent`."""
    for staging in (*parent.glob(f"{_BESIDE}*/"), *parent.glob(f"{pattern}/{STAGING}")):
        if not (staging / _JOURNAL).exists():
            _discard(staging)


def remove(folder: Path, first: str, rmtree: Callable[[Path], object]) -> None:
    """Delete a checkpoint, starting with the file `first`, so that a kill leaves none that looks whole."""
    if not folder.is_symlink():  # It may lead to another run's.
        with suppress(OSError):
            (folder / first).unlink()
    rmtree(folder)


def _places(folder: Path) -> tuple[Path, Path]:
    """The two staging paths: inside the folder for when it exists, and beside it for when it does not.

    The second goes without the folder's name, for which scripts search.
    """
    folder = folder.absolute()
    return folder / STAGING, folder.parent / f"{_BESIDE}{zlib.crc32(os.fsencode(_name_of(folder))):08x}"


def _name_of(folder: Path) -> str:
    return Path(os.path.abspath(folder)).name  # noqa: PTH100 (resolve() would follow a link)


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_symlink() or path.is_file()]


def _prepare(folder: Path, staging: Path, staged: Path, patterns: Iterable[str]) -> None:
    written = _files_in(staged.parent)
    new = sorted(path.relative_to(staged) for path in written if path.is_relative_to(staged))
    for name in new:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder, and the checkpoint has such a file.")
        if not (staged / name).is_symlink():
            flush(staged / name)
    for path in written:
        if not path.is_relative_to(staged):  # A hook has written it beside the folder that it was given.
            target = folder.absolute().parent / path.relative_to(staged.parent)
            if not (path.is_symlink() and path.readlink() == target):
                _move(path, target)
    earlier = {path.relative_to(folder) for each in patterns for path in folder.glob(each) if path.is_file()}
    # They come first and go last, so that a reader without the layer cannot load a mixture.
    blocks = incomplete_markers(new) if len(new) > 1 else []
    for name in blocks:
        (staged / name).touch()
    journal = {
        "source": staged.relative_to(staging).as_posix(),
        "new": [name.as_posix() for name in (*blocks, *new)],
        "outdated": [name.as_posix() for name in (*sorted(earlier.difference(new)), *blocks)],
    }
    (staging / _PREPARED).write_text(json.dumps(journal))
    flush(staging / _PREPARED)


def _commit(folder: Path) -> None:
    for staging in _places(folder):
        if (staging / _PREPARED).exists():
            _move(staging / _PREPARED, staging / _JOURNAL)


def _move(source: Path, target: Path) -> None:
    with suppress(FileNotFoundError):  # Another process has moved it.
        source.lstat()
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            source.replace(target)
        except OSError as error:
            if error.errno != errno.EXDEV:  # A subfolder may be a link to another disk.
                raise
            shutil.move(source, target)


def _discard(staging: Path) -> None:
    for name in (_PREPARED, _JOURNAL):  # First, since they must not outlive a file that they list.
        with suppress(OSError):
            (staging / name).unlink()
    shutil.rmtree(staging, ignore_errors=True)
