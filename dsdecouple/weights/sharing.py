"""Tensors that would share memory with a partitioned weight in PyTorch, as after `other.data = weight.data`.

Here they get a copy. That is right until the weight changes, so from then on their values are refused.
"""

from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from dsdecouple.backend.compiler import eager
from dsdecouple.backend.params import native_data, unwatched
from dsdecouple.errors import UnsupportedError
from dsdecouple.weights.parameters import reads_no_values, subclass

_MISSED = "_dsdecouple_missed_change"


class _Missed(NamedTuple):
    weight: str
    own_class: type


class _Outdated:
    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})


@eager
def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if getattr(func, "__name__", "") == "copy_":
        renew(args[0])
    for each in () if reads_no_values(func) else tree_leaves((args, kwargs)):
        if isinstance(each, _Outdated):
            raise missed_change(vars(each)[_MISSED].weight)
    with unwatched():
        return func(*args, **kwargs)


def address_of(tensor: Tensor) -> int:
    """What tells whether a plain tensor still has the data that it was given."""
    with unwatched():
        return int(native_data.__get__(tensor).data_ptr())


def outdate(tensor: Tensor, weight: str) -> None:
    if not isinstance(tensor, _Outdated):
        vars(tensor)[_MISSED] = _Missed(weight, type(tensor))
        tensor.__class__ = subclass(_Outdated, type(tensor))


def renew(tensor: Tensor) -> None:
    if isinstance(tensor, _Outdated):
        tensor.__class__ = vars(tensor).pop(_MISSED).own_class


def missed_change(weight: str) -> UnsupportedError:
    return UnsupportedError(
        f"This tensor shares its .data with {weight}, which has changed since, and ZeRO-3 cannot share a "
        "partitioned weight's memory. Assign a .clone() for a copy, or use the same nn.Parameter for a tie."
    )
