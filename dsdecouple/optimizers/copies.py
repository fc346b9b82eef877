"""A copy of an optimizer that can take steps with no effect on the original."""

import copy
import gc
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterator
from ctypes import CDLL
from enum import Enum
from logging import Logger
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dsdecouple.optimizers.groups import Groups, nested
from dsdecouple.optimizers.states import has_stepped
from dsdecouple.overrides import do_nothing

SHARED = (nn.Parameter, nn.Module, type, FunctionType, ModuleType, CDLL, Enum, Logger)
"""The types that a copy shares with the original: the model, and code."""


def copy_of(groups: Groups, shapes: Container[torch.Size], shrink: Callable[[Tensor], Tensor]) -> Groups:
    """Copy an optimizer, with the model's own parameters and no hooks. Tensors of these shapes are shrunk."""
    optimizers = nested(groups.optimizer)
    memo: dict[int, Any] = {id(each): _blank(type(each)) for each in optimizers}
    params = [param for own in groups.params for param in own]
    memo.update((id(param), param) for param in params)
    kept = []
    for each in optimizers:
        attributes: dict[str, Any] = {}
        for name, value in vars(each).items():
            if name.startswith("_optimizer_") and name.endswith("_hooks"):
                attributes[name] = OrderedDict()
            elif not (callable(value) and hasattr(type(each), name)):  # Such as a scheduler's step().
                attributes[name] = value
        if "state" in attributes:
            state = {key: own for key, own in each.state.items() if id(key) in memo and not has_stepped(own)}
            memo.setdefault(id(each.state), defaultdict(dict))
            kept.append((each.state, state))
        kept.append((each, attributes))
    for group in groups.optimizer.param_groups:
        memo[id(group["params"])] = []  # Not the master weights.
    for value in _reachable([contents for _, contents in kept], memo):
        if any(each is held for held in _closure_of(value) for each in optimizers):
            raise TypeError(f"its {value.__qualname__} holds the optimizer itself")
        if isinstance(value, SHARED):
            memo[id(value)] = value
        elif isinstance(value, Tensor) and value.shape in shapes:
            memo[id(value)] = shrink(value)
    for original, contents in kept:
        target = memo[id(original)]
        (target if isinstance(target, dict) else vars(target)).update(copy.deepcopy(contents, memo))
    return Groups(memo[id(groups.optimizer)], groups.params)


def _blank(cls: type) -> object:
    """An empty instance with no finalizer, which would free what compiled code keeps for the original."""
    if hasattr(cls, "__del__"):
        cls = type(cls.__name__, (cls,), {"__del__": do_nothing, "__module__": cls.__module__})
    return object.__new__(cls)


def _closure_of(value: object) -> list[object]:
    return [cell.cell_contents for cell in value.__closure__ or ()] if isinstance(value, FunctionType) else []


def _reachable(root: object, known: Container[int]) -> Iterator[Any]:
    """What `deepcopy` would come to, but for numbers and strings. It does not look into tensors."""
    seen, waiting = set(), [root]
    while waiting:
        value = waiting.pop()
        if type(value) not in (bool, int, float, str) and id(value) not in seen and id(value) not in known:
            seen.add(id(value))
            yield value
            if not isinstance(value, (Tensor, *SHARED)):
                waiting += gc.get_referents(value)
