"""The Hugging Face Trainer's folders `checkpoint-N`: replacing one, and finding the one to resume from."""

import json
import re
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import wrapt

from dsdecouple.backend import checkpoint_files as files
from dsdecouple.backend.lifetime import is_engine
from dsdecouple.checkpoints import checks, ranks, staging, tags, writes
from dsdecouple.errors import incomplete_checkpoint
from dsdecouple.overrides import Stock, overridden

_STATE = "trainer_state.json"
_TAG = "global_step*"
_WRITTEN_BY_TORCH = (
    *(f"{_TAG}/{pattern}" for pattern in files.STATE_FILES),
    "scheduler.pt",
    "rng_state*.pth",
)
_FILES = (
    *(f"{_TAG}/{pattern}" for pattern in files.TAG_FILES),
    files.LATEST,
    "latest_universal",
    "rng_state*.pth",
)
_WEIGHTS = (
    *(f"{name}{part}" for name in ("model", "pytorch_model") for part in (".*.index.json", "-*-of-*")),
    *("model.safetensors", "pytorch_model.bin", "adapter_model.*"),
)


def save(stock: Stock, trainer: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
    """Have stock write a checkpoint to the staging folder, and push and rotate once it is in place."""
    if not trainer.is_deepspeed_enabled:
        stock(model, trial, *args, **kwargs)
        return
    run_dir, state = trainer._get_output_dir(trial=trial), trainer.state
    folder = Path(run_dir, f"checkpoint-{state.global_step}")
    afterwards: list[Callable[[], object]] = []

    earlier = chain(_FILES, staging.written_before(folder / _STATE, _WEIGHTS))
    best = Path(run_dir, f"checkpoint-{getattr(state, 'best_global_step', None)}")
    if trainer.args.save_strategy != "no" and best.exists():  # Stock would look for it beside `staged`.
        state.best_model_checkpoint = str(best)

    remedy: str | None = "Use a shared folder, or save_on_each_node=True."
    if trainer.args.save_on_each_node:
        remedy = tags.remedy_for_disks(filter(is_engine, [trainer.model_wrapped]))
    with staging.replacing(folder, earlier, if_not_shared=remedy) as staged, ExitStack() as stack:

        def unstaged(value: Any) -> Any:
            places = {str(staged): str(Path(run_dir, staged.name)), str(staged.parent): run_dir}
            return places.get(value, value) if isinstance(value, str) else value

        def put_off(call: Stock, *args: Any, **kwargs: Any) -> None:
            kwargs = {key: unstaged(value) for key, value in kwargs.items()}
            if "best_model_checkpoint" in kwargs:
                kwargs["best_model_checkpoint"] = state.best_model_checkpoint
            afterwards.append(partial(call, *map(unstaged, args), **kwargs))

        def name_best() -> None:
            state.best_model_checkpoint = unstaged(state.best_model_checkpoint)

        def write_state(write: Stock, path: str) -> None:
            name_best()
            write(path)

        stack.callback(name_best)
        stack.enter_context(overridden(trainer, _get_output_dir=lambda trial: str(staged.parent)))
        stack.enter_context(overridden(state, save_to_json=partial(write_state, state.save_to_json)))
        for owner, name in (
            (trainer, "_push_from_checkpoint"),
            (trainer, "_rotate_checkpoints"),  # Until transformers 5 made it a function.
            (sys.modules["transformers.trainer"], "rotate_checkpoints"),
        ):
            if hasattr(owner, name):
                stack.enter_context(overridden(owner, **{name: partial(put_off, getattr(owner, name))}))
        with writes.failing_together(staged, [(trainer, "_save"), (state, "save_to_json")]):
            stock(model, trial, *args, **kwargs)

    def tidy_up() -> None:
        if trainer.args.should_save:
            staging.discard_abandoned(Path(run_dir), "checkpoint-*")
        with wrapt.scoped_function_wrapper(shutil, "rmtree", _removing_state_first):
            for call in afterwards:
                call()

    ranks.gathered("Pushing or deleting checkpoints", tidy_up)


def to_resume(trainer: Any, given: Any) -> Any:
    """The `resume_from_checkpoint` to pass to `train()`, once that is known to be complete."""
    check = partial(_check, trainer.accelerator.deepspeed_plugin.deepspeed_config)
    if given is True:
        newest = checks.newest_whole(partial(_numbered, Path(trainer.args.output_dir)), check)
        return given if newest is None else str(newest)  # Stock says that there is none.
    if given:
        checks.prepare_to_read(Path(given), check)
    return given


def _numbered(output_dir: Path) -> list[Path]:
    folders = [each for each in output_dir.glob("*/") if re.fullmatch(r"checkpoint-\d+", each.name)]
    return sorted(folders, key=lambda each: int(each.name.rpartition("-")[2]))


def _check(config: Any, folder: Path) -> None:
    try:
        json.loads((folder / _STATE).read_bytes())
    except (OSError, ValueError) as error:
        raise incomplete_checkpoint(folder, [f"{_STATE} cannot be read ({error})"]) from None
    checks.check_not_truncated(folder, _WRITTEN_BY_TORCH)
    if (folder / files.LATEST).exists():
        files.check_tag(files.folder_of(folder, None), config)


def _removing_state_first(rmtree: Stock, _instance: None, args: Any, kwargs: Any) -> None:
    staging.remove(Path(args[0]), _STATE, lambda _: rmtree(*args, **kwargs))
