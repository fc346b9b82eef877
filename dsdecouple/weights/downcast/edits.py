"""Edits of a `Downcast` tensor. They are computed in its given dtype, and then rounded."""

import functools
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from dsdecouple.backend.params import RECORD, full_shape, unwatched
from dsdecouple.weights.aliases import Alias
from dsdecouple.weights.downcast.arguments import Kwargs, call_on, name_of
from dsdecouple.weights.downcast.remainders import Remainder
from dsdecouple.weights.downcast.tensor import IS_COPY, VIEWED, is_partitioned, upcast
from dsdecouple.weights.downcast.upcast import upcast_alias


def edit(targets: dict[int, Any], func: Any, args: Any, kwargs: Kwargs) -> Any:
    """Run a function that writes to these tensors, which are given by their `id`."""
    name = name_of(func)
    if name == "__setitem__" and not isinstance(args[1], slice | EllipsisType):  # It may set one row of many.
        value = args[2].to(args[0].dtype) if isinstance(args[2], Tensor) else args[2]
        with unwatched():
            return func(*args[:2], value)
    with unwatched(), torch.no_grad():
        copies = {key: _upcast_for_edit(target, name) for key, target in targets.items()}
    result = call_on(
        lambda each: copies[id(each)] if id(each) in copies else upcast(each), func, args, kwargs
    )
    with unwatched(), torch.no_grad():
        for key, target in targets.items():
            if not isinstance(exact := copies[key], Alias):
                _note_edit(target, exact, name)
                target.copy_(exact)
    given = {id(copies[key]): target for key, target in targets.items()}
    is_several = isinstance(result, list | tuple)
    return [given.get(id(each), each) for each in result] if is_several else given.get(id(result), result)


def _upcast_for_edit(target: Any, name: str) -> Any:
    if not is_partitioned(target):
        return target.to(target.given_dtype, copy=True).requires_grad_(target.requires_grad)
    remainder = Remainder.of(param := vars(target)[VIEWED])
    is_kept = remainder is not None and target.source is vars(param)[RECORD]
    on_edit = functools.partial(remainder.note, name) if remainder and is_kept else None
    return upcast_alias(target, target.given_dtype, on_edit)


def _note_edit(target: Tensor, exact: Tensor, name: str) -> None:
    """Keep what the rounding cuts off, for an edit of consecutive elements of a trained weight."""
    param = vars(target).get(VIEWED, target)
    if (remainder := Remainder.of(param)) is None:
        return
    if isinstance(target, Alias):
        start = target.start if target.source is vars(param)[RECORD] else -1
    else:
        start = (target.data_ptr() - param.data_ptr()) // target.itemsize
    shape = full_shape(param)
    is_laid_out_alike = isinstance(target, Alias) or target.stride() == param.stride()
    is_all = is_laid_out_alike and (start, target.shape) == (0, shape)
    if (is_all or (target.is_contiguous() and param.is_contiguous())) and 0 <= start < shape.numel():
        remainder.note(name, start, target, exact)


def assign(func: Any, args: Any, _kwargs: Kwargs) -> None:
    """Do what `param.data = value` does, but have a weight go on storing 16 bits."""
    target, value = args
    with unwatched(), torch.no_grad():
        if VIEWED in vars(target) or IS_COPY in vars(target):  # It has only had a weight's values.
            vars(target).pop(VIEWED, None)
            vars(target).pop(IS_COPY, None)
            target.__class__ = target.own_class
        elif isinstance(value, Tensor):
            if value.shape == target.shape:
                _note_edit(target, value, "copy_")
            if value.dtype == target.given_dtype and value.itemsize > 2:
                value = value.to(target.dtype)
        func(target, value)
