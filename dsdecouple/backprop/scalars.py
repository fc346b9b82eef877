"""Finds a loss that has used a ZeRO-3 parameter of one element while it was empty.

Autograd sums the empty gradient to the zero of such a parameter, with no error.
"""

from collections.abc import Container, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from dsdecouple.activation.patches import method
from dsdecouple.backend.params import is_gathered
from dsdecouple.backprop import autograd
from dsdecouple.backprop.graph import Graph
from dsdecouple.overrides import Stock
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.values import Fault


def watch(controller: Controller) -> None:
    if controller.empty_spans.spans:
        PATCH.apply()


def sample() -> None:
    """Note what is empty, before any engine gathers or releases. It need not train the parameter."""
    if PATCH.is_applied and autograd.current_task() == -1:
        for each in registry.controllers():
            if each.empty_spans.spans:
                each.empty_spans.sample(
                    each.trained, each.engine.global_steps, autograd.next_sequence_number()
                )


def _autograd_backward(stock: Stock, _instance: None, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    sample()
    tensors = tuple(tensors) if isinstance(tensors, Iterator) else tensors
    owners = {key: each for each in registry.controllers() for key in each.empty_spans.spans}
    is_outermost = autograd.current_task() == -1  # A nested graph may have another thread's numbers.
    with ExitStack() as stack:
        for node, param in _uses(tensors, owners) if owners else ():
            controller = owners[id(param)]
            was_empty = is_outermost and controller.empty_spans.was_empty(param, node._sequence_nr())
            stack.callback(node.register_prehook(partial(_check_use, controller, param, was_empty)).remove)
        return stock(tensors, *args, **kwargs)


def _uses(tensors: Any, ids: Container[int]) -> list[tuple[Node, Tensor]]:
    """The nodes behind these roots that take one of some leaves."""
    roots = [tensors] if isinstance(tensors, Tensor | GradientEdge) else tensors
    graph = Graph.behind(root.node if isinstance(root, GradientEdge) else root.grad_fn for root in roots)
    leaves = {node: leaf for node, leaf in graph.leaves.items() if id(leaf) in ids}
    return [(node, leaves[each]) for node in graph.nodes for each, _ in node.next_functions if each in leaves]


def _check_use(controller: Controller, param: Tensor, was_empty: bool, _grads: object) -> None:
    # ZeRO-3 has gathered it by now if its own module has used it.
    if controller.is_supported and (was_empty or not is_gathered(param)):
        controller.fault_found(Fault.EMPTY_PARAMETER, param)


# Applied only once an engine has such a parameter, so that every other program keeps torch's function.
PATCH = method("torch.autograd", "backward", _autograd_backward)
