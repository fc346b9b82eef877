"""Has DeepSpeed's own `step()` do one thing: end a micro-batch, or apply a gradient as it stands.

Going through it keeps the counters, monitors, timers and the profiler true in every release.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from deepspeed import DeepSpeedEngine

from dsdecouple.gradients.left_out import sparing_left_out
from dsdecouple.overrides import do_nothing, overridden
from dsdecouple.phases import interruptions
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


class Outcome(NamedTuple):
    applied: bool
    late_error: BaseException | None = None
    """From the scheduler or a monitor, after all weights have moved. To be raised once the books are kept."""


def apply_gradient(state: EngineState, *, step_scheduler: bool, lr_kwargs: dict[str, Any] | None) -> Outcome:
    store = state.store
    norm = state.ledger.norm_for_update()
    store.start_as_pytorch()
    with nullcontext() if step_scheduler else overridden(state.engine, lr_scheduler=None):
        outcome = _move_weights(state, lr_kwargs) if math.isfinite(norm) else _skip(state, lr_kwargs)
    report_norm(state, norm)
    if hasattr(store.optimizer, "overflow"):
        store.optimizer.overflow = not outcome.applied
    return outcome


def _move_weights(state: EngineState, lr_kwargs: dict[str, Any] | None) -> Outcome:
    store = state.store
    state.weight_edits.watch()
    state.weight_edits.keep()
    with interruptions.guarding_gradient(state), interruptions.guarding_weights(state):
        with (
            _as_one_whole_window(state),
            store.loss_scale.in_unscaled_update(),
            store.applying(store.collect()),
            sparing_left_out(store),
        ):
            late_error = _stock_update(state, lr_kwargs)
        after_update(state)
    if not store.updates_in_place:
        # ZeRO writes past autograd, which would go on through a graph of the old weights unawares.
        torch.autograd.graph.increment_version([store.params[index] for index in store.given])
    return Outcome(True, late_error)


def _stock_update(state: EngineState, lr_kwargs: dict[str, Any] | None) -> BaseException | None:
    """Return, and do not raise, an exception that comes after the optimizer's step."""
    engine = state.engine
    updates_before, engine._step_applied = engine.global_steps, False
    try:
        _stock_step(state, lr_kwargs)
    except BaseException as error:
        interruptions.close_step(engine)
        if not engine._step_applied:
            raise
        if engine.global_steps == updates_before:
            engine.global_steps += 1
            engine.global_samples += engine.train_batch_size()
        return error
    return None


def _skip(state: EngineState, lr_kwargs: dict[str, Any] | None) -> Outcome:
    state.ledger.lower_scale_once()
    with (
        _as_one_whole_window(state),
        overridden(state.engine, torch_autocast_z0_gradscaler=None),
        overridden(state.store.optimizer, step=do_nothing, overflow=True),
    ):
        _stock_step(state, lr_kwargs)
    return Outcome(False)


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
