"""Questions about the backward that is running, which only torch's private functions answer."""

import ctypes
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from dsdecouple.requirements import uses

uses(
    "torch",
    """
    _C._current_autograd_node _C._current_graph_task_id _C._get_obj_in_tls _C._is_key_in_tls
    _C._stash_obj_in_tls _C._will_engine_execute_node autograd.Variable._execution_engine
    """,
)

_KEY = "dsdecouple.pass"


current_task: Callable[[], int] = torch._C._current_graph_task_id
"""The running backward's number, or -1. Not wrapped, since each gradient calls it."""


def current_node() -> Node | None:
    return torch._C._current_autograd_node()


def is_restricted() -> bool:
    """Whether the running backward was given `inputs`, as `torch.autograd.grad` always is."""
    return not _engine().is_checkpoint_valid()


def is_nested() -> bool:
    """Whether a custom function has started the running backward, as a reentrant checkpoint does."""
    source = torch.autograd.function.__file__
    return any(frame.f_code.co_filename == source for frame, _ in traceback.walk_stack(None))


def after_this_backward(callback: Callable[[], None]) -> None:
    _engine().queue_callback(callback)


def needs(node: Node | None) -> bool:
    """Whether the running backward has any use for a gradient that goes to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # `torch.autograd.grad` is going to return it.
        return True


def accumulates_into(leaf: Tensor) -> bool:
    """Whether the running backward adds to this leaf's `.grad`, if it reaches it."""
    if not is_restricted():
        return True
    try:
        return leaf.requires_grad and torch._C._will_engine_execute_node(get_gradient_edge(leaf).node)
    except RuntimeError:  # `torch.autograd.grad` is going to return the gradient instead.
        return False


def is_accumulating() -> bool:
    """In a leaf's hook, whether its gradient goes to `.grad`. `is_restricted()` may be stale there."""
    try:
        return torch._C._will_engine_execute_node(cast(Node, current_node())) or not is_restricted()
    except RuntimeError:  # `torch.autograd.grad` is going to return it instead.
        return False


@contextmanager
def in_pass(value: object) -> Iterator[None]:
    """Make `current_pass()` give `value` here and on the device threads of a backward started within."""
    outer = current_pass()
    _stash(value)
    try:
        yield
    finally:
        if outer is None and hasattr(torch._C, "_remove_obj_from_tls"):
            torch._C._remove_obj_from_tls(_KEY)
        else:
            _stash(outer)


def current_pass() -> Any:
    return torch._C._get_obj_in_tls(_KEY)[0] if torch._C._is_key_in_tls(_KEY) else None


def _stash(value: object) -> None:
    holder = [value]  # A new object, whose references no other thread can change.
    references = sys.getrefcount(holder)
    torch._C._stash_obj_in_tls(_KEY, holder)
    if sys.getrefcount(holder) == references:  # torch 2.10 takes no reference, but later drops one.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


def _engine() -> Any:
    return torch.autograd.Variable._execution_engine
