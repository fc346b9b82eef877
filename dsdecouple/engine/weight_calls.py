"""Wraps DeepSpeed's calls that partition, gather, release or move weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from dsdecouple import activation, rendezvous
from dsdecouple.backend import partitions
from dsdecouple.backend.compiler import eager
from dsdecouple.backend.params import as_in_stock, native_grads
from dsdecouple.backend.partitioning import is_transforming, order_gathers_after_writes
from dsdecouple.backprop import autograd
from dsdecouple.engine import precision
from dsdecouple.errors import cannot_transform
from dsdecouple.overrides import Stock, overridden
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.weights import partitioned, real
from dsdecouple.weights.stamps import edited_differently

_BLOCK = "_dsdecouple_block"
_is_making_engine = ContextVar("is_making_engine", default=False)


def partition(stock: Stock, init: object, param: Tensor) -> None:
    """`zero.Init` takes a parameter."""
    stock(param)
    precision.note_partitioned(init, param)
    weights = partitioned.weights_among([param])
    if activation.drives_from_the_start() and not _is_making_engine.get() and weights[0].is_in_memory:
        real.make_real(weights, begins_setup=True)
    else:
        real.let_wait(weights)


@contextmanager
def making_engine(model: object) -> Iterator[None]:
    """Settle the edits that a model has had so far, and show DeepSpeed's set-up its own parameters."""
    params = list(model.parameters()) if isinstance(model, nn.Module) else []
    real_ones = [weight for weight in partitioned.weights_among(params) if weight.is_real]
    if real_ones and (differing := partitioned.compare_edits({})):
        raise edited_differently(differing)
    for weight in real_ones:  # DeepSpeed moves no partitioned model, and gathers to where it is.
        weight.convert(weight.dtype, partitions.compute_device())
    if isinstance(model, nn.Module):
        partitions.keep_attributes_on_compiled(model)
    token = _is_making_engine.set(True)
    try:
        with as_in_stock(params), native_grads:
            yield
    finally:
        _is_making_engine.reset(token)


def take_weights(controller: Controller) -> bool:
    """Leave an engine's parameters as its loop so far expects them. Returns whether any stays real."""
    weights = controller.weight_edits.partitioned
    if controller.backend.refusal is not None or not activation.drives_from_the_start():
        others = [each for each in registry.controllers() if each.has_real_weights]
        kept = {weight for each in others for weight in each.weight_edits.partitioned}
        real.make_stock(weight for weight in weights if weight not in kept)
    real.let_wait(weights)
    if controller.backend.has_optimizer or controller.backend.refusal is not None:
        real.stop_waiting(weights)
    return any(weight.is_real for weight in weights)


def before_forward(controller: Controller) -> None:
    """Ahead of ZeRO-3's hooks, refuse a transform that they cannot follow, or a rank's own skip."""
    if controller.partitioning is not None:
        if is_transforming():
            raise cannot_transform()
        if torch.is_grad_enabled():
            _meet_ahead_of_gathers(controller)


@eager
def _meet_ahead_of_gathers(controller: Controller) -> None:
    weights = controller.weight_edits.partitioned
    # One rank may run a model alone whose weights are held whole.
    if weights and not weights[0].blocks and autograd.current_task() == -1:
        for each in rendezvous.within(weights[0].readers):
            if each.updates_due and each.is_in_its_thread:
                each.wait(rendezvous.Purpose("a forward"))


def save(stock: Stock, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if (controller := registry.find(engine)) is not None:
        controller.require_complete_update("This save")
        if controller.partitioning is not None:  # Below ZeRO-3, rank 0 may save alone.
            controller.require_same_edits()
    return release(stock, engine, *args, **kwargs)


def release(stock: Stock, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if (controller := registry.find(engine)) is None:
        return stock(*args, **kwargs)
    controller.weight_edits.sync_masters()
    alive = registry.controllers()
    for each in alive:  # Another engine's parameters may be in this one's module.
        each.weight_edits.before_release()
    with as_in_stock(engine.param_names), native_grads:
        result = stock(*args, **kwargs)
    if controller.partitioning is not None and controller.has_real_weights:
        controller.weight_edits.start_afresh()  # A save writes the partitions with what they have.
    for each in alive:
        each.weight_edits.after_release()
    return result


def move_states(stock: Stock, engine: Any, *args: Any, **kwargs: Any) -> None:
    controller = registry.find(engine)
    if controller is None or not controller.backend.has_store:
        stock(*args, **kwargs)
        return
    controller.whole_grads.states_will_move()
    controller.weight_edits.before_release()
    with as_in_stock(engine.param_names), native_grads:
        stock(*args, **kwargs)
    order_gathers_after_writes()
    controller.store.gradients.follow_buffers()
    controller.whole_grads.states_moved()


def enter_gathered(stock: Stock, block: Any) -> None:
    """Enter `deepspeed.zero.GatheredParameters`, inside which real parameters are plain tensors."""
    weights = partitioned.weights_among(block.params) if block.enabled else []
    real_ones = [weight for weight in weights if weight.is_real]
    for weight in real_ones:
        weight.before_write()  # Stock would take one that is being prefetched for gathered.
    stock()
    vars(block)[_BLOCK] = stack = ExitStack()
    stack.enter_context(partitioned.block(real_ones, compares=not _are_in_setup(real_ones)))


def leave_gathered(stock: Stock, block: Any, *exception: Any) -> Any:
    """Leave it, keeping the edits to real parameters, and what is held gathered."""
    if not block.enabled:
        return stock(*exception)
    weights, alive = partitioned.weights_among(block.params), registry.controllers()
    with vars(block).pop(_BLOCK, ExitStack()), ExitStack() as stack:
        modifiers = partitions.modifiers_of(block) or ([0] * len(weights) if _are_in_setup(weights) else [])
        if modifiers and all(weight.is_real and weight.is_in_memory for weight in weights):
            # The modifier may touch other weights too.
            rendezvous.serve_others("the end of GatheredParameters", weights[0].readers)
            stack.enter_context(partitioned.storing_from(dict(zip(weights, modifiers, strict=True))))
            stack.enter_context(overridden(block, src_rank=None))
        else:
            partitioned.store_edits(weights)
        for controller in alive:
            controller.weight_edits.forget_weight_buffers()
        result = stock(*exception)
    order_gathers_after_writes()
    for controller in alive:
        controller.weight_edits.after_release()
    return result


def _are_in_setup(weights: list[partitioned.Weight]) -> bool:
    return all(weight.is_real and weight.is_in_setup for weight in weights)
