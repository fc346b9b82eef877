"""Exceptions inside an update, such as Ctrl-C or a lack of memory."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from deepspeed import DeepSpeedEngine

from dsdecouple.overrides import intercept
from dsdecouple.phases import zeroing
from dsdecouple.state import EngineState

_GRADIENT_LOST = (
    "An exception interrupted the last update before any weight moved, and its gradient is lost. "
    "Call engine.zero_grad() on every rank first."
)


@contextmanager
def guarding_weights(state: EngineState) -> Iterator[None]:
    """After an exception once the inner optimizer has begun, refuse updates and saves until a load.

    Weights, master weights and moments may then disagree, and differently on each rank. An optimizer
    without a wrapper has no such copies, and is left as it would be on DDP.
    """
    store = state.store
    if store.updates_in_place:
        yield
        return
    # The wrappers set these for each step of the inner optimizer, and put them back only if it returns.
    groups = [(optimizer, optimizer.param_groups) for optimizer in store.inner_optimizers]
    params = [(group, group["params"]) for _, each in groups for group in each]
    grads = [master.tensor.grad for master in store.masters]
    has_begun = False

    def step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal has_begun
        has_begun = True
        return original(*args, **kwargs)

    try:
        with ExitStack() as stack:
            for optimizer in store.inner_optimizers:
                stack.callback(intercept(optimizer, "step", step))
            yield
    except BaseException:
        for optimizer, own_groups in groups:
            optimizer.param_groups = own_groups
        for group, own_params in params:
            group["params"] = own_params
        for master, grad in zip(store.masters, grads, strict=True):
            master.tensor.grad = grad
        close_step(state.engine)
        if has_begun:
            state.is_half_updated = True
            zeroing.discard(state)
        raise


@contextmanager
def guarding_gradient(state: EngineState) -> Iterator[None]:
    """A wrapper takes the gradient apart as it prepares its step, so the phases cannot try that again."""
    try:
        yield
    except BaseException:
        if not (state.store.updates_in_place or state.is_half_updated):
            zeroing.discard(state)
            state.window.fault = _GRADIENT_LOST
        raise


def close_step(engine: DeepSpeedEngine) -> None:
    """Stop what `engine.step()` has set going. A timer that is still running refuses its next start."""
    engine._running_engine_step = False
    for timer in engine.timers.get_timers().values():
        timer.reset()
