"""Finds and replaces the `Downcast` tensors in a call of one of torch's functions."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dsdecouple.backend.params import unwatched
from dsdecouple.weights.downcast.tensor import Downcast

Kwargs = dict[str, Any]


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    is_property = name in ("__get__", "__set__")
    return str(getattr(func.__self__, "__name__", "") if is_property else name.partition(".")[0])


def writes(kwargs: Kwargs) -> bool:
    return bool(kwargs.get("inplace")) or kwargs.get("out") is not None


def targets_of(args: Any, kwargs: Kwargs) -> list[Any]:
    written = [*args, *kwargs.values()][0] if kwargs.get("out") is None else kwargs["out"]
    return [each for each in _tensors(written) if isinstance(each, Downcast)]


def source_of(args: Any, kwargs: Kwargs) -> Any:
    """The first tensor that holds no indices."""
    with unwatched():
        return next(each for each in _tensors([args, *kwargs.values()]) if each.is_floating_point())


def others_are_as_stored(args: Any, kwargs: Kwargs) -> bool:
    floats = [each for each in _tensors([args, *kwargs.values()]) if each.is_floating_point()]
    stored = {each.dtype for each in floats if isinstance(each, Downcast)}
    return {each.dtype for each in floats if not isinstance(each, Downcast)} == stored


def mapped(replace: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Downcast):
        return replace(value)
    if isinstance(value, (list, tuple)) and not isinstance(value, torch.Size):
        return (list if isinstance(value, list) else tuple)([mapped(replace, each) for each in value])
    return value


def call_on(replace: Callable[[Any], Any], func: Any, args: Any, kwargs: Kwargs) -> Any:
    return func(*mapped(replace, args), **{key: mapped(replace, value) for key, value in kwargs.items()})


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for each in value:
            yield from _tensors(each)
