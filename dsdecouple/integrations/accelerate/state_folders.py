"""The folder of `save_state()` and `load_state()`: which it is, replacing it, and whether it is whole."""

import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from dsdecouple.backend import checkpoint_files as files
from dsdecouple.backend.lifetime import is_engine
from dsdecouple.checkpoints import checks, ranks, staging, tags
from dsdecouple.errors import incomplete_checkpoint
from dsdecouple.overrides import overridden

# Users keep these files: docs/formats.md has the layout.
WEIGHTS = "dsdecouple_weights.pt"
OPTIMIZERS = "dsdecouple_optimizers.pt"

_LAST_WRITTEN = "random_states_0.pkl"
_TAGS = ("pytorch_model", "pytorch_model_[0-9]*")
_BESIDE_TAGS = (OPTIMIZERS, "random_states_[0-9]*.pkl", "custom_checkpoint_[0-9]*.pkl")
_COMMON_NAMES = (
    "scaler.pt",
    *(
        f"{name}{number}.bin"
        for name in ("scheduler", "sampler", "dl_state_dict")
        for number in ("", "_[0-9]*")
    ),
)
_WRITTEN_BY_TORCH = (
    *(f"{tag}/{name}" for tag in _TAGS for name in (*files.STATE_FILES, WEIGHTS)),
    *(*_BESIDE_TAGS, *_COMMON_NAMES),
)
_FILES = (
    *(f"{tag}/{name}" for tag in _TAGS for name in (*files.TAG_FILES, WEIGHTS)),
    *(*_BESIDE_TAGS, files.LATEST, checks.UNFINISHED),
)


@contextmanager
def replacing(accelerator: Any, output_dir: Any) -> Iterator[tuple[Path, Path]]:
    """Give the checkpoint's folder, and the one in which to write it. `total_limit` applies afterwards."""
    project = accelerator.project_configuration
    if not project.automatic_checkpoint_naming:
        with _replacing(accelerator, Path(output_dir)) as staged:
            yield Path(output_dir), staged
        return

    parent = Path(accelerator.project_dir, "checkpoints")
    folder = parent / f"checkpoint_{accelerator.save_iteration}"
    earlier = ranks.from_rank_0("Listing the checkpoints", partial(_numbered, parent))
    kept = len(earlier) if project.total_limit is None else project.total_limit - 1
    surplus = earlier[: max(len(earlier) - kept, 0)]
    if folder in earlier and folder not in surplus:
        raise ValueError(
            f"The checkpoint directory {folder} already exists. Set project_configuration.iteration to the "
            "number to go on with."
        )
    with _replacing(accelerator, folder) as staged, overridden(project, automatic_checkpoint_naming=False):
        yield folder, staged

    def tidy_up() -> None:
        staging.discard_abandoned(parent, "checkpoint_*")
        for each in (each for each in surplus if each != folder):
            staging.remove(each, _LAST_WRITTEN, Path.unlink if each.is_symlink() else shutil.rmtree)

    ranks.from_rank_0("Deleting earlier checkpoints", tidy_up)


def to_load(accelerator: Any, input_dir: Any) -> Any:
    """The folder for `load_state()` to read, once that is known to be complete."""
    if input_dir is not None:
        checks.prepare_to_read(Path(input_dir).expanduser(), _check)
        return input_dir
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        return None

    parent = Path(accelerator.project_dir, "checkpoints")
    newest = checks.newest_whole(partial(_numbered, parent), partial(_check_every_part, accelerator))
    if newest is None:
        raise FileNotFoundError(
            f"There is no checkpoint in {parent}. Call load_state() after a save_state()."
        )
    return str(newest)


def _replacing(accelerator: Any, folder: Path) -> AbstractContextManager[Path]:
    remedy = tags.remedy_for_disks(filter(is_engine, accelerator._models))
    if not accelerator.project_configuration.save_on_each_node:
        remedy = f"{remedy or 'Use a shared folder.'} Disks of their own need save_on_each_node=True too."
    earlier = chain(_FILES, staging.written_before(folder / _LAST_WRITTEN, _COMMON_NAMES))
    return staging.replacing(folder, earlier, if_not_shared=remedy)


def _numbered(parent: Path) -> list[Path]:
    """The checkpoint folders, oldest first. Like Accelerate, it goes by the first number in a name."""
    numbers = {
        each: re.search(r"\d+", each.name) for each in parent.glob("*/") if not staging.is_staged(each)
    }
    found = {each: int(number[0]) for each, number in numbers.items() if number}
    return sorted(found, key=found.__getitem__)


def _check(folder: Path) -> None:
    checks.check_finished(folder, _LAST_WRITTEN)
    checks.check_not_truncated(folder, _WRITTEN_BY_TORCH)


def _check_every_part(accelerator: Any, folder: Path) -> None:
    """Refuse a folder that lacks any part of a checkpoint.

    This is for a folder that the program has not named, and so cannot know to hold only a part.
    """
    _check(folder)
    if not (folder / _LAST_WRITTEN).exists():
        raise incomplete_checkpoint(folder, [f"{_LAST_WRITTEN} is missing"])
    for position, model in enumerate(accelerator._models):
        if is_engine(model) and model.basic_optimizer is not None:
            files.check_tag(
                folder / (f"pytorch_model_{position}" if position else "pytorch_model"), model.config
            )
