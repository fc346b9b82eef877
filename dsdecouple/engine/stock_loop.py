"""`step()` and `zero_grad()` in a loop that has made no phase call.

Each runs DeepSpeed's own method, which it is given as `stock`, to keep its bits. That is unless it would be
wrong, or the `phases` opt-in drives the engine.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from dsdecouple.errors import PhaseOrderError
from dsdecouple.overrides import Stock, do_nothing
from dsdecouple.state.controller import Controller
from dsdecouple.state.values import Activity, Fault, Progress


def needs_phases(controller: Controller) -> bool:
    """Whether stock's update would get this window wrong, or the state that earlier ones have left."""
    loop, view = controller.stock_loop, controller.view
    may_be_edited = loop.is_edited or controller.whole_grads.has_gathered
    return may_be_edited or (view is not None and (loop.has_seen_inputs or not view.has_deepspeed_layout))


def step(controller: Controller, stock: Stock, phases: Callable[[], None]) -> None:
    """The engine's `step()`. It calls `phases` where stock's update will not do."""
    loop, backend = controller.stock_loop, controller.backend
    boundary = backend.is_at_boundary()
    if loop.is_emptied and (boundary or not loop.is_accumulating):
        raise PhaseOrderError(
            "step() has nothing to apply, because zero_grad() dropped the gradient after the backward. "
            "Call zero_grad() before the backward or after step(). To skip an update, use "
            "accumulation_boundary() and optimizer_step()."
        )
    if controller.is_driven or (boundary and _stock_update_is_wrong(controller)):
        phases()
        if not boundary:
            loop.micro_batch_ended()
        return
    updates = boundary and not backend.in_no_sync
    if updates:
        controller.require_not_withheld()
        _prepare_update(controller)
    with backend.skipping_reduction() if updates else nullcontext(), backend.delegating(), loop.in_step():
        stock()
    if boundary:
        controller.stock_updated()  # A GradScaler skips the optimizer's step after an overflow.
        controller.weight_edits.after_update()
    else:
        controller.micro_batch_ended(Progress.OPEN)
        loop.micro_batch_ended()


def optimizer_step(controller: Controller, stock: Stock) -> Any:
    """The `step()` of the optimizer that `deepspeed.initialize` returned, from the engine or the loop."""
    if controller.stock_loop.is_in_step:
        with _in_update(controller):
            return stock()
    _prepare_update(controller)
    # A wrapper calls its own zero_grad(). A torch optimizer calls only the loop's closure.
    within = nullcontext() if controller.store.masters.are_the_params else controller.backend.delegating()
    with within, _in_update(controller):
        result = stock()
    controller.weight_edits.after_update()
    return result


def zero_grad(controller: Controller, stock: Stock, drop: Callable[[], None], *, survives: bool) -> None:
    """A `zero_grad()` that `drop` carries out, unless it is in an open window and stock would ignore it."""
    loop, backend = controller.stock_loop, controller.backend
    is_broken = controller.fault is Fault.INTERRUPTED_BACKWARD or controller.activity is Activity.BACKWARD
    is_held_open = loop.is_accumulating or backend.is_boundary_held_off
    if is_held_open and controller.window.had_backward and not is_broken:
        controller.warn_once(
            "zero_grad() was called in the middle of an accumulation window. It does what it does in "
            "stock DeepSpeed, where the ZeRO stage decides whether the gradient is dropped. Call it once "
            "per update, or use accumulation_boundary(), after which it always drops the gradient."
        )
        if survives:
            with backend.delegating():
                (do_nothing if controller.is_driven else stock)()
            return
    with loop.emptying(had_backward=bool(controller.window.backwards)):
        drop()


def before_module_zero_grad(controller: Controller, indices: list[int]) -> None:
    """Follow the `zero_grad()` of a module with these parameters, which sees only `.grad`."""
    gradients = controller.store.gradients
    if gradients.uses_dot_grad or gradients.with_gradient.isdisjoint(indices):
        return
    if gradients.survives_stock_zero_grad(of_optimizer=False):
        note_ignored_zero_grad(controller)
    elif gradients.has_been_read:  # That has moved the gradient out of `.grad`, where stock drops it.
        controller.ledger.drop(indices)


def note_ignored_zero_grad(controller: Controller) -> None:
    if controller.fault is None and controller.has_gradient():
        controller.fault_found(Fault.IGNORED_ZERO_GRAD)


def _stock_update_is_wrong(controller: Controller) -> bool:
    if needs_phases(controller):
        return True
    if controller.fault is not None:
        return False
    if controller.stock_loop.has_seen_inputs and not controller.store.gradients.has_gradient():
        return True
    return controller.ledger.overflowed or controller.store.loss_scale.stock_clips_scaled


def _prepare_update(controller: Controller) -> None:
    gradients = controller.store.gradients
    controller.require_complete_update("This step")
    if message := gradients.lost_edit():
        controller.warn_once(message)
    is_unknown = controller.activity is Activity.BACKWARD or controller.fault is Fault.UNSEEN_BACKWARD
    if not (is_unknown or _steps_locally(controller)):
        gradients.restore_for_stock()
    controller.weight_edits.sync_masters()
    controller.require_same_edits()
    controller.stock_will_step()


def _steps_locally(controller: Controller) -> bool:
    """Whether the loop means to step on this rank's own gradient, as local SGD does on ZeRO-0."""
    gradients = controller.store.gradients
    return controller.stock_loop.skips_reduction and gradients.uses_dot_grad and not gradients.has_been_read


@contextmanager
def _in_update(controller: Controller) -> Iterator[None]:
    store, last_skipped = controller.store, controller.skips.last
    # With one group, an exception cannot part one group from the next, so the loop goes on as in stock.
    can_be_partial = store.masters.has_several_groups and not store.masters.are_the_params
    guard = controller.backend.guarding_stock_update(controller.half_updated)
    # A rank that steps by itself may be the only one to skip.
    on_overflow = do_nothing if _steps_locally(controller) else controller.skips.note_skipped
    try:
        with store.in_stock_update(on_overflow), guard if can_be_partial else nullcontext():
            yield
    except BaseException:
        if store.gradients.is_freed_in_stock_step:
            controller.stock_updated()
        raise
    if controller.skips.last is last_skipped:
        controller.skips.note_applied()
    controller.stock_updated()
