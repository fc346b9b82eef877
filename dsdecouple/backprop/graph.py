"""The autograd graph behind a loss."""

import functools
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch.utils.checkpoint  # noqa: F401 (for `uses`)
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from dsdecouple.backprop import autograd, deep_graphs
from dsdecouple.requirements import uses

uses("torch", "_C._functions.AccumulateGrad.variable _C._functions.AccumulateGrad._sequence_nr")
uses("torch", "utils.checkpoint.CheckpointFunction._backward_cls._forward_cls")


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
    kind: Any = type(autograd.current_node())
    return hasattr(kind, "_forward_cls") and _is_reentrant(kind)


def node_of(tensor: Tensor) -> Node | None:
    return get_gradient_edge(tensor).node if tensor.requires_grad else None
