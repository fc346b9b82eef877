"""Patches the `WeightAveraging` callback, which reads and writes whole weights and edits the checkpoint's."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch.optim.swa_utils import AveragedModel

from dsdecouple.activation.patches import Patch, methods
from dsdecouple.integrations.core import state_dicts
from dsdecouple.integrations.core.buckets import buckets
from dsdecouple.integrations.lightning.assembly import Assembly, assembly_training
from dsdecouple.overrides import overridden

CURRENT = "current_model_state"
AVERAGED = "dsdecouple_averaged_weights"


def patches(package: str) -> list[Patch]:
    return methods(
        f"{package}.callbacks.weight_averaging",
        "WeightAveraging",
        on_train_batch_end=_update,
        on_train_epoch_end=_update,
        _swap_models=_exchange,
        _copy_average_to_current=_exchange,
        on_load_checkpoint=_load,
    )


def for_saving(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint with the averaged weights under a key of their own.

    The callback has put the average under "state_dict", in whose place the engines save their own.
    """
    if CURRENT not in checkpoint:
        return checkpoint
    return {**checkpoint, AVERAGED: checkpoint["state_dict"], CURRENT: {}}


def has_average(state: Mapping[str, Any]) -> bool:
    return AVERAGED in state


def restored(state: dict[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Put a loaded state back as the callback wrote it.

    `current` is empty where the engines have loaded those weights.
    """
    if has_average(state):
        state.update({"state_dict": state.pop(AVERAGED), CURRENT: current})
    return state


def _update(stock: Any, callback: Any, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
    average, assembly = callback._average_model, assembly_training(pl_module)
    if average is None or assembly is None:
        stock(trainer, pl_module, *args, **kwargs)
        return
    # Not around the whole hook, which mostly decides that no update is due.
    update = partial(_update_parameters, average.update_parameters, average, assembly)
    with overridden(average, update_parameters=update):
        stock(trainer, pl_module, *args, **kwargs)


def _update_parameters(stock: Any, average: Any, assembly: Assembly, pl_module: Any) -> None:
    if type(average) is not AveragedModel or average.multi_avg_fn is not None:
        with assembly.front.keep_gathered():  # The user's code may count on one call for the whole model.
            stock(pl_module)
        return
    count = average.n_averaged.clone()

    def update() -> None:
        average.n_averaged.copy_(count)
        stock(pl_module)

    _in_buckets(assembly, average, update)


def _exchange(stock: Any, callback: Any, pl_module: Any) -> None:
    if (assembly := assembly_training(pl_module)) is None:
        stock(pl_module)
    else:
        _in_buckets(assembly, callback._average_model, partial(stock, pl_module))


def _in_buckets(assembly: Assembly, average: Any, work: Callable[[], None]) -> None:
    """Run `work` on the module and its average, one gathered bucket at a time, the last with the buffers."""
    module = assembly.module
    twins: dict[Any, Any] = dict(zip(module.parameters(), average.module.parameters(), strict=False))
    parts = list(buckets(twins))
    if len(parts) < 2 or not assembly.front.zero_optimization_partition_weights():
        with assembly.front.keep_gathered():
            work()
        return
    for bucket in parts:
        averaged = [twins[param] for param in bucket]
        hidden = {} if bucket is parts[-1] else {"buffers": list}
        with (
            assembly.front.keep_gathered(bucket),
            overridden(module, parameters=bucket.copy, **hidden),
            overridden(average.module, parameters=averaged.copy, **hidden),
            overridden(average, parameters=averaged.copy),
        ):
            work()


def _load(stock: Any, _callback: Any, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
    if assembly_training(pl_module) is None:
        stock(trainer, pl_module, checkpoint)
        return
    current: dict[str, Any] = {}
    with overridden(pl_module, load_state_dict=current.update):  # Torch's cannot load partitioned weights.
        stock(trainer, pl_module, checkpoint)
    if current:
        state_dicts.load(pl_module, current)
