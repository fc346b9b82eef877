"""Hooks on an engine's parameters and outputs. With no `Pass`, they follow a backward that torch started."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from dsdecouple.backend.params import native_grads
from dsdecouple.backprop import autograd, branches, empty_parameters
from dsdecouple.backprop.backward import current_pass
from dsdecouple.backprop.graph import Graph
from dsdecouple.overrides import Stock
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.tasks import Chore
from dsdecouple.state.values import Activity, Fault


def watch_parameters(controller: Controller) -> None:
    reference = weakref.ref(controller)

    def hook(index: int, grad: Tensor | None) -> Tensor | None:
        alive = reference()
        if alive is None:
            return None
        store = alive.store
        is_plain = store.reduction.plain_task == autograd.current_task() and store.params[index].requires_grad
        if is_plain and grad is not None and store.reduction.note_plain(index, grad):
            return None
        return _on_gradient(alive, index, grad)

    controller.store.hook_parameters(hook)


def _on_gradient(controller: Controller, index: int, grad: Tensor | None) -> Tensor | None:
    if not controller.is_supported or not controller.store.params[index].requires_grad:
        return None
    store = controller.store
    controller.require_outside_gathered_grads("A backward")
    if controller.partitioning is not None:
        empty_parameters.check_gradient(controller, store.params[index], grad)
    if (running := current_pass()) is not None:
        return running.on_gradient(controller, index, grad)
    if not autograd.is_accumulating():
        return None
    if controller.activity is not Activity.BACKWARD:
        # It went past engine.forward, so DeepSpeed runs neither prologue nor epilogue.
        if not store.gradients.is_open:
            _join(controller)
        branches.reduce_at_the_end(controller)
        if index not in store.gradients.with_gradient:
            store.gradients.expect([index])
        if store.loss_scale.active and not controller.backend.is_scaled_by_hand:
            controller.fault_found(Fault.NOT_SCALED)
    store.reduction.note_used(index, grad)
    store.reduction.before_accumulation(index, grad)
    return None


def prologue(stock: Stock, engine: Any) -> None:
    controller = registry.find(engine)
    if controller is None or controller.backend.hooks_pass_through:
        stock()
    elif _is_silenced(controller):
        return
    elif controller.is_supported:
        controller.backward_began(partial(_join, controller))
    else:
        stock()


def output_gradient(stock: Callable[[Tensor], Tensor], engine: Any, grad: Tensor) -> Tensor:
    controller = registry.find(engine)
    if controller is None or controller.backend.hooks_pass_through:
        return stock(grad)
    if _is_silenced(controller):
        return grad
    if controller.is_supported:  # Stock runs the prologue only in the first backward over a graph.
        controller.backward_began(partial(_join, controller))
    if not controller.is_refused and controller.backend.accumulation_steps > 1:
        _note_division(controller)
    return stock(grad)


def epilogue(stock: Stock, engine: Any) -> None:
    controller = registry.find(engine)
    if controller is None or controller.backend.is_delegating or not controller.is_supported:
        stock()
    elif current_pass() is None:
        controller.backward_ended()


def reduction(stock: Stock, engine: Any, *args: Any, **kwargs: Any) -> None:
    controller = registry.find(engine)
    if controller is None or not controller.is_supported:
        stock(*args, **kwargs)
        return
    with native_grads, controller.store.gradients.reducing():
        stock(*args, **kwargs)


@contextmanager
def coalescing(stock: Stock, engine: Any) -> Iterator[None]:
    """`coalesce_grad_reduction()`, whose backwards are reduced at the end of the block."""
    with stock():
        yield
    if (controller := registry.find(engine)) is not None and controller.window.backwards:
        controller.backward_returned()


def _join(controller: Controller) -> None:
    if not any(each.tasks.has_done(Chore.JOIN, autograd.current_task()) for each in registry.controllers()):
        controller.layout.backward_coming()
    branches.join(controller, _reached(controller))
    is_seen = controller.is_driven or controller.whole_grads.is_on
    if is_seen and autograd.current_task() != -1 and not autograd.is_nested():
        # Twice, so as to come after the callbacks that DeepSpeed has yet to queue.
        autograd.after_this_backward(partial(autograd.after_this_backward, _return))


def _return() -> None:
    for controller in registry.controllers():  # This order is the same on every rank.
        controller.backward_returned()


def _reached(controller: Controller) -> list[int] | None:
    """The parameters that a backward started by torch gives a gradient, or None for all."""
    if not autograd.is_restricted():
        return None
    params = controller.store.params if controller.backend.has_store else []
    return [index for index, param in enumerate(params) if autograd.accumulates_into(param)]


def _is_silenced(controller: Controller) -> bool:
    """Whether the hooks that `engine.forward` put on its outputs are to do nothing."""
    running, is_refused = current_pass(), controller.is_refused
    if running is None:
        return not is_refused and controller.activity is not Activity.BACKWARD and _reached(controller) == []
    if is_refused and not running.restricted and running.stock_caller is None and controller.trained:
        controller.require_supported("dsdecouple.backward()")
    return running.restricted or running.stock_caller is None or not is_refused


def _note_division(divider: Controller) -> None:
    """Find a `tensor.backward()` that stock divides by the accumulation steps at two engine outputs."""
    task, node = autograd.current_task(), autograd.current_node()
    assert node is not None
    if not divider.tasks.dividing_nodes(task):
        autograd.after_this_backward(divider.tasks.forget_divisions)
    earlier = [node for each in registry.controllers() for node in each.tasks.dividing_nodes(task)]
    if node not in earlier and node in Graph.behind(earlier).nodes:
        leaves = {id(leaf) for leaf in Graph.behind([node]).leaves.values()}
        for controller in registry.controllers():
            if not leaves.isdisjoint(controller.trained):
                controller.fault_found(Fault.DIVIDED_TWICE)
    divider.tasks.note_division(task, node)
