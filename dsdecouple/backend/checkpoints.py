"""What DeepSpeed does as it saves and loads. Importing this does not import DeepSpeed."""

import inspect
from collections.abc import Collection, Container, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from dsdecouple.backend.lifetime import has_wrapper
from dsdecouple.backend.params import forget_second_copies, has_partition, trainable_only
from dsdecouple.requirements import uses

uses("engine", "_commit_decoupled_checkpoint _copy_recovery_script _write_latest_tag>=0.20.2")


def saving_untrained(
    engine: Any, trained: Collection[Tensor], *, excludes_frozen: bool
) -> AbstractContextManager[None]:
    """ZeRO-3 would lose parameters that are neither frozen nor in an optimizer. It saves them as frozen."""
    trainable = set(trained)
    if excludes_frozen or not engine.zero_optimization_partition_weights():
        trainable.update(param for param in engine.module.parameters() if param.requires_grad)
    return trainable_only(engine.module, trainable)


def restore_untrained(engine: Any, trained: Container[Tensor], loaded: Mapping[str, Any]) -> None:
    """After DeepSpeed's load, which restores only those of them that are frozen now."""
    fragments = loaded.get("frozen_param_fragments") or {}
    untrained = {
        name: param
        for name, param in engine.module.named_parameters()
        if name in fragments and has_partition(param) and param.requires_grad and param not in trained
    }
    if untrained:
        engine.empty_partition_cache()
    for name, param in untrained.items():
        param.ds_tensor.data.copy_(fragments[name])
    forget_second_copies(untrained.values())


def own_state_dict(wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """From the arguments of a wrapper's `load_state_dict()`: this rank's, and whether moments are loaded."""
    given = inspect.signature(type(wrapper).load_state_dict).bind(wrapper, *args, **kwargs).arguments
    takes_states, by_rank = given.get("load_optimizer_states", True), given.get("state_dict_list")
    if by_rank is None:
        return given.get("state_dict"), takes_states
    rank = dist.get_rank(wrapper.dp_process_group)
    is_there = rank in by_rank if isinstance(by_rank, Mapping) else rank < len(by_rank)
    return by_rank[rank] if is_there else None, takes_states


def refresh_masters(engines: Iterable[Any]) -> None:
    """After weights were loaded past the engines, whose next update would bring the old ones back."""
    for engine in filter(has_wrapper, engines):
        engine.optimizer.refresh_fp32_params()


def master_groups(engine: Any) -> list[list[Tensor]]:
    """On ZeRO-0 in 16 bits, the order of the master weights, which DeepSpeed does not save."""
    return (
        list(engine.optimizer.fp16_groups) if has_wrapper(engine) and not engine.zero_optimization() else []
    )


def small_writes(engine: Any) -> list[tuple[object, str]]:
    """The methods by which DeepSpeed writes without torch. Not every release has each."""
    methods = [
        (engine, "_copy_recovery_script"),
        (engine, "_write_latest_tag"),
        (engine.checkpoint_engine, "makedirs"),
    ]
    return [(owner, name) for owner, name in methods if hasattr(owner, name)]


def writes_in_background(engine: Any) -> bool:
    """DeepSpeed's decoupled writer goes on until the next update."""
    return engine.checkpoint_engine is not None and bool(engine.checkpoint_engine.is_decoupled())


def wait_for_background_writer(engine: Any) -> None:
    if writes_in_background(engine):
        engine._commit_decoupled_checkpoint()
