"""Finds a loss that has used a ZeRO-3 parameter of one element while it was empty.

Autograd sums the empty gradient to the zero of such a parameter, with no error.
"""

import threading
from bisect import bisect_right
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from dsdecouple.activation.patches import method
from dsdecouple.backend.params import is_gathered
from dsdecouple.backend.partitioning import Partitioning
from dsdecouple.backprop import autograd
from dsdecouple.backprop.graph import Graph
from dsdecouple.overrides import Stock
from dsdecouple.state.controller import Controller
from dsdecouple.state.values import Fault

_SPANS_PAST_UPDATE = 256  # About one for each forward. Few graphs outlast an update.


class _History:
    """When each parameter was empty, in the sequence numbers that autograd gives its nodes."""

    def __init__(self, ids: list[int]) -> None:
        self.spans: dict[int, list[range]] = {key: [] for key in ids}
        """By `id`, since a parameter would keep its engine alive."""
        self._sampled: int | None = None
        self._thread: threading.Thread | None = None
        self._updates = 0
        self._is_comparable = True
        """Each thread has its own numbers, and a node does not tell its thread."""

    def sample(self, params: Mapping[int, Tensor], updates: int) -> None:
        """What is empty now has been so since the last sample."""
        if updates != self._updates:
            for spans in self.spans.values():
                spans[:] = spans[-_SPANS_PAST_UPDATE:] if self._is_comparable else []
            self._updates, self._is_comparable = updates, True
        start, now = self._sampled, autograd.next_sequence_number()
        self._is_comparable &= self._thread in (None, threading.current_thread())
        self._sampled, self._thread = now, threading.current_thread()
        if self._is_comparable and start is not None and now > start:
            for key, spans in self.spans.items():
                if not is_gathered(params[key]):
                    first = spans.pop().start if spans and spans[-1].stop == start else start
                    spans.append(range(first, now))

    def was_empty(self, param: Tensor, node: Node) -> bool:
        made, spans = node._sequence_nr(), self.spans[id(param)]
        begun = bisect_right(spans, made, key=attrgetter("start"))
        return self._is_comparable and begun > 0 and made in spans[begun - 1]


_histories: WeakKeyDictionary[Controller, _History] = WeakKeyDictionary()


def watch(controller: Controller, partitioning: Partitioning) -> None:
    if ids := [id(param) for param in partitioning.scalars if id(param) in controller.trained]:
        _histories[controller] = _History(ids)
        controller.cleanup.callback(_histories.pop, controller, None)
        PATCH.apply()


def sample() -> None:
    """Before anything gathers or releases, which need not be the engine that trains the parameter."""
    if _histories and autograd.current_task() == -1:
        for controller, history in _histories.items():
            history.sample(controller.trained, controller.engine.global_steps)


def _autograd_backward(stock: Stock, _instance: None, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    sample()
    tensors = tuple(tensors) if isinstance(tensors, Iterator) else tensors
    owners = {key: each for each, history in _histories.items() for key in history.spans}
    is_outermost = autograd.current_task() == -1  # A nested graph may have another thread's numbers.
    with ExitStack() as stack:
        for node, param in _uses(tensors, owners) if owners else ():
            controller = owners[id(param)]
            was_empty = is_outermost and _histories[controller].was_empty(param, node)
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
    if controller.is_driven and (was_empty or not is_gathered(param)):
        controller.fault_found(Fault.EMPTY_PARAMETER, param)


# Applied only once an engine has such a parameter, so that every other program keeps torch's function.
PATCH = method("torch.autograd", "backward", _autograd_backward)
