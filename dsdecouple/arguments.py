"""Checks of what the user passes. Each error names the argument."""

import math
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import TypeAlias

import torch
from torch import Tensor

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


def at_least_zero(name: str, value: object) -> float:
    if (checked := number(name, value)) < 0:
        raise ValueError(f"{name} must be 0 or more, not {checked}.")
    return checked


def max_norm(value: object) -> float:
    if (checked := number("max_norm", value)) == 0:
        raise ValueError(
            "max_norm is 0, which means no clipping in DeepSpeed and erases the gradient in torch. "
            "Pass float('inf') to measure only, or call zero_grad() to erase."
        )
    if checked < 0:
        raise ValueError(f"max_norm must be above 0, not {checked}.")
    return checked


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


def loss(value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"loss must be a tensor, not {type(value).__name__}.")
    if value.numel() != 1:
        raise ValueError(f"loss must have one element, not the shape {tuple(value.shape)}. Reduce it first.")
    if value.grad_fn is None:
        raise ValueError("loss has no graph. Compute it from the model, outside torch.no_grad().")
    return value
