"""Reading and writing one whole parameter at any ZeRO stage, whether or not an engine has it yet."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from dsdecouple import activation
from dsdecouple.callers import calling_package
from dsdecouple.errors import UnsupportedError

_CHECKED = "_dsdecouple_checks_loads"


def read(param: Tensor, *, keep: bool) -> Tensor | None:
    """A copy on the CPU. Every rank calls this, and only those that `keep` it get one."""
    with _gathered(param, modifier_rank=None):
        return param.detach().to("cpu", copy=True) if keep else None


def write(param: Tensor, value: Tensor) -> None:
    with _gathered(param, modifier_rank=0), torch.no_grad():
        param.copy_(value)


def refuse_placeholders(engine: Any) -> None:
    """On ZeRO-3, `target.load_state_dict(online.state_dict())` would copy nothing, with no error."""
    if engine.zero_optimization_partition_weights():
        for module in engine.modules():
            if not vars(module).get(_CHECKED):
                module.register_load_state_dict_pre_hook(_check_is_whole)
                vars(module)[_CHECKED] = True


def _check_is_whole(module: nn.Module, state_dict: Mapping[str, Any], prefix: str, *_others: object) -> None:
    if prefix or not activation.is_integrating():
        return
    if calling_package(past={"torch"}) == "deepspeed":  # It loads the partitions in another way.
        return
    for name, param in module.named_parameters():
        value = state_dict.get(name)
        if getattr(param, "ds_numel", 0) and isinstance(value, Tensor) and not value.numel():
            raise UnsupportedError(
                f"{name} is empty in this state dict, because ZeRO-3 had it partitioned. Call state_dict() "
                "and load_state_dict() inside engine.keep_gathered(), of each engine that they touch."
            )


def _gathered(param: Tensor, modifier_rank: int | None) -> AbstractContextManager[None]:
    # Here, since a program that imports a framework may never import DeepSpeed.
    from deepspeed import zero

    from dsdecouple.gradients.partitioning import settle_prefetches_of

    settle_prefetches_of([param])
    gathered: AbstractContextManager[None] = zero.GatheredParameters(param, modifier_rank=modifier_rank)
    return gathered
