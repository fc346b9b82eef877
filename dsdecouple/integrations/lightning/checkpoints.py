"""Saves and restores assemblies, in our layout or, with a single optimizer, in stock's."""

from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dsdecouple.backend import checkpoint_files as files
from dsdecouple.backend import checkpoints as backend
from dsdecouple.backend.params import full_shape, trainable_only
from dsdecouple.checkpoints import checks, mapped_weights, ranks, tags, writes
from dsdecouple.errors import DecoupleError
from dsdecouple.integrations.core import state_dicts
from dsdecouple.integrations.lightning import averaging, layout
from dsdecouple.integrations.lightning.assembly import Assembly
from dsdecouple.integrations.lightning.layout import Manifest, SavedEngine, SavedModel
from dsdecouple.overrides import Stock
from dsdecouple.state import registry


def save(strategy: Any, path: Any, models: Mapping[str, Assembly], state: Mapping[str, Any]) -> None:
    checks.require_complete_updates(engine for each in models.values() for engine in each.engines)
    for assembly in models.values():
        assembly.follow_changes("A save")
    with layout.replacing(Path(strategy.broadcast(path))) as folder:
        for position in range(len(models)):
            make = partial((folder / layout.model_folder(position)).mkdir, parents=True)
            ranks.from_rank_0("Writing the checkpoint", make)
        with writes.failing_together(folder):
            if strategy.is_global_zero:
                torch.save(dict(state), folder / layout.STATE)
            saved = {
                name: _save_model(strategy, folder, layout.model_folder(position), assembly)
                for position, (name, assembly) in enumerate(models.items())
            }
        manifest = Manifest(strategy.world_size, saved)
        ranks.from_rank_0("Writing the manifest", lambda: layout.finish(folder, manifest))


def prepare_resume(
    folder: Path,
    manifest: Manifest,
    name: str,
    assembly: Assembly,
    optimizers: Container[Any],
    *,
    strict: bool,
) -> Callable[[], None]:
    """Check a model, and return what loads it with the optimizers of the engines in `optimizers`."""
    model = manifest.models[name]
    assembly.follow_changes("A load")
    _check_engines(folder, model, assembly)
    rest = files.read(folder / model.rest)
    shapes = state_dicts.shapes_of(rest)
    for engine in model.engines:
        shapes.update(engine.parameters)
    shapes.update({alias: shapes[name] for alias, name in model.aliases.items()})
    state_dicts.check_fit(assembly.module, shapes, strict=strict)

    def resume() -> None:
        with trainable_only(assembly.module, assembly.trained()), _mapping_weights(assembly):
            for engine, saved in zip(assembly.engines, model.engines, strict=True):
                engine.load_checkpoint(
                    str(folder / saved.folder),
                    tag=layout.TAG,
                    load_module_strict=False,
                    load_optimizer_states=engine in optimizers,
                    load_lr_scheduler_states=False,
                )
        state_dicts.load(assembly.module, rest)

    return resume


def prepare_weights(module: nn.Module, whole: Mapping[str, Any], *, strict: bool) -> Callable[[], None]:
    """Check whole weights, which fit any stage and number of ranks, and return what loads them."""
    state_dicts.check_fit(module, state_dicts.shapes_of(whole), strict=strict)
    return lambda: state_dicts.load(module, whole)


def save_as_stock(strategy: Any, path: Any, stock: Callable[[Path], None]) -> None:
    remedy = tags.remedy_for_disks(each.front for each in Assembly.alive())
    with layout.replacing(Path(strategy.broadcast(path)), remedy) as staged:
        stock(staged)


def resume_as_stock(folder: Path, assembly: Assembly, stock: Stock) -> Any:
    ranks.from_rank_0(
        "Checking the checkpoint", lambda: files.check_tag(folder / layout.TAG, assembly.front.config)
    )
    with _mapping_weights(assembly):
        loaded = stock()
    return {key: value for key, value in loaded.items() if key not in files.WEIGHT_KEYS}


def kept(state: dict[str, Any]) -> dict[str, Any]:
    """Copy a memory-mapped state so that the program may keep it.

    An average of the weights is only read, and stays mapped.
    """
    copy: dict[str, Any] = files.copied(state, but=[averaging.AVERAGED])
    return copy


def _mapping_weights(assembly: Assembly) -> AbstractContextManager[None]:
    """Have the engines memory-map the weights that they load.

    Below ZeRO-3, DeepSpeed would read a whole model into the memory of each rank.
    """
    keys = (*files.WEIGHT_KEYS, averaging.AVERAGED)
    return mapped_weights.loading(assembly.module, keys, files.MODEL_FILES)


def _save_model(strategy: Any, folder: Path, subfolder: str, assembly: Assembly) -> SavedModel:
    trained = assembly.trained()
    rest, aliases = {}, {}
    for name, value in assembly.module.state_dict(keep_vars=True).items():
        if not isinstance(value, nn.Parameter):
            rest[name] = value
        elif value in trained:
            if trained[value] != name:
                aliases[name] = trained[value]
        elif value.requires_grad or not strategy.exclude_frozen_parameters:
            rest[name] = value
    tensors = {name: value for name, value in rest.items() if isinstance(value, Tensor)}
    rest |= mapped_weights.gathered(tensors, folder, keep=strategy.is_global_zero)
    model = SavedModel(f"{subfolder}/rest.pt", aliases, [])
    if strategy.is_global_zero:
        torch.save(rest, folder / model.rest)

    with trainable_only(assembly.module, trained):
        for position, engine in enumerate(assembly.engines):
            saved = _describe(assembly, engine, f"{subfolder}/optimizer-{position}")
            engine.save_checkpoint(str(folder / saved.folder), layout.TAG, exclude_frozen_parameters=True)
            model.engines.append(saved)
    return model


def _describe(assembly: Assembly, engine: Any, folder: str) -> SavedEngine:
    stage = int(engine.zero_optimization_stage())
    params = assembly.trained_by(engine)
    names = {param: name for name, param in engine.module.named_parameters()}
    groups = registry.controller_of(engine).layout.groups_now() if engine in assembly.optimizers else []
    return SavedEngine(
        folder,
        stage,
        {name: list(full_shape(param)) for name, param in params.items()},
        [[names[param] for param in group if param in names] for group in groups],
        [[names[param] for param in group] for group in backend.master_groups(engine)],
    )


def _check_engines(folder: Path, model: SavedModel, assembly: Assembly) -> None:
    faults = []
    if len(model.engines) != len(assembly.engines):
        faults.append(f"it has {len(model.engines)} optimizers, and the model {len(assembly.engines)}")
    for position, (saved, engine) in enumerate(zip(model.engines, assembly.engines, strict=False)):
        own = _describe(assembly, engine, saved.folder)
        if saved.zero_stage != own.zero_stage:
            faults.append(f"it is for ZeRO-{saved.zero_stage}, not ZeRO-{own.zero_stage}")
        groups, own_groups = (_trained_groups(each, saved.parameters) for each in (saved, own))
        if missing := sorted(set(saved.parameters).difference(own.parameters, *own.groups)):
            faults.append(f"optimizer {position} trains {missing[0]} in only one of the two")
        elif groups != own_groups[: len(groups)]:  # The optimizer counts its groups itself.
            faults.append(f"optimizer {position} has its parameters in another order or in other groups")
    if faults:
        raise DecoupleError(
            f"This run cannot resume from {folder}: {'; '.join(dict.fromkeys(faults))}. Nothing has been "
            "loaded. Resume as it was saved, or start from its weights, which "
            "dsdecouple.integrations.lightning.fp32_state_dict() reads."
        )


def _trained_groups(engine: SavedEngine, trained: Container[str]) -> list[list[str]]:
    return [group for group in engine.groups if any(name in trained for name in group)]
