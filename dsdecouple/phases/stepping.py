"""`step()` on the engine and on its optimizers: stock's in a stock loop, and otherwise the phases."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from deepspeed import DeepSpeedEngine

from dsdecouple import registry
from dsdecouple.errors import PhaseOrderError
from dsdecouple.overrides import do_nothing, overridden
from dsdecouple.phases import interruptions, phases, update, zeroing
from dsdecouple.state import EngineState


def engine_step(wrapped: Callable[..., None], engine: DeepSpeedEngine, args: Any, kwargs: Any) -> None:
    state = registry.find(engine)
    if state is None or state.delegating or not state.driven:
        wrapped(*args, **kwargs)
        return
    if state.in_gathered_grads:
        state.require_idle("step()")
    boundary = phases.is_at_boundary(engine)
    if state.window.emptied and not state.phased and (boundary or not state.window.held_open):
        raise PhaseOrderError(
            "step() has nothing to apply, because zero_grad() dropped the gradient after the backward. Call "
            "zero_grad() before the backward or after step(). To skip an update, use accumulation_boundary() "
            "and optimizer_step()."
        )
    if state.phased or (boundary and _needs_the_phases(state)):
        _remaining_phases(state, *args, **kwargs)
    else:
        _stock_step(state, lambda: wrapped(*args, **kwargs), boundary=boundary)


def _needs_the_phases(state: EngineState) -> bool:
    """Whether stock's update would be wrong, in a loop that has made no phase call."""
    window = state.window
    if window.fault is not None and not window.decoupled:
        return False
    if state.has_seen_inputs and not state.store.has_gradient():
        return True
    return window.decoupled or state.ledger.overflowed or state.store.loss_scale.stock_clips_scaled


def _remaining_phases(state: EngineState, lr_kwargs: dict[str, Any] | None = None) -> None:
    window = state.window
    phases.ready(state.engine, "step()", phase=True)
    phases.check_lr_kwargs(state.engine, lr_kwargs)
    lacks_boundary = not window.updated and window.ended_as_boundary is None
    if phases.is_at_boundary(state.engine) if lacks_boundary else window.ended_as_boundary:
        phases.check_can_update(state)
    if lacks_boundary:
        phases.end_micro_batch(state)
    if window.ended_as_boundary and not window.updated:
        threshold = state.threshold_in_step()
        if threshold > 0 and not window.clipped and state.store.has_gradient():
            phases.clip(state, threshold, 2.0, None)
        window.used_up_by_step = state.store.has_gradient()
        try:
            phases.apply_update(state, step_scheduler=True, lr_kwargs=lr_kwargs)
        except BaseException:
            if state.window.updated:  # The scheduler has raised, and stock zeroes before it steps that.
                _end_step(state)
            raise
    _end_step(state)


def _end_step(state: EngineState) -> None:
    if state.window.updated:
        zeroing.discard(state)
        if state.store.updates_in_place:  # As stock's step does, with this optimizer alone.
            zeroing.drop_untrained(state)
    state.window.next_micro_batch()


def _stock_step(state: EngineState, step: Callable[[], None], *, boundary: bool) -> None:
    engine, store = state.engine, state.store
    with ExitStack() as stack:
        if boundary and not engine.inside_no_sync_ctxt:
            phases.check_not_withheld(state)
            _hand_back(state)
            if store.has_been_read and not engine.managed_gradient_accumulation():
                # It is closed now, and stock would close it again.
                stack.enter_context(overridden(engine, allreduce_gradients=do_nothing))
                stack.enter_context(
                    overridden(store.optimizer, finalize_gradient_accumulation_boundary=do_nothing)
                )
        stack.enter_context(state.calling_deepspeed())
        stack.enter_context(overridden(state, in_stock_step=True))
        step()
    if boundary:
        _forget_gradient(state)  # A GradScaler skips the optimizer's step after an overflow.
        update.after_update(state)
    else:
        state.window.end_micro_batch()
        state.window.held_open = True


def optimizer_step(state: EngineState, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """On the optimizer that `deepspeed.initialize` returned."""
    if state.in_stock_step:
        with _in_stock_update(state):
            return original(*args, **kwargs)
    if state.delegating:
        return original(*args, **kwargs)
    if state.phased or state.window.decoupled:
        return _step_with_closure(state, *args, **kwargs)
    _hand_back(state)
    # A wrapper calls its own zero_grad(). A torch optimizer calls only the loop's closure.
    delegating = nullcontext() if state.store.updates_in_place else state.calling_deepspeed()
    with delegating, _in_stock_update(state):
        result = original(*args, **kwargs)
    update.after_update(state)
    return result


@contextmanager
def _in_stock_update(state: EngineState) -> Iterator[None]:
    store = state.store
    # With one group, an exception cannot part one group from the next, and a stock loop goes on as in stock.
    guard = interruptions.guarding_weights(state) if store.has_several_groups else nullcontext()
    try:
        with store.in_stock_update(), guard:
            yield
    except BaseException:
        if store.frees_gradient_in_step:
            _forget_gradient(state)
        raise
    _forget_gradient(state)


def inner_step(state: EngineState, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """On the optimizer inside DeepSpeed's wrapper, which by itself would find no gradient."""
    if (state.phased or state.window.decoupled) and not state.delegating:
        return _step_with_closure(state, *args, **kwargs)
    return original(*args, **kwargs)


def _step_with_closure(state: EngineState, closure: Callable[[], Any] | None = None) -> Any:
    if closure is None:
        return phases.optimizer_step(state.engine, step_scheduler=False)
    with torch.enable_grad():
        loss = closure()
    phases.optimizer_step(state.engine, step_scheduler=False)
    return loss


def _hand_back(state: EngineState) -> None:
    state.require_whole_update("This step")
    store = state.store
    # On ZeRO-0, a stock loop can mean to step on this rank's own gradient, as local SGD does.
    steps_locally = state.window.kept_local and store.exposed and not store.has_been_read
    if not state.in_backward and not steps_locally:
        store.hand_back()
    state.weight_edits.keep()


def _forget_gradient(state: EngineState) -> None:
    state.store.forget()
    state.ledger.forget()
    state.window.restart()
    state.window.fault = None


def set_train_batch_size(
    wrapped: Callable[..., None], engine: DeepSpeedEngine, args: Any, kwargs: Any
) -> None:
    """Boundaries are found by a count modulo the accumulation steps, and this changes the steps."""
    state = registry.find(engine)
    between_windows = engine.micro_steps % update.steps_per_window(engine) == 0
    wrapped(*args, **kwargs)
    if state is not None and state.phased and between_windows:
        engine.micro_steps += -engine.micro_steps % update.steps_per_window(engine)
