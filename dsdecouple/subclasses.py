"""Takes apart and copies tensor subclasses that wrap other tensors, such as torchao's 8-bit moments.

They support few operations.
"""

import copy
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only


class _Wrapper(NamedTuple):
    cls: Any
    inner: dict[str, Any]
    layout: Any
    """The context, shape and stride that it takes to rebuild the subclass."""


def flatten_subclasses(value: Any) -> Any:
    """The same nest of containers, with the plain tensors of each wrapper in its place."""

    def take_apart(tensor: Any) -> Any:
        if not is_traceable_wrapper_subclass(tensor):
            return tensor
        names, context = tensor.__tensor_flatten__()
        inner = {name: flatten_subclasses(getattr(tensor, name)) for name in names}
        return _Wrapper(type(tensor), inner, (context, tensor.shape, tensor.stride()))

    return tree_map_only(Tensor, take_apart, value)


def unflatten_subclasses(value: Any) -> Any:
    def rebuild(each: Any) -> Any:
        if not isinstance(each, _Wrapper):
            return each
        return each.cls.__tensor_unflatten__(unflatten_subclasses(each.inner), *each.layout)

    return tree_map(rebuild, value, is_leaf=lambda each: isinstance(each, _Wrapper))


def deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """Deep-copy a value that may hold wrapper subclasses. `copy.deepcopy` needs them to have `clone()`."""
    wrappers = (each for each in tree_leaves(value) if is_traceable_wrapper_subclass(each))
    copies = {
        id(each): unflatten_subclasses(copy.deepcopy(flatten_subclasses(each)))
        for each in wrappers
        if id(each) not in memo
    }
    return copy.deepcopy(value, memo | copies)
