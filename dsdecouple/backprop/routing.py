"""Steers autograd to a pass's targets, also inside the graphs that reentrant checkpoints hide."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node
from torch.utils.weak import WeakIdKeyDictionary

from dsdecouple.backend.engine import CHECKPOINT_INPUTS
from dsdecouple.backend.params import assign_grad
from dsdecouple.backprop import autograd, reentrant
from dsdecouple.backprop.graph import Graph, node_of
from dsdecouple.backprop.targets import Targets
from dsdecouple.overrides import Stock
from dsdecouple.requirements import uses
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller

uses("torch", "autograd._is_checkpoint_valid")


class Router:
    """Works out the `inputs` of one pass, and scales the gradients of tensors that no engine trains."""

    def __init__(
        self,
        targets: Targets,
        graph: Graph,
        *,
        outside_factor: float,
        restricted: bool,
        other_tensors: Sequence[Tensor] = (),
        on_withheld: Callable[[Controller], None] | None = None,
    ) -> None:
        self._targets, self._graph, self._restricted = targets, graph, restricted
        self._outside_factor, self._on_withheld = outside_factor, on_withheld
        self._trainers = registry.controllers()
        self._trained_ids = targets.trained_ids()
        self._tensor_ids = {id(tensor) for tensor in targets.tensors}
        self._interior = [tensor for tensor in targets.tensors if not tensor.is_leaf]
        self._outside = _OutsideGradients()
        for tensor in self._interior:
            self._outside.watch(tensor, outside_factor)
        for tensor in other_tensors:  # Once it retains its gradient, it gets one from every pass.
            if not tensor.is_leaf:
                self._outside.watch(tensor, None)

        self.inputs, forced = self._inputs_of(graph, hidden=False)
        self.forces_checkpoints = bool(forced)
        """Some checkpoints run only in case they hide a target, so the graph has to be retained."""

    @contextmanager
    def steering(self, run: object, until_autograd_ends: ExitStack, *, retains_graph: bool) -> Iterator[None]:
        """Steer the backwards that the pass `run` makes within."""

        def patch(name: str, handler: Stock) -> None:
            def within_run(stock: Any, _instance: Any, args: Any, kwargs: Any) -> Any:
                is_ours = autograd.current_pass() is run and autograd.current_task() != -1
                return handler(stock, *args, **kwargs) if is_ours else stock(*args, **kwargs)

            stack.enter_context(wrapt.scoped_function_wrapper(torch.autograd, name, within_run))

        with ExitStack() as stack:
            # Before any reduction, since ZeRO-0 reduces every `.grad` of its module, trained or not.
            until_autograd_ends.callback(self._outside.settle)
            stack.callback(self._outside.settle)  # If autograd never starts.
            if self._restricted:
                # DeepSpeed's non-reentrant checkpoint asks too, and does not show in the graph.
                patch("_is_checkpoint_valid", lambda _stock: True)
            if self._graph.has_custom:
                patch("backward", self._steer_hidden_graph)
            for attributes in map(vars, self._graph.reentrant if retains_graph else ()):
                kept = {key: attributes[key] for key in CHECKPOINT_INPUTS if key in attributes}
                stack.callback(attributes.update, kept)
            yield

    def _steer_hidden_graph(self, wrapped: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        reentrant.note_inner_backward(autograd.current_node())
        if kwargs.get("inputs") is not None:
            return wrapped(tensors, *args, **kwargs)
        roots = [tensors] if isinstance(tensors, Tensor) else tensors
        graph = Graph.behind(node_of(root) for root in roots)
        inputs, _ = self._inputs_of(graph, hidden=True)
        if self._restricted:
            if not inputs:
                return None
            kwargs["inputs"] = inputs
        return wrapped(tensors, *args, **kwargs)

    def _inputs_of(self, graph: Graph, *, hidden: bool) -> tuple[list[Any], list[Node]]:
        """What autograd is to be given as `inputs`, and the checkpoints in it that are forced to run."""
        ends = {node: leaf for node, leaf in graph.leaves.items() if self._wants(leaf, hidden=hidden)}
        ends.update({tensor.grad_fn: tensor for tensor in self._interior if tensor.grad_fn in graph.nodes})
        forced: list[Node] = []
        if self._restricted and graph.reentrant:
            on_the_way = graph.leading_to(ends)
            forced = [node for node in graph.reentrant if node not in on_the_way]
        return [*ends.values(), *(GradientEdge(node, 0) for node in forced)], forced

    def _wants(self, leaf: Tensor, *, hidden: bool) -> bool:
        key = id(leaf)
        if not leaf.requires_grad:
            return False
        if key in self._trained_ids:
            return True
        trainers = [controller for controller in self._trainers if key in controller.trained]
        if trainers:
            if self._on_withheld is not None:
                for controller in trainers:
                    self._on_withheld(controller)
            return False
        is_target = self._targets.any_tensor or key in self._tensor_ids
        may_be_checkpoint_input = hidden and not isinstance(leaf, torch.nn.Parameter)
        if is_target or may_be_checkpoint_input:
            self._outside.watch(leaf, self._outside_factor if is_target else None)
        return is_target or may_be_checkpoint_input


class _OutsideGradients:
    """The gradients of tensors that no engine trains. Each is set aside, and the new one added unscaled.

    It holds the tensors weakly. Inside a reentrant checkpoint, the stand-ins for the checkpoint's
    inputs look like any other leaf and need their gradient as it comes, but they are gone by the end.
    """

    def __init__(self) -> None:
        self._earlier = WeakIdKeyDictionary()

    def watch(self, tensor: Tensor, factor: float | None) -> None:
        """Have what this tensor gets multiplied by a factor. With None, it is to get nothing."""
        if factor != 1.0 and tensor not in self._earlier:
            if not tensor.is_leaf:
                tensor.retain_grad()
            self._earlier[tensor] = (tensor.grad, factor)
            tensor.grad = None

    @torch.no_grad()
    def settle(self) -> None:
        for tensor, (earlier, factor) in list(self._earlier.items()):
            grad = earlier
            if tensor.grad is not None and factor is not None:
                # Not in place: autograd may have handed the same tensor to another leaf.
                grad = tensor.grad * factor
                grad = grad if earlier is None else earlier.add_(grad)
            assign_grad(tensor, grad)
        self._earlier.clear()
