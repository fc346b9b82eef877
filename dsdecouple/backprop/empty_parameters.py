"""Errors for backwards through ZeRO-3 parameters that were empty when the loss used them, or are now."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dsdecouple.backend.params import full_shape
from dsdecouple.backend.partitioning import Partitioning
from dsdecouple.errors import UnsupportedError
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.values import KEEP_GATHERED, Fault

_EMPTY_SHAPE = re.compile(r"[\[(]0[\])]")


class _EmptyGradientError(UnsupportedError):
    pass


@contextmanager
def explaining_errors() -> Iterator[None]:
    """Explain the size errors that such a backward ends in."""
    zero3 = {each: each.partitioning for each in registry.controllers() if each.partitioning is not None}
    try:
        yield
    except _EmptyGradientError:
        _forget_empty_shapes(zero3)
        raise
    except RuntimeError as error:
        if type(error) is not RuntimeError:
            raise
        if any(each.has_released_a_graph for each in zero3.values()):
            raise UnsupportedError(
                "This backward goes through a gradient that was made with create_graph=True on ZeRO-3, so it "
                "must be inside the same `with engine.keep_gathered():` block. Call zero_grad() to go on."
            ) from error
        if zero3 and _EMPTY_SHAPE.search(str(error)):
            _forget_empty_shapes(zero3)
            raise UnsupportedError(
                f"{error}. ZeRO-3 keeps a parameter empty outside its module's forward, and the loss may "
                f"have used one there, as a weight penalty does. If so: {KEEP_GATHERED}"
            ) from error
        raise
    for partitioning in zero3.values():
        partitioning.note_graph_used()


def check_gradient(controller: Controller, param: Tensor, grad: Tensor | None) -> None:
    """Raise for an empty gradient, as of a parameter that the loss has used only while partitioned."""
    if grad is not None and not grad.numel() and full_shape(param).numel():
        raise _EmptyGradientError(Fault.EMPTY_PARAMETER.value.format(name=controller.name_of(param)))


def _forget_empty_shapes(zero3: dict[Controller, Partitioning]) -> None:
    """Stop autograd from expecting empty gradients while the failed graph lives, by a change of dtype."""
    for param in (param for controller in zero3 for param in controller.trained.values()):
        data = param.data
        param.data = data.new_empty(0, dtype=torch.float64)
        param.data = data
