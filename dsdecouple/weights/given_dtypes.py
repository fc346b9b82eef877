"""Makes trained weights `Downcast`, with the patches that this takes on torch. They outlive their engine."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from dsdecouple.activation.patches import OnDemand, method
from dsdecouple.backend.params import has_partition, native_grads, run_programs_hooks_first, set_grad_dtype
from dsdecouple.overrides import Stock
from dsdecouple.weights import real
from dsdecouple.weights.downcast.functions import downcast_class
from dsdecouple.weights.downcast.tensor import Downcast
from dsdecouple.weights.partitioned import Weight

_HOOK = "_dsdecouple_narrowing_hook"
_given = WeakIdKeyDictionary()
"""The dtype that the script gave each parameter that is stored in 16 bits."""


def remember(param: Tensor, given: torch.dtype) -> None:
    """Have a trained parameter that has been cast to 16 bits go on computing in this dtype."""
    if _HOOK not in vars(param):
        vars(param)[_HOOK] = param.register_post_accumulate_grad_hook(unserializable_hook(_narrow_grad)).id
        run_programs_hooks_first([param])
    _given[param] = given
    _set_class(param, given)


def is_known(param: Tensor) -> bool:
    return param in _given


def forget(param: Tensor) -> torch.dtype:
    """Make any parameter plain. Returns the dtype that the script gave it."""
    if param in _given:
        _set_class(param, None)
    given: torch.dtype = _given.pop(param, param.dtype)
    return given


def switch_on() -> None:
    for param, given in list(_given.items()):
        _set_class(param, given)


def switch_off() -> None:
    for param in list(_given):
        _set_class(param, None)
    _PATCHES.remove()


def _set_class(param: Tensor, given: torch.dtype | None) -> None:
    cls = Weight.of(param).own_class if has_partition(param) else type(param)
    cls = getattr(cls, "own_class", cls)
    if given is not None:
        real.DATA.apply()
        _PATCHES.apply()
        cls = downcast_class(cls, given)
    if has_partition(param):
        Weight.of(param).set_own_class(cls)
    else:
        param.__class__ = cls
    set_grad_dtype(param, given or param.dtype)  # A backward sums its uses, and shows hooks, in this.


@native_grads
def _narrow_grad(param: Tensor) -> None:
    """Give ZeRO a backward's gradient in the dtype of its buckets."""
    if (grad := param.grad) is not None and grad.dtype != param.dtype:
        grad.data = grad.data.to(param.dtype)


def _apply(stock: Stock, module: nn.Module, fn: Any, *args: Any, **kwargs: Any) -> Any:
    """Have `module.to()` and its kin change the dtype in which a weight computes."""
    for param in (each for each in module.parameters(recurse=False) if each in _given):
        given = fn(torch.empty(0, dtype=_given[param], device=param.device)).dtype
        if given != _given[param]:
            _given[param] = given
            _set_class(param, given)
    return stock(fn, *args, **kwargs)


def _check_input(stock: Stock, module: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> None:
    """Outside autocast, a recurrent layer demands the `dtype` of its weights."""
    weight = next(module.parameters())
    if isinstance(weight, Downcast) and input.dtype == weight.given_dtype:
        input = input.new_empty((), dtype=weight.dtype).expand(input.shape)
    stock(input, *args, **kwargs)


def _new_parameter(
    stock: Stock, _instance: object, cls: type, data: Any = None, *args: Any, **kwargs: Any
) -> Any:
    is_weight = isinstance(data, Downcast) and isinstance(data, nn.Parameter) and not has_partition(data)
    return stock(cls, data.detach() if is_weight else data, *args, **kwargs)


_PATCHES = OnDemand(
    method("torch.nn.modules.module", "Module._apply", _apply),
    method("torch.nn.modules.rnn", "RNNBase.check_input", _check_input),
    method("torch.nn.parameter", "Parameter.__new__", _new_parameter),
)
