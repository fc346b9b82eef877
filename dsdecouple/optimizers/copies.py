"""A copy of an optimizer that can take steps with no effect on the original."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from dsdecouple.optimizers.groups import Groups, nested
from dsdecouple.optimizers.states import has_stepped


def copy_of(groups: Groups, shapes: Container[torch.Size], shrink: Callable[[Tensor], Tensor]) -> Groups:
    """It has the model's own parameters and no hooks. Tensors of these shapes are shrunk."""
    optimizers = nested(groups.optimizer)
    memo: dict[int, Any] = {id(each): object.__new__(type(each)) for each in optimizers}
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
        if isinstance(value, nn.Module | nn.Parameter):
            memo[id(value)] = value
        elif isinstance(value, Tensor) and value.shape in shapes:
            memo[id(value)] = shrink(value)
        elif any(each is held for held in _closure_of(value) for each in optimizers):
            raise TypeError(f"its {value.__qualname__} holds the optimizer itself")
    for original, contents in kept:
        target = memo[id(original)]
        (target if isinstance(target, dict) else vars(target)).update(copy.deepcopy(contents, memo))
    return Groups(memo[id(groups.optimizer)], groups.params)


def _closure_of(value: object) -> list[object]:
    return [cell.cell_contents for cell in value.__closure__ or ()] if isinstance(value, FunctionType) else []


def _reachable(value: object, known: Mapping[int, object]) -> Iterator[Any]:
    if id(value) in known:
        return
    yield value
    if isinstance(value, dict | list | tuple | set):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _reachable(item, known)
