"""Checks of what the user passes. Each error names the argument."""

import math
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import TypeAlias

import torch
from torch import Tensor

from dsdecouple.state import EngineState

Tensors: TypeAlias = Tensor | torch.nn.Module | Iterable[Tensor | torch.nn.Module]
"""A tensor, a module, an engine, or any iterable of these."""


def number(name: str, value: object) -> float:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number or a one-element tensor, not {value!r}.")
    if math.isnan(value):
        raise ValueError(f"{name} must be a number, not NaN.")
    return float(value)


def flag(name: str, value: object) -> bool:
    scalar = getattr(value, "ndim", None) == 0 or (isinstance(value, Tensor) and value.numel() == 1)
    if not (value is None or isinstance(value, int) or scalar):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def norm_type(value: object) -> float:
    order = math.inf if isinstance(value, str) and value == "inf" else number("norm_type", value)
    if order <= 0:
        raise ValueError(f"norm_type must be above 0, or inf, not {order}.")
    return order


def tensors(name: str, value: object) -> Iterator[tuple[Tensor, bool]]:
    """Each tensor in `value`, and whether it was listed itself and not as part of a module."""
    if isinstance(value, Tensor):
        yield value, True
    elif isinstance(value, torch.nn.Module):
        yield from ((param, False) for param in value.parameters())
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors(name, item)
    else:
        raise TypeError(
            f"{name} must be a tensor, a module, an engine or an iterable of these, "
            f"but has an object of type {type(value).__name__} in it."
        )


def parameters(state: EngineState, params: Tensors | None, name: str = "params") -> list[Tensor]:
    """Parameters of this engine's model, trained or not. None stands for all."""
    if params is None:
        return list(state.engine.module.parameters())
    listed = [tensor for tensor, _ in tensors(name, params)]
    if not listed:
        raise ValueError(f"{name} is empty. If it is a generator, it may have been used up already.")
    for tensor in listed:
        if id(tensor) not in state.trained and tensor not in state.engine.param_names:
            raise ValueError(
                f"{name} has a tensor that is not a parameter of this engine's model. "
                "dsdecouple.engine_of(param) gives the engine that trains a parameter."
            )
    return listed


def selection(state: EngineState, params: Tensors | None, name: str = "params") -> set[int] | None:
    """The indices of the trained parameters among `params`, or None for all of them."""
    if params is None:
        return None
    index_of = state.store.index_of
    indices = {index_of[id(tensor)] for tensor in parameters(state, params, name) if id(tensor) in index_of}
    return None if indices.issuperset(range(len(index_of))) else indices
