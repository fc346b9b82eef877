"""Which custom functions run a backward of their own, and so hide a graph, as reentrant checkpoints do.

torch does not say. But a hidden graph matters only for its parameters, so such a function has to hold a way
to some that are not among its inputs.
"""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

_IS_REENTRANT = "_dsdecouple_is_reentrant"
# A list, an object in it, its partial, the function of that, a module in its closure, a parameter.
_DEPTH = 6


def is_custom(node: Any) -> bool:
    """Whether this node runs Python code that may start a backward: not torch's, ZeRO-3's or the layer's."""
    function = getattr(node, "_forward_cls", None)
    if function is None or is_zero3_function(function):
        return False
    return _is_checkpoint(function) or not function.__module__.startswith(("dsdecouple.", "torch."))


def is_zero3_function(function: type | None) -> bool:
    return function is not None and function.__module__.startswith("deepspeed.runtime.zero.")


def is_reentrant(node: Any) -> bool:
    """Whether this custom node may hide a graph."""
    if is_always_reentrant(node):
        return True
    visible = {node, *(following for following, _ in node.next_functions)}
    inputs = {id(getattr(each, "variable", None)) for each in visible}
    return any(
        each.requires_grad and id(each) not in inputs
        if isinstance(each, nn.Parameter)
        else each.grad_fn is not None and each.grad_fn not in visible
        for each in _tensors_in(vars(node).values())
    )


def is_always_reentrant(node: Any) -> bool:
    """Whether its class is a checkpoint, refers to a model, or has been seen to start a backward."""
    if _IS_REENTRANT not in vars(type(node)):
        function = node._forward_cls
        held = _tensors_in([function.backward, *vars(function).values()])
        found = _is_checkpoint(function) or any(isinstance(each, nn.Parameter) for each in held)
        setattr(type(node), _IS_REENTRANT, found)
    return bool(getattr(type(node), _IS_REENTRANT))


def note_inner_backward(node: Node | None) -> None:
    if is_custom(node):
        setattr(type(node), _IS_REENTRANT, True)


def _is_checkpoint(function: type) -> bool:
    return any("Checkpoint" in each.__name__ for each in function.__mro__)


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors that these values are or lead to."""
    seen: dict[int, object] = {}
    for _ in range(_DEPTH):
        new = {id(value): value for value in values if id(value) not in seen}
        seen |= new
        yield from (value for value in new.values() if isinstance(value, Tensor))
        values = [each for value in new.values() for each in _held_by(value)]


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, Tensor | ModuleType | type | Node):
        return ()
    if isinstance(value, nn.Module):
        return value.parameters()
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, FunctionType):
        return _outer_variables(inspect.unwrap(value))
    return getattr(value, "__dict__", {}).values()


def _outer_variables(function: Any) -> list[Any]:
    if inspect.isfunction(function) and not (function.__module__ or "").startswith("torch."):
        with suppress(ValueError):  # A variable of the closure has never been assigned.
            outer = inspect.getclosurevars(function)
            return [*outer.nonlocals.values(), *outer.globals.values(), *(function.__defaults__ or ())]
    return []
