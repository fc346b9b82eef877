"""ZeRO-3's module hooks, in a backward that is pruned, repeated, or meant for another engine."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from dsdecouple.backprop import autograd, leaves, outputs, outside_uses, scalars
from dsdecouple.backprop.backward import current_pass
from dsdecouple.backprop.reentrant import is_always_reentrant, is_custom
from dsdecouple.errors import UnsupportedError
from dsdecouple.overrides import Stock, do_nothing, while_alive
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.tasks import Chore
from dsdecouple.state.values import Activity


def watch(controller: Controller) -> None:
    if controller.partitioning is not None:
        controller.partitioning.watch_modules(
            controller.cleanup,
            after_forward=while_alive(controller, _after_forward),
            before_backward=while_alive(controller, _before_backward),
            after_leaf_forward=partial(while_alive(controller, _after_leaf_forward), do_nothing),
            on_other_output=partial(while_alive(controller, outputs.watch_hidden), do_nothing),
            on_no_gradient=partial(while_alive(controller, _on_no_gradient), do_nothing),
        )
        scalars.watch(controller)
        if controller.backend.has_store:
            outside_uses.watch(controller)
            controller.store.reduction.gate_leaf_hooks(while_alive(controller, _leaf_hook))


def _is_exact(controller: Controller) -> bool:
    """Whether the engine is driven, or has no optimizer and so may serve another that is."""
    if controller.backend.has_optimizer:
        return controller.is_driven
    return any(each.is_driven for each in registry.controllers())


def _after_leaf_forward(
    controller: Controller, _stock: object, module: nn.Module, args: object, kwargs: object, output: object
) -> object:
    if torch.is_grad_enabled() and controller.engine.seq_dp_world_size > 1 and _is_exact(controller):
        return leaves.tie_outputs(module, (args, kwargs), output)
    return None


def _on_no_gradient(controller: Controller, _stock: object) -> Callable[[Any], None] | None:
    return _pass_on if _is_exact(controller) else None


def _pass_on(node: object) -> None:
    leaves.pass_no_gradient_on(node, through_all=False)


def _after_forward(controller: Controller, stock: Callable[[nn.Module], None], module: nn.Module) -> None:
    partitioning, running = controller.partitioning, current_pass()
    assert partitioning is not None
    if running is not None and _is_recomputing() and not partitioning.is_in_module_backward:
        # A non-reentrant checkpoint around the whole engine saves frozen parameters themselves, and ZeRO-3
        # keeps those gathered only for a checkpoint inside the model.
        frozen = [param for param in module.parameters(recurse=False) if not param.requires_grad]
        if frozen:
            running.enter_zero3(controller)
            running.until_autograd_ends.enter_context(controller.weight_edits.holding(frozen))
    stock(module)


def _is_recomputing() -> bool:
    """Whether a non-reentrant checkpoint is running this forward."""
    node = autograd.current_node()
    return autograd.current_task() != -1 and not (is_custom(node) and is_always_reentrant(node))


def _before_backward(controller: Controller, stock: Callable[[nn.Module], None], module: nn.Module) -> None:
    partitioning, task = controller.partitioning, autograd.current_task()
    assert partitioning is not None
    if torch.is_grad_enabled():  # Within a backward, that means create_graph=True.
        if partitioning.releases_any(module):
            if (refusal := controller.backend.refusal_to_gather) is not None:  # The remedy below is barred.
                raise UnsupportedError(refusal._replace(remedy="Turn that off.").message("A double backward"))
            raise UnsupportedError(
                "A backward with create_graph=True needs ZeRO-3 parameters to stay whole. Put the forward, "
                "torch.autograd.grad() and the backward inside `with engine.keep_gathered():`."
            )
        partitioning.note_graph_created()
    lacks_epilogue = autograd.is_restricted() and controller.activity is not Activity.BACKWARD
    if (running := current_pass()) is not None:
        running.enter_zero3(controller)
    elif lacks_epilogue and controller.tasks.claim(Chore.RELEASE_AT_THE_END, task):  # As in autograd.grad().
        autograd.after_this_backward(partitioning.release_unused)
        autograd.after_this_backward(partitioning.save_release_counts())
    for each in registry.controllers():
        if each.is_supported:
            each.store.reduction.reduce_finished_leaves()
    if not (partitioning.is_entered_leaf(module) and _is_exact(controller)):  # Ranks differ in their outputs.
        stock(module)


def _leaf_hook(controller: Controller, stock: Stock, *args: Any) -> None:
    """Run a leaf module's hook if its engine takes part. Else the epilogue finds any gradients."""
    running = current_pass()
    is_alone = running is None and controller.activity is Activity.BACKWARD
    takes_part = is_alone or (running is not None and controller in running.factors)
    if not controller.is_supported or (takes_part and controller.store.reduction.prepare_leaf(stock)):
        stock(*args)


def linear_backward(stock: Stock, _instance: None, context: Any, *grads: Any) -> Any:
    """The backward of ZeRO-3's `F.linear`, without the gradients that nobody has asked for."""
    return stock(_PrunedContext(context) if autograd.is_restricted() else context, *grads)


class _PrunedContext:
    def __init__(self, context: Any) -> None:
        self._context = context
        needed = [autograd.needs(node) for node, _ in context.next_functions]
        self.needs_input_grad = (*needed, False)  # Without a bias there is no third edge.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)
