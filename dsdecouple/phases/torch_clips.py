"""`torch.nn.utils`' clip functions, which under ZeRO find no `.grad`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import wrapt
from torch import Tensor

from dsdecouple import registry
from dsdecouple.activation.patches import Patch, Wrapper


@dataclass
class WrapInside:
    """Wraps the function inside one of torch's decorators, which reaches those who imported it by name."""

    function_name: str
    wrapper: Wrapper
    _handle: Any = None

    @property
    def name(self) -> str:
        return f"torch.nn.utils.{self.function_name}"

    def apply(self) -> None:
        if self._handle is None:
            cell = self._cell()
            self._handle = cell.cell_contents = wrapt.FunctionWrapper(cell.cell_contents, self.wrapper)

    def remove(self) -> None:
        if self._handle is not None:
            wrapt.unwrap_object(self._cell(), "cell_contents", self._handle, missing_ok=True)
            self._handle = None

    def _cell(self) -> Any:
        function = getattr(torch.nn.utils.clip_grad, self.function_name)
        while "func" not in function.__code__.co_freevars or hasattr(function, "_self_wrapper"):
            function = function.__wrapped__
        return function.__closure__[function.__code__.co_freevars.index("func")]


def split_arguments(args: Any, kwargs: Any) -> tuple[list[Tensor], tuple[Any, ...], dict[str, Any]]:
    """The parameters as a list, since they may come as a generator, and the other arguments."""
    kwargs = dict(kwargs)
    parameters, *others = args or [kwargs.pop("parameters", ())]
    return [parameters] if isinstance(parameters, Tensor) else list(parameters), tuple(others), kwargs


def _watching(method: str, threshold_name: str) -> Wrapper:
    def wrapper(wrapped: Callable[..., Any], _instance: None, args: Any, kwargs: Any) -> Any:
        states = [state for state in registry.states() if state.trained]
        if not states:
            return wrapped(*args, **kwargs)
        parameters, others, kwargs = split_arguments(args, kwargs)
        result = wrapped(parameters, *others, **kwargs)
        ids = {id(param) for param in parameters}
        for state in states:
            if ids.isdisjoint(state.trained):
                continue
            if state.in_gathered_grads or (state.phased and state.store.exposed):
                state.window.clipped |= float(others[0] if others else kwargs[threshold_name]) != torch.inf
            elif state.engine.zero_optimization():
                state.warn_once(
                    f"torch.nn.utils.{method}() does not see the gradients that ZeRO holds, and clips "
                    f"nothing. Call engine.{method}() instead."
                )
        return result

    return wrapper


PATCHES: list[Patch] = [
    WrapInside("clip_grad_norm_", _watching("clip_grad_norm_", "max_norm")),
    WrapInside("clip_grad_value_", _watching("clip_grad_value_", "clip_value")),
]
