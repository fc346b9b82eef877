"""Redirects a trained parameter's `.grad` to the engine that has the gradient.

torch's own slot stays DeepSpeed's. The patches are applied with the first such parameter, so that every
other program goes without.
"""

import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from dsdecouple.activation.patches import Decorate, OnDemand, Shadow, Wrap
from dsdecouple.backend import patch_points as points
from dsdecouple.backend.compiler import eager, is_compilers_call
from dsdecouple.backend.params import native_grads
from dsdecouple.overrides import Stock, overridden
from dsdecouple.requirements import uses

uses("torch", "_C.TensorBase.grad _C._current_graph_task_id Tensor._grad")


class Provider(Protocol):
    """What answers for the `.grad` of one engine's parameters."""

    @property
    def is_answering(self) -> bool: ...
    def get(self, param: Tensor) -> Tensor | None: ...
    def set(self, param: Tensor, value: Tensor | None) -> None: ...


_providers: dict[int, weakref.ref[Provider]] = {}
"""By the `id` of the parameter, which its provider keeps alive."""


def provide(provider: Provider, params: Iterable[Tensor]) -> weakref.finalize:  # type: ignore[type-arg]
    """Have `provider` answer for these parameters, until it is gone or the result is called."""
    PATCHES.apply()
    entries = dict.fromkeys(map(id, params), weakref.ref(provider))
    _providers.update(entries)
    return weakref.finalize(provider, _withdraw, entries)


def _withdraw(entries: dict[int, weakref.ref[Provider]]) -> None:
    for key, reference in entries.items():
        if _providers.get(key) is reference:
            del _providers[key]


def redirected(native: Any) -> property:
    """The property for `.grad`. It uses the descriptor `native` for DeepSpeed, and for other parameters."""
    get_natively, set_natively = native.__get__, native.__set__

    def get(param: Tensor) -> Any:
        return get_natively(param) if native_grads.depth else get_for_program(param)

    def set_value(param: Tensor, value: Any = None) -> None:
        (set_natively if native_grads.depth else set_for_program)(param, value)

    @eager
    def get_for_program(param: Tensor) -> Any:
        provider = _provider_of(param)
        return get_natively(param) if provider is None else provider.get(param)

    @eager
    def set_for_program(param: Tensor, value: Any) -> None:
        provider = _provider_of(param)
        (set_natively if provider is None else provider.set)(param, value)

    return property(get, set_value, set_value)


def _provider_of(param: Tensor) -> Provider | None:
    reference = _providers.get(id(param))
    if reference is None or torch._C._current_graph_task_id() != -1 or is_compilers_call():
        return None
    provider = reference()
    return provider if provider is not None and provider.is_answering else None


def _natively(stock: Stock, _instance: object, args: Any, kwargs: Any) -> Any:
    with native_grads, overridden(native_grads, depth_of_program=native_grads.depth_of_program + 1):
        return stock(*args, **kwargs)


_GRAD = redirected(vars(torch._C.TensorBase)["grad"])
PATCHES = OnDemand(
    *(Shadow("torch.nn", f"Parameter.{name}", _GRAD) for name in ("grad", "_grad")),
    *(Decorate(*point, native_grads) for point in points.GRADIENT_ACCESSORS),
    Wrap("torch.nn.modules.module", "Module._apply", _natively),  # The gradient stays where ZeRO keeps it.
)
