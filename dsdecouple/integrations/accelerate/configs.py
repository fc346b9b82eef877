"""Gives each engine a config of its own, made from the plugin's."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import accelerate.accelerator
import torch
from torch import nn
from torch.utils.data import DataLoader

from dsdecouple.engine.opt_in import left_to_framework
from dsdecouple.integrations.accelerate import training_arguments
from dsdecouple.optimizers import offload
from dsdecouple.overrides import overridden

_log = logging.getLogger("dsdecouple")

_AUTO = "auto"
_CLIPPING = "gradient_clipping"
_STEPS = "gradient_accumulation_steps"
_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_BATCH = "train_batch_size"
_SWAPS = "zero_force_ds_cpu_optimizer"
_FILLED = "_dsdecouple_filled"
_FILLED_PER_ENGINE = ("optimizer", "scheduler", _CLIPPING)

Config = dict[str, Any]
Path = tuple[str, ...]


@contextmanager
def own_config(
    accelerator: Any, loaders: Sequence[DataLoader[Any]], module: nn.Module | None, optimizer: object
) -> Iterator[Config]:
    """Have Accelerate work on a copy of the plugin's config, and give that copy.

    What it fills in for "auto" shows in the plugin's config afterwards.
    """
    plugin = accelerator.deepspeed_plugin
    shared = plugin.deepspeed_config
    filled: dict[Path, object] = vars(plugin).setdefault(_FILLED, {})
    _settle_accumulation(accelerator, shared)
    config = copy.deepcopy(shared)
    for path, node in _entries(config):
        if path in filled and node[path[-1]] == filled[path]:
            node[path[-1]] = _AUTO

    _keep_only_written_clipping(accelerator, config)
    is_guess = _guess_micro_batch(accelerator, config, loaders)
    if optimizer is None:
        _drop_training(config, module)
    elif isinstance(optimizer, torch.optim.Optimizer) and not (
        config.get(_SWAPS, True) and offload.can_use_cpu_adam(optimizer)
    ):
        offload.check_config(optimizer, config)
        config[_SWAPS] = False

    steps = accelerator.gradient_accumulation_steps
    try:
        with (
            left_to_framework(),
            overridden(plugin, deepspeed_config=config),
            overridden(plugin.hf_ds_config, config=config),
            # Accelerate's own makes Adam with L2 decay of nearly any optimizer.
            overridden(accelerate.accelerator, map_pytorch_optim_to_deepspeed=offload.cpu_adam_for),
        ):
            yield config
    finally:
        accelerator.deepspeed_config = shared
        if training_arguments.of(accelerator) is not None:
            accelerator.gradient_accumulation_steps = steps  # The Trainer divides the loss itself.

    values = {path: node[path[-1]] for path, node in _entries(config)}
    if module is not None:
        values.setdefault((_CLIPPING,), 1.0)
    for path, node in _entries(shared):
        guessed = is_guess and path[0] in (_MICRO_BATCH, _BATCH)
        if node[path[-1]] == _AUTO and path in values and not guessed:
            node[path[-1]] = values[path]
            if path[0] in _FILLED_PER_ENGINE:
                filled[path] = values[path]


def is_model_parallel(accelerator: Any) -> bool:
    """Whether its engines will have sequence, expert or tensor parallelism."""
    config = accelerator.deepspeed_plugin.deepspeed_config
    return bool(
        getattr(getattr(accelerator, "parallelism_config", None), "sp_size", 1) > 1
        or config.get("expert_parallel", {}).get("enabled")
        or config.get("tensor_parallel", {}).get("autotp_size", 0) > 1
    )


def forget_unwritten_clipping(accelerator: Any, config: Config) -> None:
    """Drop a default `gradient_clipping` from the config of an engine that stock has prepared.

    Only the plugin still knows that its 1.0 was "auto".
    """
    if config.get(_CLIPPING) == 1.0 and accelerator.deepspeed_plugin.gradient_clipping == _AUTO:
        del config[_CLIPPING]


def _entries(config: Config, prefix: Path = ()) -> Iterator[tuple[Path, Config]]:
    """The path of each value, and the dict that holds it."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _entries(value, (*prefix, key))
        else:
            yield (*prefix, key), config


def _keep_only_written_clipping(accelerator: Any, config: Config) -> None:
    if config.get(_CLIPPING) == _AUTO or training_arguments.has_filled_clipping(accelerator):
        config.pop(_CLIPPING, None)


def _settle_accumulation(accelerator: Any, config: Config) -> None:
    """Put the Accelerator's accumulation steps in the config, since they count, as on DDP.

    Where it has none, Accelerate takes the config's.
    """
    steps, configured = accelerator.gradient_accumulation_steps, config.get(_STEPS)
    if steps == 1 or configured in (steps, _AUTO):
        return
    if configured != 1 and accelerator.is_main_process:  # Accelerate writes 1 where the config has nothing.
        _log.warning(
            "dsdecouple: gradient_accumulation_steps is %s in the DeepSpeed config and %s on the "
            "Accelerator. The Accelerator's applies, as on DDP.",
            configured,
            steps,
        )
    config[_STEPS] = steps
    if _BATCH in config:
        config[_BATCH] = _AUTO
        config.setdefault(_MICRO_BATCH, _AUTO)


def _guess_micro_batch(accelerator: Any, config: Config, loaders: Sequence[DataLoader[Any]]) -> bool:
    """Guess a micro-batch size where Accelerate would find none, and return whether that was needed.

    DeepSpeed only counts samples with it.
    """
    if config.get(_MICRO_BATCH) != _AUTO or (loaders and all(loader.batch_size for loader in loaders)):
        return False
    if isinstance(config.get(_BATCH), int):
        del config[_MICRO_BATCH]
    else:
        sizes = (_batch_size(loader) for loader in [*loaders, *accelerator._dataloaders])
        config[_MICRO_BATCH] = next(filter(None, sizes), 1)
    return True


def _batch_size(loader: Any) -> int | None:
    size: int | None = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return size


def _drop_training(config: Config, module: nn.Module | None) -> None:
    config.pop("optimizer", None)
    config.pop("scheduler", None)
    # With no optimizer, only ZeRO-3 has anything to partition, and only if there are parameters.
    is_empty = module is not None and not list(module.parameters())
    if config["zero_optimization"].get("stage") != 3 or is_empty:
        config["zero_optimization"] = {"stage": 0}
