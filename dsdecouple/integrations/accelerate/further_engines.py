"""Checkpoints of a model with several optimizers. Later engines save into the first one's folder."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dsdecouple.backend import checkpoint_files as files
from dsdecouple.backend.checkpoints import refresh_masters
from dsdecouple.errors import DecoupleError
from dsdecouple.overrides import Stock

# Users keep these folders: docs/accelerate.md has the layout.
_TAG = "dsdecouple_optimizer_{}"


def save(front: Any, others: Sequence[Any], stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """The first engine goes last, since it marks the checkpoint as the latest."""
    given = _arguments(front, "save_checkpoint", args, kwargs)
    tag = f"global_step{front.global_steps}" if given.get("tag") is None else given["tag"]
    for number, engine in enumerate(others, 1):
        engine.save_checkpoint(Path(given["save_dir"], str(tag)), _TAG.format(number), save_latest=False)
    return stock(*args, **kwargs)


def load(front: Any, others: Sequence[Any], stock: Stock, *args: Any, **kwargs: Any) -> Any:
    given = _arguments(front, "load_checkpoint", args, kwargs)
    folder = files.folder_of(given.pop("load_dir"), given.pop("tag", None))
    saved = len(list(folder.glob(_TAG.format("*"))))
    takes_states = given.get("load_optimizer_states", True) and not given.get("load_module_only", False)
    if saved != len(others) and takes_states and folder.exists():
        raise DecoupleError(
            f"{folder} has {saved + 1} optimizers for {type(front.module).__name__}, which now has "
            f"{len(others) + 1}. Nothing has been loaded. Prepare what was saved, in that order."
        )
    path, client_state = stock(*args, **kwargs)
    given.pop("custom_load_fn", None)
    if path is not None and saved == len(others):
        for number, engine in enumerate(others, 1):
            engine.load_checkpoint(folder, _TAG.format(number), **given)
    elif path is not None:
        refresh_masters(others)
    return path, client_state


def _arguments(engine: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    _, *given = (
        inspect.signature(getattr(type(engine), method)).bind(engine, *args, **kwargs).arguments.items()
    )
    return dict(given)
