"""Makes ZeRO-3's parameters real, with the patches that this takes on torch and DeepSpeed.

The patches are applied with the first such parameter, so that every other program goes without.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dsdecouple import rendezvous
from dsdecouple.activation.patches import Patch, Shadow, Wrap, apply_all
from dsdecouple.backend import patch_points as points
from dsdecouple.backend.params import RECORD, native_data, unwatched
from dsdecouple.overrides import Stock
from dsdecouple.requirements import uses
from dsdecouple.weights.aliases import Alias
from dsdecouple.weights.parameters import AtRest, InUse, Real, is_watching, stand_in
from dsdecouple.weights.partitioned import Weight, all_weights

uses("torch", "Tensor._base _functorch.utils.unwrap_dead_wrappers")

_waiting: weakref.WeakSet[Weight] = weakref.WeakSet()
"""Those that no stock loop trains. They become real with the next phase call of any engine."""
_groups_waiting: list[Any] = []
_applied: list[Patch] = []


def make_real(weights: Iterable[Weight], *, begins_setup: bool = False) -> None:
    for weight in weights:
        if not _applied:
            apply_all(PATCHES)
            _applied.extend(PATCHES)
        _waiting.discard(weight)
        weight.make_real(begins_setup=begins_setup)


def make_stock(weights: Iterable[Weight]) -> None:
    for weight in weights:
        weight.make_stock()


def let_wait(weights: Iterable[Weight]) -> None:
    for weight in (each for each in weights if not each.is_real):
        _waiting.add(weight)
        if weight.group not in _groups_waiting:
            _groups_waiting.append(weight.group)


def stop_waiting(weights: Iterable[Weight]) -> None:
    _waiting.difference_update(weights)


def make_waiting_real() -> None:
    if _groups_waiting:
        for group in filter(
            rendezvous.is_alive, _groups_waiting
        ):  # Its weights may be gone on some ranks only.
            rendezvous.of_group(group)
        _groups_waiting.clear()
        make_real([weight for weight in _waiting if rendezvous.is_alive(weight.group)])


def switch_off() -> None:
    real = [weight for weight in all_weights() if weight.is_real]
    make_stock(real)
    let_wait(real)
    while _applied:
        _applied.pop().remove()


# DeepSpeed's gathers and releases.


def _unwatched(stock: Stock, _instance: object, args: Any, kwargs: Any) -> Any:
    with unwatched():
        return stock(*args, **kwargs)


# What takes a tensor apart without asking its class.


def _plain(value: Any) -> Any:
    """A copy of a real parameter or an alias, for what would otherwise share its memory."""
    return value.detach().clone() if isinstance(value, Alias | AtRest) and is_watching() else value


def _get_data(tensor: Tensor) -> Any:
    if type(tensor) is Tensor:
        with torch._C.DisableTorchFunction():
            base: Any = tensor._base
        if base is not None and isinstance(base, InUse):  # As in `self.weight[0].data.zero_()`.
            alias = base.data
            if alias.layout_tensor.untyped_storage() is tensor.untyped_storage():
                return alias.viewed_as(native_data.__get__(tensor))
    return native_data.__get__(tensor)


def _set_data(tensor: Tensor, value: Any) -> None:
    native_data.__set__(tensor, value if type(value) is Tensor else _plain(value))


def _new_parameter(stock: Stock, _instance: object, args: Any, kwargs: Any) -> Any:
    def plain(value: Any) -> Any:
        return _plain(value.data if isinstance(value, Real) else value)

    return stock(*map(plain, args), **{key: plain(value) for key, value in kwargs.items()})


def _arguments_of_custom_function(stock: Stock, _instance: None, args: Any, _kwargs: Any) -> Any:
    """`Function.apply()` passes its arguments through this, also where it was bound before any patch."""
    given = stock(*args)
    for each in given:
        if isinstance(each, AtRest) and is_watching():
            return tuple(stand_in(each) if isinstance(each, AtRest) else each for each in given)
    return given


def _apply(stock: Stock, _module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Have `module.to()` and its kin convert a partition where it is."""
    function = args[0] if args else kwargs.pop("fn")

    def convert(tensor: Any) -> Any:
        if not isinstance(tensor, Real):
            return function(tensor)
        weight = vars(tensor)[RECORD]
        converted = function(torch.empty(0, dtype=weight.dtype, device=weight.device))
        if converted.is_meta:
            return converted.new_empty(weight.shape)
        weight.convert(converted.dtype, converted.device)
        return tensor

    is_wrapped = getattr(function, "__code__", None) is convert.__code__  # By the parent module's call.
    return stock(function if is_wrapped else convert, *args[1:], **kwargs)


PATCHES: list[Patch] = [
    *(Wrap(*point, _unwatched) for point in points.MOVING_PARTITIONS),
    Shadow("torch", "Tensor.data", property(_get_data, _set_data)),
    Wrap("torch.nn.parameter", "Parameter.__new__", _new_parameter),
    Wrap("torch._functorch.utils", "unwrap_dead_wrappers", _arguments_of_custom_function),
    Wrap("torch.nn.modules.module", "Module._apply", _apply),
]
