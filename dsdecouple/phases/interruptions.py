"""Exceptions inside an update, such as Ctrl-C or a lack of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from deepspeed import DeepSpeedEngine

from dsdecouple.phases import zeroing
from dsdecouple.state import EngineState

_GRADIENT_LOST = (
    "An exception interrupted the last update before any weight moved, and its gradient is lost. "
    "Call engine.zero_grad() on every rank first."
)


@contextmanager
def guarding_update(state: EngineState) -> Iterator[None]:
    """After an exception within, the engine takes backwards and a checkpoint, but no update or save.

    Its weights, master weights and moments may then disagree, and differently on each rank. An optimizer
    without a wrapper has no such copies, and is left as it would be on DDP. Before the inner optimizer's
    first step, only the gradient is lost.
    """
    store = state.store
    if store.updates_in_place:
        yield
        return
    # The wrappers set these for each step of the inner optimizer, and put them back only if it returns.
    groups = [(optimizer, optimizer.param_groups) for optimizer in store.inner_optimizers]
    params = [(group, group["params"]) for _, each in groups for group in each]
    grads = [master.tensor.grad for master in store.masters]
    steps_before = state.inner_steps
    try:
        yield
    except BaseException:
        has_begun = state.inner_steps > steps_before
        state.is_half_updated = has_begun
        for optimizer, own_groups in groups:
            optimizer.param_groups = own_groups
        for group, own_params in params:
            group["params"] = own_params
        for master, grad in zip(store.masters, grads, strict=True):
            master.tensor.grad = grad
        close_step(state.engine)
        zeroing.discard(state)
        state.window.fault = None if has_begun else _GRADIENT_LOST
        raise


def close_step(engine: DeepSpeedEngine) -> None:
    """Stop what `engine.step()` has set going. A timer that is still running refuses its next start."""
    engine._running_engine_step = False
    for timer in engine.timers.get_timers().values():
        timer.reset()
