"""In a `tensor.backward()`, stock divides by the accumulation steps at every engine output on the way."""

from typing import Any

import torch

from dsdecouple import registry
from dsdecouple.backprop import graph

_DIVIDED_TWICE = (
    "tensor.backward() went through two outputs of engines, one computed from the other, and DeepSpeed "
    "divided the gradient by gradient_accumulation_steps at each. Call engine.zero_grad(), and use "
    "engine.backward(loss) or dsdecouple.backward(loss)."
)

_dividing_nodes: dict[int, list[Any]] = {}


def note() -> None:
    """Find out whether this output's gradient has been divided at another output already."""
    task, node = graph.current_task(), torch._C._current_autograd_node()
    if task not in _dividing_nodes:
        _dividing_nodes.clear()  # Of a backward that failed.
        _dividing_nodes[task] = []
        graph.after_this_backward(_dividing_nodes.clear)
    earlier = _dividing_nodes[task]
    if node not in earlier and node in graph.Graph.behind(earlier).nodes:
        leaves = {id(leaf) for leaf in graph.Graph.behind([node]).leaves.values()}
        for state in registry.states():
            if not leaves.isdisjoint(state.trained):
                state.window.fault = _DIVIDED_TWICE
    earlier.append(node)
