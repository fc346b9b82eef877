"""Saving, loading and freeing. Stock's loops over the engines are right, but miss what is outside them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dsdecouple.errors import DecoupleError
from dsdecouple.integrations.accelerate import engines, optimizer, trainer, unprepared
from dsdecouple.overrides import overridden

# Users keep these files: docs/accelerate.md has the layout, and every later release reads version 1.
_FILE = "dsdecouple_outside_engines.pt"
_VERSION = 1


def save_state(wrapped: Callable[..., Any], accelerator: Any, args: Any, kwargs: Any) -> Any:
    if not engines.uses_deepspeed(accelerator):
        return wrapped(*args, **kwargs)
    for each in optimizer.of(accelerator):
        for part, record in zip(each.parts, each.records, strict=False):
            part.push_settings(record.engine.basic_optimizer)
    outside = _outside_engines(accelerator)
    with overridden(accelerator, _models=list(filter(engines.is_engine, accelerator._models))):
        folder = wrapped(*args, **kwargs)
    if any(outside.values()):
        states = {kind: [item.state_dict() for item in items] for kind, items in outside.items()}
        accelerator.save({"version": _VERSION, **states}, Path(folder) / _FILE)
        accelerator.wait_for_everyone()
    return folder


def load_state(wrapped: Callable[..., Any], accelerator: Any, args: Any, kwargs: Any) -> Any:
    if not engines.uses_deepspeed(accelerator):
        return wrapped(*args, **kwargs)
    outside = _outside_engines(accelerator)
    with (
        overridden(accelerator, _models=list(filter(engines.is_engine, accelerator._models))),
        # Only a hook learns which folder automatic naming has picked.
        accelerator.register_load_state_pre_hook(lambda _, folder: _load(accelerator, outside, Path(folder))),
    ):
        result = wrapped(*args, **kwargs)
    for each in optimizer.of(accelerator):
        for part, record in zip(each.parts, each.records, strict=False):
            part.pull_settings(record.engine.basic_optimizer)
    return result


def _outside_engines(accelerator: Any) -> dict[str, list[Any]]:
    return {
        "models": [model for model in accelerator._models if not engines.is_engine(model)],
        "optimizers": [each for each in optimizer.of(accelerator) if not each.records],
    }


def _load(accelerator: Any, outside: dict[str, list[Any]], folder: Path) -> None:
    for position in range(len(accelerator._models)):
        tag = f"pytorch_model_{position}" if position else "pytorch_model"
        if not (folder / tag).is_dir():  # DeepSpeed would log it and go on with the weights it has.
            raise DecoupleError(f"{folder} has no {tag}. Prepare the models that were saved, in that order.")
    if not any(outside.values()):
        return
    path = folder / _FILE
    saved = torch.load(path, map_location="cpu", weights_only=True) if path.exists() else {}
    if saved.get("version", _VERSION) > _VERSION:
        raise DecoupleError(f"{path} is from a later release of dsdecouple. Upgrade it.")
    for kind, items in outside.items():
        states = saved.get(kind, [])
        if len(states) != len(items):
            raise DecoupleError(
                f"{folder} has {len(states)} {kind} outside DeepSpeed's engines, but this Accelerator has "
                f"{len(items)}. Prepare what was saved, and anything else after load_state()."
            )
        for item, state in zip(items, states, strict=True):
            item.load_state_dict(state)


def get_state_dict(wrapped: Callable[..., Any], accelerator: Any, args: Any, kwargs: Any) -> Any:
    """Stock goes by the stage of the last model that was prepared."""
    record = engines.find(args[0] if args else kwargs.get("model"))
    if record is None:
        return wrapped(*args, **kwargs)
    with overridden(accelerator, deepspeed_config=record.engine.config):
        return wrapped(*args, **kwargs)


def free_memory(wrapped: Callable[..., Any], accelerator: Any, args: Any, kwargs: Any) -> Any:
    """Stock destroys only one engine."""
    if hasattr(accelerator, "deepspeed_engine_wrapped"):
        unprepared.forget(accelerator)
        for model in accelerator._models:
            if engines.is_engine(model) and model is not trainer.kept_engine(accelerator):
                model.destroy()
        accelerator.deepspeed_engine_wrapped = None
    return wrapped(*args, **kwargs)
