"""State dicts of modules whose parameters ZeRO-3 may have partitioned."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dsdecouple import activation
from dsdecouple.backend.checkpoint_files import copied, is_lazy, materialized
from dsdecouple.backend.params import full_shape, has_partition, write_full
from dsdecouple.callers import is_deepspeeds_call
from dsdecouple.errors import DecoupleError, UnsupportedError
from dsdecouple.integrations.core.mapped_weights import keeping_no_file

_CHECKED = "_dsdecouple_checks_loads"


def load(module: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load these entries of the state dict, which may be mapped or lazy, one parameter at a time."""
    own = module.state_dict(keep_vars=True)
    others = OrderedDict()
    for name, value in weights.items():
        param = own.get(name)
        if param is not None and has_partition(param):
            write_full(param, materialized(value))
        elif isinstance(param, nn.Parameter) and is_lazy(value):
            with torch.no_grad():
                others[name] = param.copy_(materialized(value)).detach()  # For the module's hooks.
        else:
            others[name] = materialized(value)
    # Without its modules' versions, torch takes a state dict for an old one and migrates it.
    vars(others)["_metadata"] = getattr(weights, "_metadata", getattr(own, "_metadata", None))
    with keeping_no_file(module):
        module.load_state_dict(copied(others, but=[None]), strict=False)


def on_host(module: nn.Module) -> dict[str, Any]:
    """A copy of a module's state dict on the CPU."""
    state = module.state_dict()
    state.update({key: each.to("cpu", copy=True) for key, each in state.items() if isinstance(each, Tensor)})
    return state


def check_fit(module: nn.Module, shapes: Mapping[str, list[int] | None], *, strict: bool) -> None:
    """Raise what `load_state_dict` would, but before anything has changed."""
    own = module.state_dict(keep_vars=True)
    faults = [
        f"{name} has the shape {shape} there and {list(full_shape(own[name]))} here"
        for name, shape in shapes.items()
        if isinstance(own.get(name), nn.Parameter) and shape != list(full_shape(own[name]))
    ]
    if strict:
        faults += [f"it lacks {name}" for name in own if name not in shapes]
        faults += [f"the model lacks {name}" for name in shapes if name not in own]
    if faults:
        raise DecoupleError(
            f"The checkpoint does not fit {type(module).__name__}: {'; '.join(faults)}. Nothing has been "
            "loaded. Use the model that saved it, or load without strictness to pass over missing names."
        )


def shapes_of(weights: Mapping[str, Any]) -> dict[str, list[int] | None]:
    return {name: list(value.shape) if hasattr(value, "shape") else None for name, value in weights.items()}


def refuse_empty_parameters(engine: Any) -> None:
    """Make `load_state_dict()` refuse the empty tensors of a partitioned model.

    On ZeRO-3, `target.load_state_dict(online.state_dict())` would copy nothing, with no error.
    """
    if engine.zero_optimization_partition_weights():
        for module in engine.modules():
            if not vars(module).get(_CHECKED):
                module.register_load_state_dict_pre_hook(_check_none_empty)
                vars(module)[_CHECKED] = True


def _check_none_empty(module: nn.Module, state_dict: Mapping[str, Any], prefix: str, *_: object) -> None:
    if prefix or not activation.is_integrating():
        return
    if is_deepspeeds_call():  # It loads the partitions in another way.
        return
    for name, param in module.named_parameters():
        value = state_dict.get(name)
        if (
            has_partition(param)
            and full_shape(param).numel()
            and isinstance(value, Tensor)
            and not value.numel()
        ):
            raise UnsupportedError(
                f"{name} is empty in this state dict, because ZeRO-3 had it partitioned. Call state_dict() "
                "and load_state_dict() inside engine.keep_gathered(), of each engine that they touch."
            )
