"""`fabric.save` and `fabric.load`, with any number of models in the state."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from dsdecouple.backend import checkpoint_files as files
from dsdecouple.backend.checkpoints import refresh_masters
from dsdecouple.checkpoints import mapped_weights
from dsdecouple.errors import DecoupleError, UnsupportedError
from dsdecouple.integrations.lightning import checkpoints, layout, weights
from dsdecouple.integrations.lightning.assembly import Assembly, engine_behind


def save(
    stock: Any, strategy: Any, path: Any, state: Any, storage_options: Any = None, filter: Any = None
) -> None:
    models = _models_in(state)
    if not models or storage_options is not None or filter is not None:  # Stock refuses these two.
        stock(path, state, storage_options, filter)
    elif _has_stocks_layout(models):
        _engines_in(state, models)
        checkpoints.save_as_stock(strategy, path, lambda folder: stock(folder, state))
    else:
        held = models.keys() | _engines_in(state, models).keys()
        others = {key: value for key, value in state.items() if key not in held}
        converted = strategy._convert_stateful_objects_in_state(others, filter={})
        checkpoints.save(strategy, path, models, converted)


def load(stock: Any, strategy: Any, path: Any, state: Any = None, strict: bool = True, **kwargs: Any) -> Any:
    folder, as_stock = Path(path), partial(stock, path, state, strict, **kwargs)
    if isinstance(state, nn.Module | Optimizer):  # load_raw()
        assembly = Assembly.find(state)
        if assembly is None:
            return as_stock()
        # Stock would look for the engine's names, which start with "module.".
        with mapped_weights.loading(assembly.module, [None]):
            whole = strategy.checkpoint_io.load_checkpoint(path, **kwargs)
        names = assembly.module.state_dict().keys()
        if names.isdisjoint(whole):
            whole = {name.removeprefix("module."): value for name, value in whole.items()}
        checkpoints.prepare_weights(assembly.module, whole, strict=strict)()
        refresh_masters(assembly.engines)
        return {}
    layout.prepare_to_read(folder)
    if layout.is_ours(folder):
        return _load_ours(folder, state, strict=strict)

    models = _models_in(state) if isinstance(state, Mapping) else {}
    if len(models) != 1 or not (folder / layout.TAG).is_dir():
        with mapped_weights.loading(nn.ModuleList(each.module for each in models.values()), models.keys()):
            return as_stock()  # One file of whole weights, or stock's error.
    [assembly] = models.values()
    if assembly.has_single_engine:
        remainder = checkpoints.resume_as_stock(folder, assembly, as_stock)
        if remainder.get("lr_scheduler") and hasattr(state.get("lr_scheduler"), "load_state_dict"):
            state["lr_scheduler"].load_state_dict(remainder.pop("lr_scheduler"))  # Stock skips this key.
        return remainder
    if _engines_in(state, models):
        raise DecoupleError(
            f"The checkpoint {folder} has one optimizer, and the model {len(assembly.engines)}. "
            "Leave the optimizers out of the state to load only the weights."
        )
    checkpoints.prepare_weights(assembly.module, files.weights(folder / layout.TAG), strict=strict)()
    refresh_masters(assembly.engines)
    return _move_into(state, files.copied(files.client_state(folder / layout.TAG)), skipped=models.keys())


def _load_ours(folder: Path, state: Any, *, strict: bool) -> dict[str, Any]:
    manifest = layout.read(folder)
    saved: dict[str, Any] = files.copied(files.read(folder / layout.STATE))
    if not state:
        return saved | {
            key: weights.in_fp32(weights.of_model(folder, model)) for key, model in manifest.models.items()
        }
    models = _models_in(state)
    engines = _engines_in(state, models)
    missing = [key for key in state if key not in {*saved, *manifest.models, *engines}]
    if strict and missing:
        raise KeyError(
            f"The checkpoint {folder} has no {missing[0]!r}. Take it out of the state, or pass strict=False."
        )
    steps: list[Callable[[], None]] = []
    for key in (key for key in state if key in manifest.models):
        assembly = models.get(key)
        if assembly is not None and any(engine in assembly.engines for engine in engines.values()):
            wanted = engines.values()
            steps.append(checkpoints.prepare_resume(folder, manifest, key, assembly, wanted, strict=strict))
        else:
            whole = weights.of_model(folder, manifest.models[key])
            module = assembly.module if assembly else state[key]
            steps.append(checkpoints.prepare_weights(module, whole, strict=strict))
            steps.append(partial(refresh_masters, assembly.engines if assembly else []))
    for step in steps:
        step()
    return _move_into(state, saved, skipped=models.keys() | engines.keys())


def _move_into(state: Any, saved: dict[str, Any], *, skipped: Any) -> dict[str, Any]:
    """Restore the entries that are neither models nor optimizers, and return what nobody asked for."""
    for key in [key for key in state if key in saved and key not in skipped]:
        if hasattr(state[key], "load_state_dict"):
            state[key].load_state_dict(saved.pop(key))
        else:
            state[key] = saved.pop(key)
    return saved


def _models_in(state: Mapping[str, Any]) -> dict[str, Assembly]:
    models = {key: assembly for key, value in state.items() if (assembly := Assembly.find(value)) is not None}
    for key, value in state.items():
        is_container = models and key not in models and isinstance(value, nn.Module)
        if is_container and any(Assembly.find(part) for part in value.modules()):
            raise UnsupportedError(
                f"state[{key!r}] contains a model that setup() returned. Give that model a key of its own."
            )
    return models


def _engines_in(state: Mapping[str, Any], models: Mapping[str, Assembly]) -> dict[str, Any]:
    """The engines whose optimizers are in the state."""
    engines = {key: engine for key, value in state.items() if (engine := engine_behind(value)) is not None}
    for key, engine in engines.items():
        if not any(engine in assembly.engines for assembly in models.values()):
            raise ValueError(
                f"state[{key!r}] is an optimizer whose model is not in the state, and DeepSpeed keeps the "
                "two together. Add the model."
            )
    return engines


def _has_stocks_layout(models: Mapping[str, Assembly]) -> bool:
    first, *others = models.values()
    return first.has_single_engine and not others
