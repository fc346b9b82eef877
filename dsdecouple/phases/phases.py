"""The four phases, as methods of `DeepSpeedEngine`."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

from dsdecouple import arguments, registry
from dsdecouple.arguments import Tensors
from dsdecouple.backprop import hooks
from dsdecouple.errors import PhaseOrderError, UnsupportedError
from dsdecouple.phases import groups, update
from dsdecouple.state import INTERRUPTED, EngineState


def accumulation_boundary(self: DeepSpeedEngine, force: bool = False) -> bool:
    """End a micro-batch, and say whether it was the last of its window. Every call counts.

    At a boundary, which `force` makes, the gradients are reduced and the count starts again.
    """
    state = ready(self, "accumulation_boundary()", phase=True)
    force = arguments.flag("force", force)
    state.note_phase_call()
    return end_micro_batch(state, force=force)


def clip_grad_norm_(
    self: DeepSpeedEngine,
    max_norm: float | Tensor | None = None,
    norm_type: float = 2.0,
    *,
    params: Tensors | None = None,
) -> Tensor:
    """Clip as torch does, and return the norm before clipping: fp32, unscaled, the same on every rank.

    `None` takes a `gradient_clipping` that is written in the config, and otherwise only measures.
    """
    state = ready(self, "clip_grad_norm_()", phase=True)
    threshold = (stated_threshold(self) or math.inf) if max_norm is None else _max_norm(max_norm)
    norm = clip(state, threshold, arguments.norm_type(norm_type), arguments.selection(state, params))
    state.note_phase_call()
    return torch.tensor(norm, dtype=torch.float32, device=self.device)


def optimizer_step(
    self: DeepSpeedEngine, *, step_scheduler: bool = True, lr_kwargs: dict[str, Any] | None = None
) -> bool:
    """Apply all that has accumulated, and start a new window. This neither clips nor zeroes.

    Returns False, with nothing moved, if a gradient is not finite or there is none.
    """
    state = ready(self, "optimizer_step()", phase=True)
    step_scheduler = arguments.flag("step_scheduler", step_scheduler)
    check_lr_kwargs(self, lr_kwargs)
    if stated_threshold(self) and not state.window.clipped and state.store.has_gradient():
        state.warn_once(
            "The DeepSpeed config states gradient_clipping, but optimizer_step() does not clip. "
            "Call engine.clip_grad_norm_() before it, or set gradient_clipping to 0."
        )
    applied = apply_update(state, step_scheduler=step_scheduler, lr_kwargs=lr_kwargs)
    state.note_phase_call()
    return applied


def scheduler_step(self: DeepSpeedEngine, lr_kwargs: dict[str, Any] | None = None) -> None:
    """Advance the engine's scheduler, after `optimizer_step(step_scheduler=False)`."""
    registry.state_of(self).require_driven("scheduler_step()")
    check_lr_kwargs(self, lr_kwargs)
    if self.lr_scheduler is None:
        return
    if _accepts(self.lr_scheduler.step, **(lr_kwargs or {})):
        self.lr_scheduler.step(**(lr_kwargs or {}))
    else:  # Megatron's schedulers take the number of samples, and stock gives it to them.
        self.lr_scheduler.step(self.train_batch_size())


def was_clipped(self: DeepSpeedEngine) -> bool:
    """Whether the loop has given this window a finite threshold, by norm or by value."""
    return registry.state_of(self).window.clipped


def ready(engine: DeepSpeedEngine, call: str, *, phase: bool = False) -> EngineState:
    """The engine's state, if its gradient can be looked at now."""
    state = registry.state_of(engine)
    state.require_idle(call)
    if engine.inside_no_sync_ctxt:
        raise PhaseOrderError(
            f"{call} cannot be called inside no_sync() or coalesce_grad_reduction(). Leave the block first."
        )
    fault = state.window.fault
    if fault is not None and (phase or state.phased or fault == INTERRUPTED):
        raise PhaseOrderError(f"{call} cannot go on. {fault}")
    hooks.follow_new_groups(state)
    return state


def is_at_boundary(engine: DeepSpeedEngine) -> bool:
    return not engine.managed_gradient_accumulation() or bool(engine.is_gradient_accumulation_boundary())


def end_micro_batch(state: EngineState, *, force: bool = False) -> bool:
    engine, window = state.engine, state.window
    boundary = force or is_at_boundary(engine)
    if boundary:
        state.store.collect()
        update.restart_count(engine)
        engine._step_applied = False
    else:
        update.end_micro_batch_within_window(state)
    window.end_micro_batch()
    window.next_micro_batch()
    window.ended_as_boundary = boundary
    return boundary


def clip(state: EngineState, max_norm: float, norm_type: float, selection: set[int] | None) -> float:
    norm = state.ledger.clip_norm(max_norm, norm_type, selection)
    state.window.clipped |= max_norm != math.inf
    if selection is None and norm_type == 2.0 and state.store.has_gradient():
        update.report_norm(state, norm)
    return norm


def apply_update(state: EngineState, *, step_scheduler: bool, lr_kwargs: dict[str, Any] | None) -> bool:
    engine, window = state.engine, state.window
    check_can_update(state)
    if window.applied_since_zeroing and window.had_backward and not state.store.exposed:
        state.warn_once(
            "This update includes the gradient of the last one, since zero_grad() was not called between "
            "them. Under ZeRO, setting p.grad to None does not drop it."
        )
    outcome = update.Outcome(applied=False)
    if state.store.has_gradient():
        if state.misses_default_clip and not window.clipped:
            state.warn_once(
                "This update is not clipped, but stock DeepSpeed would have clipped it to a norm of 1.0, "
                'since gradient_clipping is "auto" or missing in its config. Clip in the loop, or write '
                '"gradient_clipping": 1.0 there. Write 0 to train without a clip, and without this warning.'
            )
        state.has_had_update = True
        outcome = update.apply_gradient(state, step_scheduler=step_scheduler, lr_kwargs=lr_kwargs)
    engine._step_applied = outcome.applied
    if window.backwards or engine.micro_steps % update.steps_per_window(engine):
        update.restart_count(engine)
    window.restart()
    window.updated = True
    window.applied_since_zeroing |= outcome.applied
    if outcome.late_error is not None:
        raise outcome.late_error
    return outcome.applied


def check_can_update(state: EngineState) -> None:
    state.require_whole_update("This step")
    if state.store.has_gradient():
        state.store.require_reloaded("lp_grads", "lp_params", "hp_params", "optim_states")
    groups.check_none_added(state)
    check_not_withheld(state)
    _check_nothing_unfrozen(state)


def check_not_withheld(state: EngineState) -> None:
    if state.window.withheld and not state.window.had_backward:
        raise PhaseOrderError(
            "This engine has no gradient to apply, because the isolate opt-in kept it from the only backward "
            "that reached it. Name the engine in that call: engine.backward(loss, inputs=[a, b])."
        )


def stated_threshold(engine: DeepSpeedEngine) -> float:
    """The config's `gradient_clipping`, or 0 if it is only DeepSpeed's default."""
    stated = "gradient_clipping" in engine._config._param_dict
    return max(float(engine.gradient_clipping()), 0.0) if stated else 0.0


def check_lr_kwargs(engine: DeepSpeedEngine, lr_kwargs: object) -> None:
    if lr_kwargs is None:
        return
    if not isinstance(lr_kwargs, Mapping):
        raise TypeError(
            f"lr_kwargs must be a dict of arguments for the scheduler's step(), not {lr_kwargs!r}."
        )
    # Stock would take the TypeError for a Megatron scheduler's, and pass the batch size as the epoch.
    if lr_kwargs and engine.lr_scheduler is not None and not _accepts(engine.lr_scheduler.step, **lr_kwargs):
        raise TypeError(
            f"lr_kwargs has {sorted(lr_kwargs)}, which does not fit "
            f"{type(engine.lr_scheduler).__name__}.step()."
        )


def _accepts(function: Any, /, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(**kwargs)
    except TypeError:
        return False
    return True


def _max_norm(value: object) -> float:
    max_norm = arguments.number("max_norm", value)
    if max_norm == 0:
        raise ValueError(
            "max_norm is 0, which means no clipping in DeepSpeed and erases the gradient in torch. "
            "Pass float('inf') to measure only, or call zero_grad() to erase."
        )
    if max_norm < 0:
        raise ValueError(f"max_norm must be above 0, not {max_norm}.")
    return max_norm


def _check_nothing_unfrozen(state: EngineState) -> None:
    if state.store.updates_in_place:
        return
    for param in state.frozen_at_start:
        if param.requires_grad and param.grad is not None and not registry.trainers_of(param):
            raise UnsupportedError(
                f"{state.name_of(param)} was frozen at deepspeed.initialize(), so DeepSpeed cannot train it. "
                "Leave it trainable there and freeze it afterwards, or freeze it again now."
            )
