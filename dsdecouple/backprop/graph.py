"""The autograd graph behind a loss."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch.utils.checkpoint  # noqa: F401 (for `uses`)
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from dsdecouple.backprop import deep_graphs
from dsdecouple.backprop.reentrant import is_custom, is_reentrant
from dsdecouple.requirements import uses

uses("torch", "_C._functions.AccumulateGrad.variable _C._functions.AccumulateGrad._sequence_nr")
uses("torch", "utils.checkpoint.CheckpointFunction._backward_cls._forward_cls")


@dataclass
class Graph:
    """The nodes that a backward from some roots would run."""

    nodes: set[Node] = field(default_factory=set)
    leaves: dict[Node, Tensor] = field(default_factory=dict)
    reentrant: list[Node] = field(default_factory=list)
    """Nodes that run a backward of their own, and so hide a graph, as reentrant checkpoints do."""
    has_custom: bool = False
    """Some node runs the program's own code, which could start a backward without any sign of that."""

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
            elif hasattr(node, "_forward_cls") and is_custom(node):
                graph.has_custom = True
                if is_reentrant(node):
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


def node_of(tensor: Tensor) -> Node | None:
    return get_gradient_edge(tensor).node if tensor.requires_grad else None
