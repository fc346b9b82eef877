"""Questions about an autograd graph, and about the backward that is running."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from dsdecouple.backprop import deep_graphs

_autograd: Any = torch.autograd.Variable._execution_engine


@dataclass
class Graph:
    nodes: set[Node] = field(default_factory=set)
    leaves: dict[Node, Tensor] = field(default_factory=dict)
    reentrant: list[Node] = field(default_factory=list)
    """Nodes that run a backward of their own, and so hide a graph, as reentrant checkpoints do."""

    @classmethod
    def behind(cls, roots: Iterable[Node | None]) -> "Graph":
        graph = cls()
        pending = [root for root in roots if root is not None]
        graph.nodes.update(pending)
        while pending:
            node = pending.pop()
            edges = node.next_functions
            if not edges and hasattr(node, "variable"):
                graph.leaves[node] = node.variable
            elif hasattr(node, "_forward_cls") and _is_reentrant(type(node)):
                graph.reentrant.append(node)
            if len(graph.nodes) > deep_graphs.SHALLOW:
                deep_graphs.cut_behind(node, edges)
            for following, _ in edges:
                if following is not None and following not in graph.nodes:
                    graph.nodes.add(following)
                    pending.append(following)
        return graph

    def leading_to(self, ends: Iterable[Node]) -> set[Node]:
        """The nodes that autograd runs to get to any of `ends`."""
        feeders: dict[Node, list[Node]] = {}
        for node in self.nodes:
            for following, _ in node.next_functions:
                if following is not None:
                    feeders.setdefault(following, []).append(node)
        found: set[Node] = set()
        pending = list(ends)
        while pending:
            for feeder in feeders.get(pending.pop(), ()):
                if feeder not in found:
                    found.add(feeder)
                    pending.append(feeder)
        return found


@functools.lru_cache(maxsize=256)
def _is_reentrant(node_type: Any) -> bool:
    # By what the code calls, so that other libraries' checkpoints and tiled layers are found too.
    function = node_type._forward_cls
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    return "Checkpoint" in function.__name__ or (code is not None and "backward" in code.co_names)


def is_in_reentrant_node() -> bool:
    node = torch._C._current_autograd_node()
    return hasattr(node, "_forward_cls") and _is_reentrant(type(node))


def is_restricted() -> bool:
    """Whether the running backward was given `inputs`, as `torch.autograd.grad` always is."""
    return not _autograd.is_checkpoint_valid()


def needs(node: Node | None) -> bool:
    """Whether the running backward has any use for a gradient that goes to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # `torch.autograd.grad` is going to return it.
        return True


def accumulates_into(leaf: Tensor) -> bool:
    """Whether the running, restricted backward adds to this leaf's `.grad`."""
    if not leaf.requires_grad:
        return False
    try:
        return bool(torch._C._will_engine_execute_node(get_gradient_edge(leaf).node))
    except RuntimeError:  # `torch.autograd.grad` is going to return the gradient instead.
        return False


def current_task() -> int:
    """The running backward's number, or -1."""
    return torch._C._current_graph_task_id()


def after_this_backward(callback: Callable[[], None]) -> None:
    _autograd.queue_callback(callback)


def node_of(tensor: Tensor) -> Node | None:
    return get_gradient_edge(tensor).node if tensor.requires_grad else None
