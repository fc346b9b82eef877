"""Parameters that are neither frozen nor in an optimizer, which ZeRO-3's checkpoints would lose."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def saving(
    engine: DeepSpeedEngine, trained: Collection[Tensor], *, excludes_frozen: bool
) -> AbstractContextManager[None]:
    """Within this, DeepSpeed saves them as frozen ones."""
    trainable = set(trained)
    if excludes_frozen or not engine.zero_optimization_partition_weights():
        trainable.update(param for param in engine.module.parameters() if param.requires_grad)
    return trainable_only(engine.module, trainable)


def restore(engine: DeepSpeedEngine, trained: Container[Tensor], loaded: Mapping[str, Any]) -> None:
    """After DeepSpeed's load, which takes only frozen parameters from what `saving` had it write."""
    from dsdecouple.gradients.wholes import forget_second_copies

    fragments = loaded.get("frozen_param_fragments") or {}
    unowned: dict[str, Any] = {
        name: param
        for name, param in engine.module.named_parameters()
        if name in fragments and hasattr(param, "ds_tensor") and param.requires_grad and param not in trained
    }
    if unowned:
        engine.empty_partition_cache()
    for name, param in unowned.items():
        param.ds_tensor.data.copy_(fragments[name])
    forget_second_copies(unowned.values())


@contextmanager
def trainable_only(module: nn.Module, params: Container[Tensor]) -> Iterator[None]:
    """DeepSpeed's checkpoints go by `requires_grad`, which a toggled optimizer or the loop has changed."""
    flipped = [param for param in module.parameters() if param.requires_grad != (param in params)]
    for param in flipped:
        param.requires_grad = not param.requires_grad
    try:
        yield
    finally:
        for param in flipped:
            param.requires_grad = not param.requires_grad
