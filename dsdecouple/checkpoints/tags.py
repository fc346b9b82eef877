"""One engine's checkpoints: a folder for each tag, and the file `latest` that names one of them."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dsdecouple.backend import checkpoint_files as files
from dsdecouple.backend import checkpoints as backend
from dsdecouple.backend import parallelism
from dsdecouple.checkpoints import ranks, staging
from dsdecouple.state import registry


class Load(NamedTuple):
    """The arguments of `load_checkpoint()`."""

    load_dir: Any
    tag: object = None
    load_module_strict: bool = True
    load_optimizer_states: bool = True
    load_lr_scheduler_states: bool = True
    load_module_only: bool = False
    custom_load_fn: Any = None

    @property
    def loads_states(self) -> bool:
        return self.load_optimizer_states and not self.load_module_only


def replace(
    engine: Any, write: Callable[[Any, str, bool], Any], save_dir: Any, tag: object, save_latest: bool
) -> Any:
    """Save a tag through `write(save_dir, tag, save_latest)`.

    Once the engine has had a phase call, those arguments name a staging folder.
    """
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    root, folder = Path(save_dir), Path(save_dir, tag)
    leads_a_machine = engine.use_node_local_storage() and engine.local_rank == 0

    def write_latest() -> None:
        if save_latest:
            staging.replace_file(root / files.LATEST, lambda file: file.write_text(tag))

    if staging.is_staged(root):
        result = write(save_dir, tag, save_latest)
        if leads_a_machine:
            write_latest()
        return result
    _finish_moves(engine, root, folder)  # Or a later load would move those files over this save's.
    if not registry.controller_of(engine).is_driven or _can_write_in_background(engine, folder):
        return write(save_dir, tag, save_latest)

    backend.wait_for_background_writer(engine)
    with (
        staging.replacing(folder, files.TAG_FILES, if_not_shared=remedy_for_disks([engine])) as staged,
        backend.deferring_recovery_script(engine) as copy_scripts,
    ):
        result = write(str(staged.parent), staged.name, False)

    def publish() -> None:
        write_latest()
        copy_scripts(root)

    ranks.on_some(ranks.is_rank_0() or leads_a_machine, f"Writing the file {files.LATEST}", publish)
    return result


def remedy_for_disks(engines: Iterable[Any]) -> str | None:
    """What these engines need for a save to disks that the machines do not share, if anything.

    All ranks call this.
    """
    engines = list(engines)
    if any(map(parallelism.has_split_params, engines)) and any(
        ranks.gathered("Staging the checkpoint", lambda: any(map(backend.needs_one_disk, engines)))
    ):
        return "Use a shared folder, since no machine saves all the experts or slices that it has to load."
    if all(engine.use_node_local_storage() for engine in engines):
        return None
    return (
        'Use a shared folder, or put "checkpoint": {"use_node_local_storage": true} in the DeepSpeed config.'
    )


def folder_to_load(engine: Any, load_dir: Any, tag: object) -> Path:
    """The folder that `load_checkpoint()` reads with these arguments, with no save left half moved."""
    _finish_moves(engine, Path(load_dir))  # A framework's checkpoint, which has its own `latest`.
    folder = files.folder_of(load_dir, tag, is_universal=engine.load_universal_checkpoint())
    _finish_moves(engine, folder)
    return folder


def _finish_moves(engine: Any, *folders: Path) -> None:
    """Finish any interrupted save to these folders.

    Ranks may load in turn, or one alone, so they communicate only if their disks may differ.
    """
    for folder in folders:
        (staging.recover if engine.use_node_local_storage() else staging.finish_move)(folder)


def _can_write_in_background(engine: Any, folder: Path) -> bool:
    """Whether DeepSpeed's background writer may save this tag without staging.

    A new tag replaces nothing, and DeepSpeed names it in `latest` only once it is whole.
    """
    return backend.writes_in_background(engine) and not any(ranks.gathered("Finding the tag", folder.exists))
