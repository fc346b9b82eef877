"""Hides wholly frozen parameter groups from the wrappers that flatten each group, and fail on those.

The optimizer keeps every group in its place, for the program and its scheduler.
"""

import functools
import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dsdecouple.backend.params import full_shape
from dsdecouple.overrides import Stock, intercept

SHOWN = "_dsdecouple_shown_groups"
_FOR_THE_PROGRAM = re.compile("__init__|_?[gs]et_(lr|param_groups)")
_THROUGH_THE_OPTIMIZER = {"state_dict", "load_state_dict", "step"}
_FLATTENING = {"BF16_Optimizer", "DeepSpeedZeroOptimizer", "FP16_Optimizer"}


def new_wrapper(stock: Stock, wrapper: Any, init_optimizer: Any, *args: Any, **kwargs: Any) -> None:
    groups = init_optimizer.param_groups
    shown = [
        position
        for position, group in enumerate(groups)
        if any(param.requires_grad and full_shape(param).numel() for param in group["params"])
    ]
    if len(shown) in (0, len(groups)):
        stock(init_optimizer, *args, **kwargs)
        return
    with _showing(init_optimizer, shown):
        stock(init_optimizer, *args, **kwargs)
    if wrapper.optimizer is not init_optimizer:  # ZeRO has built an Adagrad anew.
        made = dict(zip(shown, wrapper.optimizer.param_groups, strict=False))
        wrapper.optimizer.param_groups = [made.get(at, group) for at, group in enumerate(groups)]
    _show_only(wrapper, shown)


def hide_later_groups(wrapper: Any, count: int) -> None:
    """Keep a wrapper of this many groups from any that its optimizer has been given since."""
    is_needed = type(wrapper).__name__ in _FLATTENING and len(wrapper.param_groups) > count
    if is_needed and not vars(wrapper).get(SHOWN):
        _show_only(wrapper, range(count))


def show_all(wrapper: Any) -> None:
    """Stop hiding groups from a wrapper that is about to be constructed again."""
    if SHOWN in vars(wrapper):
        vars(wrapper)[SHOWN] = None


def shown_groups(wrapper: Any) -> Sequence[int]:
    """The position in the optimizer of each group that the wrapper knows."""
    return vars(wrapper).get(SHOWN) or range(len(wrapper.optimizer.param_groups))


def hidden_groups(wrapper: Any) -> dict[int, dict[str, Any]]:
    """The other groups, by position."""
    shown = shown_groups(wrapper)
    return {at: group for at, group in enumerate(wrapper.optimizer.param_groups) if at not in shown}


def _show_only(wrapper: Any, shown: Sequence[int]) -> None:
    cls: type = type(wrapper)
    for name in () if SHOWN in vars(wrapper) else _methods_using_groups(cls):
        intercept(wrapper, name, functools.partial(_call, wrapper))
    vars(wrapper)[SHOWN] = shown


def _call(wrapper: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    with _showing(wrapper.optimizer, shown_groups(wrapper)):
        return stock(*args, **kwargs)


@functools.cache
def _methods_using_groups(cls: type) -> set[str]:
    methods = inspect.getmembers(cls, inspect.isfunction)
    using = {name for name, method in methods if "param_groups" in inspect.unwrap(method).__code__.co_names}
    return {name for name in using | _THROUGH_THE_OPTIMIZER if not _FOR_THE_PROGRAM.fullmatch(name)}


@contextmanager
def _showing(optimizer: Any, positions: Sequence[int]) -> Iterator[None]:
    groups = optimizer.param_groups
    if len(groups) <= len(positions):  # As within another of the wrapper's methods.
        yield
        return
    optimizer.param_groups = [groups[position] for position in positions]
    try:
        yield
        for position, group in zip(positions, optimizer.param_groups, strict=True):  # A load replaces them.
            groups[position] = group
    finally:
        optimizer.param_groups = groups
