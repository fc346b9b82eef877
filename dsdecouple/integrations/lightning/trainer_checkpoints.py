"""Saves, loads and converts the Lightning Trainer's checkpoints."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from dsdecouple.backend import checkpoint_files as files
from dsdecouple.backend.checkpoints import refresh_masters
from dsdecouple.checkpoints import mapped_weights, staging
from dsdecouple.errors import DecoupleError
from dsdecouple.integrations.lightning import (
    averaging,
    checkpoints,
    finetuning,
    layout,
    trainer_setup,
    weights,
)
from dsdecouple.integrations.lightning.assembly import Assembly

_MODEL = "state_dict"
_HELD_BY_ENGINES = (_MODEL, "optimizer_states")


def save(stock: Any, strategy: Any, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
    assembly = Assembly.find(strategy.model)
    if assembly is None or storage_options is not None:  # Stock refuses storage options.
        stock(checkpoint, filepath, storage_options)
        return
    checkpoint = averaging.for_saving(checkpoint)
    if assembly.has_single_engine:
        checkpoints.save_as_stock(strategy, filepath, partial(stock, checkpoint))
    else:
        state = {key: value for key, value in checkpoint.items() if key not in _HELD_BY_ENGINES}
        checkpoints.save(strategy, filepath, {_MODEL: assembly}, state)


def load(stock: Any, strategy: Any, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
    assembly, folder = Assembly.find(strategy.model), Path(checkpoint_path)
    as_stock = partial(stock, checkpoint_path, *args, **kwargs)
    layout.prepare_to_read(folder)
    is_ours = layout.is_ours(folder)
    if assembly is None:
        return as_stock()
    module = strategy.lightning_module
    if not (is_ours or (folder / layout.TAG).is_dir()):
        with mapped_weights.loading(module, [_MODEL, averaging.CURRENT]):
            return as_stock()  # One file of whole weights, or stock's error.
    if module.trainer.state.fn == "fit":
        finetuning.restore_groups(
            module, lambda: _state_in(folder) if is_ours else files.client_state(folder / layout.TAG)
        )
        if is_ours:
            return averaging.restored(_resume(folder, assembly, strict=module.strict_loading), {})
        if not assembly.has_single_engine:
            raise DecoupleError(
                f"This run cannot resume from {folder}: it has one optimizer, and the model "
                f"{len(assembly.engines)}. Start from its weights, which "
                "dsdecouple.integrations.lightning.fp32_state_dict() reads."
            )
        state = checkpoints.resume_as_stock(folder, assembly, as_stock)
        return averaging.restored(state, {})

    if is_ours:
        whole, state = weights.of_model(folder, _model_in(folder, layout.read(folder))), _state_in(folder)
    elif assembly.front.has_moe_layers:  # Only DeepSpeed knows which experts are this rank's.
        return as_stock()
    else:
        whole = files.weights(folder / layout.TAG)
        state = checkpoints.kept(files.client_state(folder / layout.TAG))
    if averaging.has_average(state):
        whole = averaging.restored(state, whole)[_MODEL]
    put = checkpoints.prepare_weights(module, whole, strict=module.strict_loading)
    if assembly.engines:  # Their master weights and moments belong to the weights that are now replaced.
        trainer_setup.evaluate_only(strategy, module)
    put()
    return state


def restore_full_weights(stock: Any, strategy: Any, ckpt: Any, *args: Any, **kwargs: Any) -> None:
    """Load the weights for `load_full_weights=True`. From a folder, `load` has loaded them already."""
    assembly = Assembly.find(strategy.model)
    if assembly is None or _MODEL in ckpt:
        stock(ckpt, *args, **kwargs)
        refresh_masters(assembly.engines if assembly else [])


def convert(stock: Any, _: None, checkpoint_dir: Any, output_file: Any, tag: str | None = None) -> Any:
    """Lightning's converter, which writes a file that `load_from_checkpoint` reads."""
    return staging.replace_file(
        Path(output_file), lambda file: _convert(stock, Path(checkpoint_dir), file, tag)
    )


def _convert(stock: Any, folder: Path, output_file: Path, tag: str | None) -> Any:
    layout.prepare_to_read_alone(folder)
    if layout.is_ours(folder):
        whole, state = weights.fp32_state_dict(folder), files.copied(files.read(folder / layout.STATE))
    elif (folder / layout.TAG).is_dir() and not files.has_partitions(folder / layout.TAG):
        # ZeRO-0, at which stock's fails.
        whole, state = weights.fp32_state_dict(folder), files.copied(files.client_state(folder / layout.TAG))
    else:
        state = stock(folder, output_file, tag)
        if not averaging.has_average(state):
            return state
        whole = state[_MODEL]
    converted = averaging.restored({**state, _MODEL: whole}, whole)
    torch.save(converted, output_file)
    return converted


def _resume(folder: Path, assembly: Assembly, *, strict: bool) -> dict[str, Any]:
    manifest = layout.read(folder)
    _model_in(folder, manifest)
    resume = checkpoints.prepare_resume(folder, manifest, _MODEL, assembly, assembly.engines, strict=strict)
    state = _state_in(folder)
    resume()
    return state


def _model_in(folder: Path, manifest: layout.Manifest) -> layout.SavedModel:
    if _MODEL not in manifest.models:
        raise DecoupleError(f"The checkpoint {folder} is not a Trainer's. Load it with fabric.load().")
    return manifest.models[_MODEL]


def _state_in(folder: Path) -> dict[str, Any]:
    return checkpoints.kept(files.read(folder / layout.STATE))
