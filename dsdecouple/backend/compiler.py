"""Keeps `torch.compile` out of code that gathers or releases weights."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch._guards
from torch._subclasses.fake_tensor import UnsupportedFakeTensorException

from dsdecouple.requirements import uses

uses(
    "torch",
    "_C._dynamo.eval_frame.get_eval_frame_callback _compile._disable_dynamo _guards.CompileContext.try_get",
)


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, but at next to no cost where nothing is being compiled."""
    disabled, is_traced = torch._compile._disable_dynamo(function), torch.compiler.is_dynamo_compiling
    frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback  # It compiles the frames of callees.

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return disabled(*args) if is_traced() or frame_callback() else function(*args)

    return call


def break_graph(reason: str) -> NoReturn:
    """Refuse the tensor that the compiler is taking in, so that the code which uses it runs eagerly."""
    raise UnsupportedFakeTensorException(reason)


def is_compilers_call() -> bool:
    """Whether the compiler itself is looking at a tensor, and not the program that it has compiled."""
    return torch._guards.CompileContext.try_get() is not None
