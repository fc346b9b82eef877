"""Backwards through ZeRO-3 parameters that were empty when the loss used them, or have been released."""

import functools
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor

from dsdecouple import registry
from dsdecouple.backprop.graph import Graph
from dsdecouple.errors import UnsupportedError
from dsdecouple.gradients.shards import full_shape
from dsdecouple.state import EngineState

_EMPTY_SHAPE = re.compile(r"[\[(]0[\])]")

_REMEDY = (
    "Call zero_grad(), and put the forward, the loss and the backward inside `with engine.keep_gathered():`."
)


class _EmptyGradientError(UnsupportedError):
    pass


@contextmanager
def naming_keep_gathered(loss: Tensor) -> Iterator[None]:
    """Explain the size errors that such a backward ends in, and find the one that ends in none."""
    states = [state for state in registry.states() if state.partitioning is not None]
    partitionings = [state.partitioning for state in states if state.partitioning is not None]
    try:
        with _watching_scalars(loss, states):
            yield
    except _EmptyGradientError:
        _forget_empty_shapes(states)
        raise
    except RuntimeError as error:
        if type(error) is not RuntimeError:
            raise
        if any(each.built_second_order_graph and not each.is_holding for each in partitionings):
            raise UnsupportedError(
                "This backward goes through a gradient that was made with create_graph=True on ZeRO-3, so it "
                "must be inside the same `with engine.keep_gathered():` block. Call zero_grad() to go on."
            ) from error
        if partitionings and _EMPTY_SHAPE.search(str(error)):
            _forget_empty_shapes(states)
            raise UnsupportedError(
                f"{error}. ZeRO-3 keeps a parameter empty outside its module's forward, and the loss may "
                f"have used one there, as a weight penalty does. If so: {_REMEDY}"
            ) from error
        raise
    for each in partitionings:
        if each.is_holding:
            each.built_second_order_graph = False


def check_is_whole(state: EngineState, param: Tensor, grad: Tensor | None) -> None:
    """A parameter that the loss has used only while it was partitioned gets an empty gradient."""
    if grad is not None and not grad.numel() and full_shape(param).numel():
        raise _EmptyGradientError(_used_outside(state.name_of(param)))


@contextmanager
def _watching_scalars(loss: Tensor, states: list[EngineState]) -> Iterator[None]:
    """Autograd sums an empty gradient to the zero of a one-element parameter, with no error."""
    owners = {
        id(param): state
        for state in states
        if state.driven and state.partitioning is not None
        for param in state.partitioning.scalars
        if id(param) in state.trained
    }
    with ExitStack() as stack:
        if owners:
            graph = Graph.behind([loss.grad_fn])
            scalars = {node: leaf for node, leaf in graph.leaves.items() if id(leaf) in owners}
            for node in graph.nodes:
                for leaf in (scalars[each] for each, _ in node.next_functions if each in scalars):
                    check = functools.partial(_check_use, owners[id(leaf)], leaf)
                    stack.callback(node.register_prehook(check).remove)
        yield


def _check_use(state: EngineState, param: Any, _grads: object) -> None:
    # ZeRO-3 has gathered it by now if its own module has used it.
    if param.ds_status != ZeroParamStatus.AVAILABLE:
        state.window.fault = _used_outside(state.name_of(param))


def _forget_empty_shapes(states: list[EngineState]) -> None:
    """While the failed graph lives, autograd expects empty gradients. It starts anew at a change of dtype."""
    for state in states:
        for param in state.trained.values():
            data = param.data
            param.data = data.new_empty(0, dtype=torch.float64)
            param.data = data


def _used_outside(name: str) -> str:
    return (
        f"The loss has used {name} outside its module's forward, as a weight penalty does, and ZeRO-3 keeps "
        f"a parameter empty there. {_REMEDY}"
    )
