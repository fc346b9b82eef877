"""Module outputs in which ZeRO-3 finds no tensors, such as a dataclass or a distribution.

It would not gather the module's parameters for the backward.
"""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import partial
from types import ModuleType

import torch
from torch import Tensor, nn

from dsdecouple.backend.partitioning import gathers_for
from dsdecouple.overrides import do_nothing, while_alive
from dsdecouple.state.controller import Controller

_DEPTH = 6  # A tuple, a dataclass, its list, a distribution, the one that this transforms, its tensor.


def watch_hidden(controller: Controller, _stock: object, module: nn.Module, output: object) -> list[Tensor]:
    """Have the backward gather for `module` when it reaches a hidden tensor. Returns those tensors."""
    hidden = list(_tensors_in(output, _DEPTH, is_hidden=False)) if gathers_for(module) else []
    for tensor in hidden if torch.is_grad_enabled() else ():
        if tensor.grad_fn is not None:
            tensor.register_hook(partial(while_alive(controller, _enter), do_nothing, module))
    return hidden


def _enter(controller: Controller, _stock: object, module: nn.Module, _grad: object) -> None:
    assert controller.partitioning is not None
    controller.partitioning.enter_backward(module)


def _tensors_in(value: object, depth: int, *, is_hidden: bool) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield from [value] if is_hidden else ()
    elif depth and not isinstance(value, nn.Module | ModuleType | type):
        if isinstance(value, dict | list | tuple):
            inside = list(value.values() if isinstance(value, dict) else value)
        elif is_hidden := is_dataclass(value):
            inside = [getattr(value, field.name, None) for field in fields(value)]
        else:
            inside, is_hidden = list(getattr(value, "__dict__", {}).values()), True
        for each in inside:
            yield from _tensors_in(each, depth - 1, is_hidden=is_hidden)
