"""Errors for backwards through ZeRO-3 parameters that were empty when the loss used them, or are now."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dsdecouple.backend.params import full_shape, unwatched
from dsdecouple.backend.partitioning import Partitioning
from dsdecouple.errors import UnsupportedError
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.values import START_PHASES, Fault

_EMPTY_SHAPE = re.compile(r"[\[(]0[\])]")
_BEFORE_PHASES = (
    "Until the first phase call, ZeRO-3 keeps a parameter empty outside its module's forward, and the loss "
    f"may have used one there, as a weight penalty does. If so: {START_PHASES}"
)
_UNSEEN_USE = (
    "The backward may need a weight that ZeRO-3 has released, for a result that was computed while it was "
    "gathered and that its module did not return. If so, call zero_grad(), and return that result, or put "
    "the forward and the backward inside one `with engine.keep_gathered():` block."
)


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
            cause = _UNSEEN_USE if all(each.has_real_weights for each in zero3) else _BEFORE_PHASES
            raise UnsupportedError(f"{error}. {cause}") from error
        raise
    for partitioning in zero3.values():
        partitioning.note_graph_used()


def check_gradient(controller: Controller, param: Tensor, grad: Tensor | None) -> None:
    """Raise for an empty gradient, as of a parameter that the loss has used only while partitioned."""
    if grad is not None and not grad.numel() and full_shape(param).numel():
        raise _EmptyGradientError(Fault.EMPTY_PARAMETER.value.format(name=controller.name_of(param)))


def _forget_empty_shapes(zero3: dict[Controller, Partitioning]) -> None:
    """Stop autograd from expecting empty gradients while the failed graph lives, by a change of dtype."""
    with unwatched():
        for param in (param for controller in zero3 for param in controller.trained.values()):
            data = param.data
            param.data = data.new_empty(0, dtype=torch.float64)
            param.data = data
