"""The Accelerator's methods that save, load and free.

Stock's loops over the engines are right, but miss what no engine trains.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dsdecouple.backend import checkpoint_files as files
from dsdecouple.backend import parallelism
from dsdecouple.backend.lifetime import is_destroyed, is_engine, module_of
from dsdecouple.backend.params import has_partition, is_real, native_grads
from dsdecouple.checkpoints import checks, mapped_weights, writes
from dsdecouple.errors import DecoupleError
from dsdecouple.integrations.accelerate import optimizer, state_folders, state_hooks, trainer, unprepared
from dsdecouple.integrations.accelerate.prepared import Prepared, models_of
from dsdecouple.integrations.accelerate.state_folders import OPTIMIZERS, WEIGHTS
from dsdecouple.integrations.core import meeting, state_dicts
from dsdecouple.integrations.core.model import destroy
from dsdecouple.overrides import Stock, added, overridden

# Of the layer's two files. Every later release reads version 1.
_VERSION = 1


def save_state(stock: Stock, accelerator: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not meeting.store_barrier("save_state"):
        warnings.warn(
            f"Not every rank has called save_state() within {meeting.PATIENCE.seconds} s, and this one goes "
            "on waiting. Under DeepSpeed each rank saves its own shard, so take the call out of any "
            "`if accelerator.is_main_process:`.",
            stacklevel=2,
        )
    for each in optimizer.of(accelerator):
        for part in each.parts:
            part.push_settings()
    further = [engine for model in models_of(accelerator) for engine in model.engines[1:]]
    checks.require_complete_updates([*filter(is_engine, accelerator._models), *further])
    with (
        state_folders.replacing(accelerator, output_dir) as (folder, staged),
        _standing_in_for_deepspeed(accelerator),
        state_hooks.saving(accelerator, folder, staged),
        writes.failing_together(staged),
    ):
        stock(str(staged), *args, **kwargs)
        if outside := _optimizers_outside_engines(accelerator):
            _write(accelerator, staged / OPTIMIZERS, optimizers=[each.state_dict() for each in outside])
    return folder


def load_state(stock: Stock, accelerator: Any, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    folder = state_folders.to_load(accelerator, input_dir)
    if folder is None or not Path(folder).expanduser().is_dir():  # Stock refuses these.
        return stock(folder, *args, **kwargs)
    folder = str(Path(folder).expanduser())
    with (
        _standing_in_for_deepspeed(accelerator),
        _mapping_weights(accelerator),
        state_hooks.loading(accelerator, folder),
        accelerator.register_load_state_pre_hook(lambda *_: _load_optimizers(accelerator, folder)),
    ):
        result = stock(folder, *args, **kwargs)
    for each in optimizer.of(accelerator):
        for part in each.parts:
            part.pull_settings()
    return result


def get_state_dict(stock: Stock, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A model's state dict, by its own ZeRO stage. Stock goes by that of the last prepared model.

    On ZeRO-3 it is a copy on the host, which only the ranks that save get.
    """
    module = module_of(accelerator.unwrap_model(model))
    owners = [each for each in accelerator._models if module_of(each) is module]
    checks.require_complete_updates(owners)
    splitters = set(map(parallelism.splitter_of, filter(is_engine, owners)))
    if "AutoEP" in splitters:
        raise ValueError(  # As stock's own, upon which the Trainer saves DeepSpeed's checkpoint instead.
            "Under AutoEP a state dict has only this rank's experts. Use accelerator.save_state(), and "
            "convert that checkpoint with DeepSpeed's ds_to_universal."
        )
    if any(map(is_real, module.parameters())) and "AutoTP" not in splitters:
        saves_on_each_node = accelerator.project_configuration.save_on_each_node
        keeps = accelerator.is_local_main_process if saves_on_each_node else accelerator.is_main_process
        weights = state_dicts.on_host(module, keep=keeps)
        return weights if keeps else None
    is_configured = is_engine(model) and "zero_optimization" in model.config
    # Its copies are for a file, which has the weights as they are stored.
    with native_grads, added(accelerator, **{"deepspeed_config": model.config} if is_configured else {}):
        weights = stock(model, *args, **kwargs)
    if "AutoTP" in splitters and weights is not None:  # Below ZeRO-3, DeepSpeed gathers only parameters.
        for name, entry in module.state_dict(keep_vars=True).items():
            if name not in weights and not isinstance(entry, nn.Parameter):
                weights[name] = entry.to("cpu", copy=True) if torch.is_tensor(entry) else entry
    return weights


def free_memory(stock: Stock, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """Destroy the Accelerator's engines, except one that a Trainer keeps. Stock destroys only one."""
    if hasattr(accelerator, "deepspeed_engine_wrapped"):
        unprepared.forget(accelerator)
        for engine in filter(is_engine, accelerator._models):
            if not is_destroyed(engine) and engine is not trainer.kept_engine(accelerator):
                model = Prepared.find(engine)
                destroy(engine, model.engines[1:] if model else ())
        accelerator.deepspeed_engine_wrapped = None
    return stock(*args, **kwargs)


@contextmanager
def _standing_in_for_deepspeed(accelerator: Any) -> Iterator[None]:
    """Give `save_checkpoint` and `load_checkpoint` to each model that DeepSpeed cannot checkpoint."""
    with ExitStack() as stack:
        for model in accelerator._models:
            if not is_engine(model):
                module = model
            elif model.basic_optimizer is None and model.optimizer is not None:  # ZeRO-3 or bf16.
                module = model.module
                if splitter := parallelism.splitter_of(model):
                    raise Prepared.refusal(
                        f"A model that {splitter} has split cannot be saved or loaded without an optimizer. "
                        "Set it up with deepspeed.initialize() in place of prepare()."
                    )
            else:
                continue
            save, load = partial(_save_weights, accelerator, module), partial(_load_weights, module)
            stack.enter_context(added(model, save_checkpoint=save, load_checkpoint=load))
        yield


@contextmanager
def _mapping_weights(accelerator: Any) -> Iterator[None]:
    """Have the engines memory-map the weights that they load.

    Below ZeRO-3, DeepSpeed would read a whole model into the memory of each rank.
    """

    def load(stock: Stock, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with mapped_weights.loading(module, files.WEIGHT_KEYS, files.MODEL_FILES):
            return stock(*args, **kwargs)

    with ExitStack() as stack:
        for engine in filter(is_engine, accelerator._models):
            mapping = partial(load, engine.load_checkpoint, engine.module)
            stack.enter_context(overridden(engine, load_checkpoint=mapping))
        yield


def _save_weights(accelerator: Any, module: nn.Module, folder: str, tag: str, **_options: object) -> None:
    keeps = accelerator.is_main_process or accelerator.project_configuration.save_on_each_node
    weights = module.state_dict()
    partitioned = {
        name: each for name, each in module.state_dict(keep_vars=True).items() if has_partition(each)
    }
    weights.update(mapped_weights.gathered(partitioned, Path(folder, tag), keep=keeps))
    _write(accelerator, Path(folder, tag, WEIGHTS), weights=weights)


def _load_weights(module: nn.Module, folder: str, tag: str, **_options: object) -> None:
    with mapped_weights.loading(module, ["weights"]):
        weights = _read(Path(folder, tag, WEIGHTS))["weights"]
    if differing := sorted(weights.keys() ^ module.state_dict().keys()):
        raise DecoupleError(
            f"Only one of {Path(folder, tag)} and {type(module).__name__} has {differing[0]}. Prepare what "
            "was saved, in that order."
        )
    state_dicts.check_fit(module, state_dicts.shapes_of(weights), strict=False)
    state_dicts.load(module, weights)


def _optimizers_outside_engines(accelerator: Any) -> list[optimizer.PhasedOptimizer]:
    return [each for each in optimizer.of(accelerator) if not each.models]


def _load_optimizers(accelerator: Any, folder: str) -> None:
    outside = _optimizers_outside_engines(accelerator)
    states = _read(Path(folder, OPTIMIZERS))["optimizers"] if outside else []
    if len(states) != len(outside):
        raise DecoupleError(
            f"{folder} has {len(states)} optimizers without a model, but this Accelerator has "
            f"{len(outside)}. Prepare what was saved, and anything else after load_state()."
        )
    for each, state in zip(outside, states, strict=True):
        each.load_state_dict(state)


def _write(accelerator: Any, path: Path, **contents: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    accelerator.save({"version": _VERSION, **contents}, path)


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise DecoupleError(
            f"{path} is missing. Prepare what was saved, in that order, and anything else after load_state()."
        )
    saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    if saved["version"] > _VERSION:
        raise DecoupleError(f"{path} is from a later release of dsdecouple. Upgrade dsdecouple.")
    return saved
