"""Has DeepSpeed's own `step()` do one thing: end a micro-batch, or apply a gradient as it stands.

Going through it keeps the counters, monitors, timers and the profiler true in every release.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from deepspeed import DeepSpeedEngine

from dsdecouple.gradients.left_out import sparing_left_out
from dsdecouple.overrides import do_nothing, overridden
from dsdecouple.state import EngineState


def end_micro_batch_within_window(state: EngineState) -> None:
    with overridden(state.engine, _is_gradient_accumulation_boundary=False):
        _stock_step(state, None)


def steps_per_window(engine: DeepSpeedEngine) -> int:
    return int(engine.gradient_accumulation_steps()) if engine.managed_gradient_accumulation() else 1


def restart_count(engine: DeepSpeedEngine) -> None:
    """End the micro-batch and its window. Stock finds boundaries by this count, modulo the steps."""
    steps = steps_per_window(engine)
    engine.micro_steps += steps - engine.micro_steps % steps


def apply_gradient(state: EngineState, *, step_scheduler: bool, lr_kwargs: dict[str, Any] | None) -> bool:
    engine, store = state.engine, state.store
    norm = state.ledger.norm_for_update()
    store.start_as_pytorch()
    finite = math.isfinite(norm)
    with ExitStack() as stack:
        stack.enter_context(_as_one_whole_window(state))
        if not step_scheduler:
            stack.enter_context(overridden(engine, lr_scheduler=None))
        if finite:
            state.weight_edits.watch()
            state.weight_edits.keep()
            stack.enter_context(store.loss_scale.in_unscaled_update())
            stack.enter_context(store.applying(store.collect()))
            stack.enter_context(sparing_left_out(store))
        else:
            state.ledger.lower_scale_once()
            stack.enter_context(overridden(engine, torch_autocast_z0_gradscaler=None))
            stack.enter_context(overridden(store.optimizer, step=do_nothing, overflow=True))
        _stock_step(state, lr_kwargs)

    report_norm(state, norm)
    if hasattr(store.optimizer, "overflow"):
        store.optimizer.overflow = not finite
    if finite:
        after_update(state)
        if not store.updates_in_place:
            # ZeRO writes past autograd, which would go on through a graph of the old weights unawares.
            torch.autograd.graph.increment_version([store.params[index] for index in store.given])
    return finite


def after_update(state: EngineState) -> None:
    if state.partitioning is not None:
        state.partitioning.gather_held()
    state.weight_edits.after_update()


def report_norm(state: EngineState, norm: float) -> None:
    reported = state.engine._global_grad_norm = state.store.reported_norm(norm)
    if hasattr(state.store.optimizer, "_global_grad_norm"):
        state.store.optimizer._global_grad_norm = reported


@contextmanager
def _as_one_whole_window(state: EngineState) -> Iterator[None]:
    """Stock's step sees a boundary that is closed already, and neither clips nor zeroes."""
    engine = state.engine
    steps = engine.gradient_accumulation_steps()
    managed = engine.managed_gradient_accumulation()
    micro_batches = state.window.micro_batches_used(steps) if managed else engine._unmanaged_backward_count
    samples = micro_batches * (engine.train_batch_size() // steps)
    with (
        overridden(
            engine,
            _is_gradient_accumulation_boundary=True,
            micro_steps=engine.micro_steps,
            managed_gradient_accumulation=lambda: True,
            train_batch_size=lambda: samples,
            gradient_clipping=lambda: 0.0,
            zero_grad=do_nothing,
        ),
        overridden(state.store.optimizer, zero_grad=do_nothing),
    ):
        yield
    engine._unmanaged_backward_count = 0


def _stock_step(state: EngineState, lr_kwargs: dict[str, Any] | None) -> None:
    with state.calling_deepspeed():
        DeepSpeedEngine.step(state.engine, lr_kwargs)
