"""State dicts of modules whose parameters ZeRO-3 may have partitioned."""

from collections import OrderedDict
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dsdecouple.backend.checkpoint_files import copied, is_lazy, materialized
from dsdecouple.backend.params import full_shape, has_partition, write_full
from dsdecouple.checkpoints.mapped_weights import keeping_no_file
from dsdecouple.errors import DecoupleError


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


def on_host(module: nn.Module, *, keep: bool = True, but: Container[Tensor] = frozenset()) -> dict[str, Any]:
    """A copy of a module's state dict on the CPU, `but` for some parameters. Tied weights stay tied.

    Partitioned weights are gathered one at a time. A rank that does not `keep` them only takes part in that.
    """
    state, copies = module.state_dict(), dict[int, Tensor]()
    for name, original in module.state_dict(keep_vars=True).items():
        if not isinstance(original, Tensor):
            continue
        if original in but:
            del state[name]
            continue
        if id(original) not in copies:
            entry = state[name]
            copies[id(original)] = (
                entry.to("cpu", entry.dtype, copy=True) if keep else entry.clone().new_empty(0)
            )
        state[name] = copies[id(original)]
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
