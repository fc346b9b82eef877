"""`optimizer.state`: where its tensors go, and a warning for code that looks there in vain."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dsdecouple.subclasses import flatten_subclasses, unflatten_subclasses

State = dict[str, Any]
"""The optimizer state of one tensor."""


def has_stepped(state: object) -> bool:
    """Whether a tensor's state shows a step. Some optimizers fill in a state when they are made."""
    if not isinstance(state, Mapping):
        return False
    return bool(state["step"]) if "step" in state else any(map(torch.is_tensor, state.values()))


def placed(state: Mapping[str, Any], device: torch.device, group: Mapping[str, Any]) -> State:
    """Copy a state to the devices where `load_state_dict()` would put it."""
    counts_on_host = not (group.get("fused") or group.get("capturable"))

    def place(value: Any, key: str) -> Any:
        if isinstance(value, Tensor):
            target = "cpu" if key == "step" and counts_on_host else device
            parts = tree_map_only(
                Tensor, lambda each: each.detach().to(target, copy=True), flatten_subclasses(value)
            )
            return unflatten_subclasses(parts)
        if type(value) in (list, tuple):
            return type(value)(place(item, key) for item in value)
        return {name: place(item, name) for name, item in value.items()} if type(value) is dict else value

    return {key: place(value, key) for key, value in state.items()}


class WatchedState(defaultdict[Any, State]):
    """An `optimizer.state` that calls `on_use(key)` before each use, with None for a look at all keys.

    A refused key is not stored.
    """

    def __init__(self, contents: Mapping[Any, State], on_use: Callable[[object], bool]) -> None:
        super().__init__(dict, contents)
        self.on_use = on_use

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(dict.items(self))

    def copy(self) -> Any:
        return defaultdict(dict, dict.items(self))

    __copy__ = copy

    def __setitem__(self, key: Any, value: State) -> None:
        if self.on_use(key):
            super().__setitem__(key, value)


class WatchedParams(list[Tensor]):
    """A group's parameters, which note that something has gone through them."""

    was_read = False

    def __iter__(self) -> Iterator[Tensor]:
        self.was_read = True
        return super().__iter__()

    def __getitem__(self, key: Any) -> Any:
        self.was_read = True
        return super().__getitem__(key)

    def __reduce__(self) -> Any:
        return list, (self.copy(),)


def _watch(name: str, *, has_key: bool) -> None:
    def method(self: WatchedState, *args: Any) -> Any:
        self.on_use(args[0] if has_key else None)
        return getattr(defaultdict, name)(self, *args)

    setattr(WatchedState, name, method)


for _name in ("__getitem__", "__delitem__", "__contains__", "get", "pop"):
    _watch(_name, has_key=True)
for _name in ("__iter__", "items", "keys", "values"):
    _watch(_name, has_key=False)
