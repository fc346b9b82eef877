"""Sends `step()` and `zero_grad()` of engines, optimizers and modules to the phases or the stock loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dsdecouple import arguments
from dsdecouple.backend.params import native_grads
from dsdecouple.engine import changes, optimizer_calls, optimizer_checkpoints, stock_loop, update
from dsdecouple.engine.api import Engine
from dsdecouple.engine.closures import check_closure
from dsdecouple.optimizers.groups import nested
from dsdecouple.optimizers.methods import own_methods
from dsdecouple.overrides import Stock, added, do_nothing, intercept, while_alive
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.values import Activity


def engine_step(stock: Stock, engine: Engine, *args: Any, **kwargs: Any) -> None:
    controller = registry.find(engine)
    if controller is None or _passes_through(controller):
        stock(*args, **kwargs)
    elif controller.stock_loop.is_over:
        update.step(controller, *args, **kwargs)
    else:
        controller.require_outside_gathered_grads("step()")
        phases = partial(update.step, controller, *args, **kwargs)
        stock_loop.step(controller, partial(stock, *args, **kwargs), phases)


def engine_zero_grad(stock: Stock, engine: Engine, set_to_none: object = True) -> None:
    controller, set_to_none = registry.find(engine), arguments.flag("set_to_none", set_to_none)
    if controller is None or _passes_through(controller):
        stock()
    else:
        _zero_grad(controller, stock, set_to_none, survives=_survives(controller, of_optimizer=False))
        update.drop_untrained_gradients(controller)


def module_zero_grad(stock: Stock, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """Any module's `zero_grad()`, which has to reach the gradients that ZeRO keeps outside `.grad`."""
    supported = [each for each in registry.controllers() if each.is_supported]
    ids = {id(param) for param in module.parameters()} if supported else set()
    for controller in (each for each in supported if each.activity is not Activity.GATHERED_GRADS):
        if indices := sorted(controller.store.index_of[key] for key in ids & controller.trained.keys()):
            _zero_part(controller, indices, set_to_none=_set_to_none(*args, **kwargs))
    with native_grads:
        stock(*args, **kwargs)


def set_train_batch_size(stock: Stock, engine: Engine, *args: Any, **kwargs: Any) -> None:
    """Keep the boundaries, which a count modulo the accumulation steps gives, where those steps change."""
    controller = registry.find(engine)
    was_aligned = controller is not None and controller.backend.is_between_windows()
    stock(*args, **kwargs)
    if controller is not None and was_aligned and controller.is_driven:
        controller.backend.align_count()


def watch_optimizers(controller: Controller) -> None:
    def redirect(optimizer: object, name: str, handler: Stock) -> None:
        def if_supported(alive: Controller, stock: Stock, *args: Any, **kwargs: Any) -> Any:
            # Stock's `engine.step()` reaches the stock loop through the returned optimizer.
            is_awaited = handler is _optimizer_step and alive.stock_loop.is_in_step
            if _passes_through(alive) and not is_awaited:
                return stock(*args, **kwargs)
            return handler(alive, stock, *args, **kwargs)

        controller.cleanup.callback(intercept(optimizer, name, while_alive(controller, if_supported)))

    returned, inner = controller.store.optimizer, controller.store.inner_optimizer
    redirect(returned, "step", _optimizer_step)
    redirect(returned, "zero_grad", _optimizer_zero_grad)
    for each in nested(controller.engine.basic_optimizer):
        for name in own_methods(each):
            redirect(each, name, partial(optimizer_calls.own_method, name))
    if inner is not returned:
        redirect(returned, "state_dict", optimizer_checkpoints.state_dict)
        redirect(returned, "load_state_dict", optimizer_checkpoints.load_state_dict)
        for each in {inner, controller.engine.basic_optimizer}:  # They differ where ZeRO has built it anew.
            redirect(each, "step", _inner_step)
            redirect(each, "zero_grad", _inner_zero_grad)
        if inner is not controller.engine.basic_optimizer:
            redirect(inner, "add_param_group", _add_to_basic)
        add = partial(while_alive(controller, _add_to_wrapper), do_nothing)
        controller.cleanup.enter_context(added(returned, add_param_group=add))
    redirect(controller.engine.basic_optimizer, "add_param_group", changes.add_param_group)


def _passes_through(controller: Controller) -> bool:
    return controller.backend.is_delegating or not controller.is_supported


# Of the optimizer that `deepspeed.initialize` returned.


def _optimizer_step(controller: Controller, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    is_stocks = not controller.is_driven and not stock_loop.needs_phases(controller)
    if is_stocks or controller.stock_loop.is_in_step:
        return stock_loop.optimizer_step(controller, partial(stock, *args, **kwargs))
    if (
        controller.is_driven
        and not controller.stock_loop.is_over
        and not controller.store.masters.are_the_params
    ):
        return _step_as_wrapper(controller, *args, **kwargs)
    return _step_with_closure(controller.engine, *args, **kwargs)


def _add_to_wrapper(controller: Controller, stock: Stock, param_group: Any) -> None:
    """A method that DeepSpeed's wrappers lack, so no stock loop calls it."""
    controller.require_ready("add_param_group()", is_phase=True)
    controller.start_driving()
    _add_to_basic(controller, stock, param_group)


def _step_as_wrapper(controller: Controller, closure: Callable[[], Any] | None = None) -> Any:
    """Under the `phases` opt-in, also clip and zero, as a stock loop counts on a wrapper's `step()` to."""
    loss = _run_closure(controller.engine, closure)
    with controller.stock_loop.going_on():
        controller.require_ready("step()", is_phase=True)
        changes.follow(controller, "step()")
        update.clip_as_configured(controller)
        Engine.optimizer_step(controller.engine, step_scheduler=False)
    controller.zero_grad()
    return loss


def _optimizer_zero_grad(controller: Controller, stock: Stock, *args: Any, **kwargs: Any) -> None:
    set_to_none = _set_to_none(*args, **kwargs)
    survives = _survives(controller, of_optimizer=True)
    _zero_grad(controller, partial(stock, *args, **kwargs), set_to_none, survives=survives)
    controller.zero_grad_outside(set_to_none=set_to_none)


# Of the optimizer inside DeepSpeed's wrapper, which sees only master weights and finds no gradient.


def _inner_step(controller: Controller, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    if not controller.is_driven and not stock_loop.needs_phases(controller):
        return stock(*args, **kwargs)
    return _step_with_closure(controller.engine, *args, **kwargs)


def _inner_zero_grad(controller: Controller, stock: Stock, *args: Any, **kwargs: Any) -> None:
    if controller.is_driven or controller.whole_grads.has_gathered:
        _zero_grad(controller, do_nothing, _set_to_none(*args, **kwargs), survives=True)
        controller.zero_grad_outside(set_to_none=_set_to_none(*args, **kwargs))
    else:
        stock_loop.note_ignored_zero_grad(controller)
        stock(*args, **kwargs)


def _add_to_basic(controller: Controller, _stock: Stock, param_group: Any) -> None:
    controller.engine.basic_optimizer.add_param_group(param_group)


def _step_with_closure(engine: Engine, closure: Callable[[], Any] | None = None) -> Any:
    loss = _run_closure(engine, closure)
    applied = Engine.optimizer_step(engine, step_scheduler=False)
    return applied if closure is None else loss


def _run_closure(engine: Engine, closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    check_closure(engine)
    with torch.enable_grad():
        return closure()


def _zero_grad(controller: Controller, stock: Stock, set_to_none: bool, *, survives: bool) -> None:
    """Drop all of the gradient. `survives` is whether it would survive this call in stock."""
    is_seen = controller.is_driven or controller.whole_grads.has_gathered
    drop = partial(_drop_gradient if is_seen else Controller.zero_grad, controller, set_to_none=set_to_none)
    if controller.stock_loop.is_over:
        drop()
    else:
        stock_loop.zero_grad(controller, stock, drop, survives=survives)


def _survives(controller: Controller, *, of_optimizer: bool) -> bool:
    return controller.store.gradients.survives_stock_zero_grad(of_optimizer=of_optimizer)


def _zero_part(controller: Controller, indices: list[int], *, set_to_none: bool) -> None:
    store = controller.store
    if not (controller.is_driven or controller.whole_grads.has_gathered):
        stock_loop.before_module_zero_grad(controller, indices)
    elif set(indices).issuperset(
        range(len(store.params)) if store.gradients.uses_dot_grad else store.gradients.with_gradient
    ):
        _zero_grad(controller, do_nothing, set_to_none, survives=_survives(controller, of_optimizer=False))
    elif store.gradients.uses_dot_grad or not store.gradients.with_gradient.isdisjoint(indices):
        controller.require_idle("zero_grad() on a part of the model")
        controller.dot_grads.await_reads(completes=False)
        store.gradients.collect(indices)
        (controller.ledger.drop if set_to_none else controller.ledger.zero)(indices)


def _drop_gradient(controller: Controller, *, set_to_none: bool) -> None:
    controller.require_outside_gathered_grads("zero_grad()")
    is_interrupted = controller.is_unreadable or controller.activity is Activity.BACKWARD
    controller.ledger.agreement.zero_grad_coming(
        is_interrupted=is_interrupted and controller.backend.is_at_boundary()
    )
    controller.zero_grad(set_to_none=set_to_none)


def _set_to_none(set_to_none: object = True) -> bool:
    return arguments.flag("set_to_none", set_to_none)
