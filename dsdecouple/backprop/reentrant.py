"""Which custom functions run a backward of their own, and so hide a graph, as reentrant checkpoints do.

torch does not say. A function that does needs something to compute with, so one is taken to if it holds a
callable, a model or a graph. What any other does is seen the first time that it runs, and kept for its class.
"""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from dsdecouple.backend.partitioning import is_zero3_function

_SEEN = "_dsdecouple_is_reentrant"


def is_reentrant(node: Any) -> bool | None:
    """Whether this node of a graph hides another graph, or None if only running it would tell."""
    if not hasattr(node, "_forward_cls") or _is_known_not_to_be(node._forward_cls):
        return False
    if _SEEN not in vars(type(node)):
        setattr(type(node), _SEEN, _refers_to_a_model(node._forward_cls) or None)
    seen: bool | None = getattr(type(node), _SEEN)
    return True if seen or _holds_code(node) else seen


def note_inner_backward(node: Node | None) -> None:
    """Remember that this node has started a backward."""
    if hasattr(node, "_forward_cls"):
        setattr(type(node), _SEEN, True)


def note_has_run(kind: type, *_grads: object) -> None:
    """Remember that a node of this class has run, while `note_inner_backward()` was watching."""
    setattr(kind, _SEEN, bool(getattr(kind, _SEEN)))


def _is_known_not_to_be(function: type) -> bool:
    return function.__module__.startswith("dsdecouple.") or is_zero3_function(function)


def _holds_code(node: Node) -> bool:
    """Whether its context has a callable, or a tensor with a graph that is not the node's own."""
    own = {None, node, *(following for following, _ in node.next_functions)}
    return any(
        each.grad_fn not in own if isinstance(each, Tensor) else callable(each) and not isinstance(each, type)
        for each in _unpacked(vars(node).values())
    )


def _refers_to_a_model(function: Any) -> bool:
    backward = inspect.unwrap(function.backward)
    if not inspect.isfunction(backward):
        return False
    outer = inspect.getclosurevars(backward)
    values = _unpacked([*outer.nonlocals.values(), *outer.globals.values(), *vars(function).values()])
    return any(isinstance(each, nn.Module | nn.Parameter) for each in values)


def _unpacked(values: Iterable[object]) -> Iterator[object]:
    """These values, and what the containers among them hold."""
    for value in values:
        items = value.values() if isinstance(value, dict) else value
        yield from items if isinstance(value, dict | list | tuple) else [value]  # type: ignore[misc]
