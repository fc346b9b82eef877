"""Keeps `load_state()` from a folder that a failed `save_state()` has left a mixture of two saves.

Accelerate writes in place, and gives the folder to the program's hooks, so a save cannot be made elsewhere.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from dsdecouple.backend.checkpoints import wait_for_background_writer, writes_in_background
from dsdecouple.backend.lifetime import is_engine
from dsdecouple.errors import incomplete_checkpoint
from dsdecouple.integrations.accelerate import state_hooks
from dsdecouple.integrations.accelerate.prepared import models_of
from dsdecouple.integrations.core import failed_saves

_MARKER = "dsdecouple_unfinished"
_WRITTEN_BY_TORCH = (
    *(
        "pytorch_model*/*.pt",
        "pytorch_model*/dsdecouple_optimizer_*/*.pt",
        "dsdecouple_*.pt",
        "random_states_*.pkl",
        "custom_checkpoint_*.pkl",
    ),
    *("scheduler*.bin", "sampler*.bin", "dl_state_dict*.bin"),
)


@contextmanager
def marking(accelerator: Any) -> Iterator[None]:
    """The marker is there from any rank's first write until all ranks have made their last."""
    prepared = list(filter(is_engine, accelerator._models))
    prepared += [engine for model in models_of(accelerator) for engine in model.engines[1:]]
    failed_saves.require_complete_updates(prepared)
    markers: list[Path] = []
    overwrites = False

    def note(folder: Path) -> None:
        nonlocal overwrites
        markers.append(folder / _MARKER)
        overwrites = any(folder.glob("random_states_*.pkl"))

    def mark() -> None:
        for marker in markers:
            marker.touch()

    with (
        state_hooks.saving(accelerator, note, lambda: failed_saves.on_some_ranks(True, mark)),
        failed_saves.failing_together(prepared, lambda path: any(map(path.match, _WRITTEN_BY_TORCH)), mark),
    ):
        yield
        if any(map(writes_in_background, prepared)) and any(gather_object([overwrites])):
            for engine in prepared:
                wait_for_background_writer(engine)
    failed_saves.on_some_ranks(accelerator.is_local_main_process, lambda: markers[0].unlink(missing_ok=True))


def check(folder: Path) -> None:
    """Refuse the folder before anything is loaded from it."""
    if (folder / _MARKER).exists():
        fault = f"the last save_state() to it did not finish, as the file {_MARKER} in it shows"
        raise incomplete_checkpoint(folder, [fault])
    failed_saves.check_none_cut_short(folder, _WRITTEN_BY_TORCH)
