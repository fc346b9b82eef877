"""Steers autograd to a session's targets, also inside the graphs that reentrant checkpoints hide."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from dsdecouple import registry
from dsdecouple.backprop import graph as graphs
from dsdecouple.backprop import session as sessions
from dsdecouple.backprop.graph import Graph
from dsdecouple.backprop.outside import OutsideGradients
from dsdecouple.backprop.session import Session
from dsdecouple.state import EngineState

# What DeepSpeed's checkpoint erases in its backward, even if the graph is to be retained.
_DEEPSPEED_CHECKPOINT_INPUTS = ("deepspeed_saved_tensors", "non_tensor_args", "tensor_flags")


class Router:
    def __init__(
        self,
        session: Session,
        graph: Graph,
        *,
        outside_factor: float,
        other_tensors: Sequence[Tensor] = (),
        on_withheld: Callable[[EngineState], None] | None = None,
    ) -> None:
        self._session = session
        self._graph = graph
        self._outside_factor = outside_factor
        self._on_withheld = on_withheld
        self._trainers = registry.states()
        targets = session.targets
        self._trained_ids = targets.trained_ids()
        self._tensor_ids = {id(tensor) for tensor in targets.tensors}
        self._interior = [tensor for tensor in targets.tensors if not tensor.is_leaf]
        self._outside = OutsideGradients()
        for tensor in self._interior:
            self._outside.watch(tensor, outside_factor)
        for tensor in other_tensors:  # Once it retains its gradient, it gets one from every pass.
            if not tensor.is_leaf:
                self._outside.watch(tensor, None)

        self.inputs, forced = self._inputs_of(graph, hidden=False)
        # A checkpoint that only may hold a target has to run to find out, and must then
        # still be there for the backward of the engine that it really belongs to.
        session.retains_graph |= bool(forced)

    @contextmanager
    def steering(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._outside.settle)
            if self._session.restricted:
                # DeepSpeed's non-reentrant checkpoint asks too, and does not show in the graph.
                stack.enter_context(self._patched("_is_checkpoint_valid", self._allow_checkpoint))
            if self._graph.reentrant:
                stack.enter_context(self._patched("backward", self._steer_hidden_graph))
            if self._session.retains_graph:
                for node in self._graph.reentrant:
                    attributes = vars(node)
                    kept = {key: attributes[key] for key in _DEEPSPEED_CHECKPOINT_INPUTS if key in attributes}
                    stack.callback(attributes.update, kept)
            yield

    def _patched(self, name: str, wrapper: Callable[..., Any]) -> Any:
        def for_this_session(wrapped: Any, _instance: Any, args: Any, kwargs: Any) -> Any:
            if sessions.current() is self._session and graphs.current_task() != -1:
                return wrapper(wrapped, *args, **kwargs)
            return wrapped(*args, **kwargs)

        return wrapt.scoped_function_wrapper(torch.autograd, name, for_this_session)

    @staticmethod
    def _allow_checkpoint(_wrapped: Any) -> bool:
        return True

    def _steer_hidden_graph(self, wrapped: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("inputs") is not None:
            return wrapped(tensors, *args, **kwargs)
        roots = [tensors] if isinstance(tensors, Tensor) else tensors
        graph = Graph.behind(graphs.node_of(root) for root in roots)
        inputs, _ = self._inputs_of(graph, hidden=True)
        if self._session.restricted:
            if not inputs:
                return None
            kwargs["inputs"] = inputs
        return wrapped(tensors, *args, **kwargs)

    def _inputs_of(self, graph: Graph, *, hidden: bool) -> tuple[list[Any], list[Node]]:
        """What autograd is to be given as `inputs`, and the checkpoints in it that are forced to run."""
        ends = {node: leaf for node, leaf in graph.leaves.items() if self._wants(leaf, hidden=hidden)}
        ends.update({tensor.grad_fn: tensor for tensor in self._interior if tensor.grad_fn in graph.nodes})
        forced: list[Node] = []
        if graph.reentrant and self._session.restricted:
            on_the_way = graph.leading_to(ends)
            forced = [node for node in graph.reentrant if node not in on_the_way]
        return [*ends.values(), *(GradientEdge(node, 0) for node in forced)], forced

    def _wants(self, leaf: Tensor, *, hidden: bool) -> bool:
        key = id(leaf)
        if not leaf.requires_grad:
            return False
        if key in self._trained_ids:
            return True
        trainers = [state for state in self._trainers if key in state.trained]
        if trainers:
            if self._on_withheld is not None:
                for state in trainers:
                    self._on_withheld(state)
            return False
        is_target = self._session.targets.any_tensor or key in self._tensor_ids
        may_be_checkpoint_input = hidden and not isinstance(leaf, torch.nn.Parameter)
        if is_target or may_be_checkpoint_input:
            self._outside.watch(leaf, self._outside_factor if is_target else None)
        return is_target or may_be_checkpoint_input
