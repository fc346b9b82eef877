"""Checkpoints of a model with several optimizers. Later engines save into the first one's folder."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from dsdecouple.backend.checkpoint_files import FURTHER_TAG
from dsdecouple.backend.checkpoints import refresh_masters
from dsdecouple.checkpoints import checks, tags
from dsdecouple.errors import DecoupleError
from dsdecouple.overrides import Stock


def save(
    front: Any,
    others: Sequence[Any],
    stock: Stock,
    save_dir: Any,
    tag: object = None,
    client_state: Any = None,
    save_latest: bool = True,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Save all engines of a model. The first goes last, since it marks the checkpoint as the latest."""

    def write(save_dir: Any, tag: object, save_latest: bool) -> Any:
        for number, engine in enumerate(others, 1):
            engine.save_checkpoint(Path(save_dir, str(tag)), FURTHER_TAG.format(number), save_latest=False)
        return stock(save_dir, tag, client_state, save_latest, *args, **kwargs)

    if not others or not save_dir:
        return stock(save_dir, tag, client_state, save_latest, *args, **kwargs)
    checks.require_complete_updates([front, *others])
    return tags.replace(front, write, save_dir, tag, save_latest)


def load(front: Any, others: Sequence[Any], stock: Stock, *args: Any, **kwargs: Any) -> Any:
    given = tags.Load(*args, **kwargs)
    folder = tags.folder_to_load(front, given.load_dir, given.tag)
    saved = next(number for number in count() if not (folder / FURTHER_TAG.format(number + 1)).exists())
    if saved != len(others) and given.loads_states and folder.exists():
        raise DecoupleError(
            f"{folder} has {saved + 1} optimizers for {type(front.module).__name__}, which now has "
            f"{len(others) + 1}. Nothing has been loaded. Prepare what was saved, in that order."
        )
    path, client_state = stock(*args, **kwargs)
    if path is not None and saved == len(others):
        for number, engine in enumerate(others, 1):
            engine.load_checkpoint(
                *given._replace(load_dir=folder, tag=FURTHER_TAG.format(number), custom_load_fn=None)
            )
    elif path is not None:
        refresh_masters(others)
    return path, client_state
