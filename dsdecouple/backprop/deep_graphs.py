"""Lets a deep autograd graph be freed after Python has seen its nodes.

torch frees a graph in a loop, but recurses through every node that has had a Python object, and some tens of
thousands of those in a row overflow the stack. So the graph is cut into stretches that are freed in turn.
"""

import threading
from collections.abc import Sequence
from typing import Any

from torch.autograd.graph import Node

SHALLOW = 4096
"""A recursion through this many nodes fits on any stack."""
_STRETCH = 512
_KEY = "dsdecouple"


def cut_behind(node: Any, edges: Sequence[tuple[Any, int]]) -> None:
    """Put off the freeing of those successors that are in another stretch. Nodes are numbered as made."""
    stretch = node._sequence_nr() // _STRETCH
    beyond = [
        following
        for following, _ in edges
        if following is not None
        and following._sequence_nr() // _STRETCH != stretch
        and following.next_functions
    ]
    if beyond:
        node.metadata[_KEY] = _Cut(beyond)  # A node drops its metadata after its edges.


class _Cut:
    """Holds the last reference to some nodes, and hands it to the outermost cut that is being freed."""

    _thread = threading.local()

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = nodes

    def __del__(self) -> None:
        waiting = getattr(self._thread, "waiting", None)
        if waiting is not None:
            waiting += self._nodes
            return
        self._thread.waiting = self._nodes
        try:
            while self._nodes:
                self._nodes.pop()
        finally:
            self._thread.waiting = None
