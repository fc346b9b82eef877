"""One update, from top to bottom: the boundary, the clip, the optimizer's step, and `step()` for all."""

import inspect
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from dsdecouple.backend.param_groups import noted_groups
from dsdecouple.backend.params import native_grads
from dsdecouple.engine import changes, optimizer_calls
from dsdecouple.errors import UnsupportedError
from dsdecouple.gradients.ledger import Selection
from dsdecouple.optimizers.unwrapped import Unwrapped
from dsdecouple.overrides import Stock
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.values import Progress


def end_micro_batch(controller: Controller, *, force: bool = False) -> bool:
    """Count a micro-batch, and reduce the gradient if it is the window's last. Returns whether it is."""
    is_boundary = force or controller.backend.is_at_boundary()
    if is_boundary:
        gradients = controller.store.gradients
        controller.ledger.agreement.meet_if("accumulation_boundary()", lambda: gradients.state.is_unreduced)
        gradients.collect()
        # A backward before the first phase call leaves zeros in `.grad`.
        if gradients.uses_dot_grad:
            controller.ledger.settle()
        controller.whole_grads.window_ended()
        controller.reduced()
    controller.backend.end_micro_batch(is_boundary=is_boundary)
    controller.micro_batch_ended(Progress.AT_BOUNDARY if is_boundary else Progress.ENDED)
    return is_boundary


def clip(controller: Controller, max_norm: float, norm_type: float, selection: Selection) -> float:
    """Clip by norm, and return the norm from before."""
    norm = controller.ledger.clip_norm(max_norm, norm_type, selection)
    note_clip(controller, max_norm, norm, is_total=selection is None and norm_type == 2.0)
    return norm


def clip_as_configured(controller: Controller) -> None:
    """Clip to the threshold of stock's `step()`, unless the loop has clipped this window itself."""
    if controller.has_gradient() and not controller.window.is_clipped:
        threshold = (controller.default_threshold or controller.store.threshold_in_stock_step)()
        if threshold > 0:
            clip(controller, threshold, 2.0, None)


def note_clip(controller: Controller, max_norm: float, norm: float, *, is_total: bool) -> None:
    controller.clipped(max_norm)
    if is_total and controller.has_gradient():
        controller.backend.report_norm(norm)


def optimizer_step(controller: Controller, *, step_scheduler: bool, lr_kwargs: dict[str, Any] | None) -> bool:
    """Apply the gradient, unless it is not finite or there is none. Returns whether the weights moved."""
    _check_can_update(controller)
    controller.ledger.meet("an update")
    try:
        with controller.updating():
            return _update(controller, step_scheduler, lr_kwargs)
    finally:
        controller.whole_grads.release_weights()


def _update(controller: Controller, step_scheduler: bool, lr_kwargs: dict[str, Any] | None) -> bool:
    backend, window = controller.backend, controller.window
    is_finite_outside = controller.check_outside()
    norm = _prepare(controller)
    applied, late_error = norm is not None and math.isfinite(norm), None
    micro_batches = 0 if norm is None else window.micro_batches_used(backend.accumulation_steps)
    if applied:
        late_error = _apply(controller, micro_batches, step_scheduler, lr_kwargs)
        controller.skips.note_applied()
    elif norm is not None or not is_finite_outside:
        controller.skips.note_skipped()
        controller.ledger.note_skipped()
        backend.skip_update(micro_batches)
    elif controller.outside is not None:
        optimizer_calls.step_outside_alone(controller)
    if norm is not None:
        backend.report_update(norm, applied=applied)
    backend.end_window(applied=applied, in_micro_batch=bool(window.backwards))
    controller.updated(had_gradient=norm is not None, applied=applied)
    if late_error is not None:
        raise late_error
    return applied


def _prepare(controller: Controller) -> float | None:
    """Get the optimizer and the masters ready, and return the gradient's norm, or None if there is none."""
    store = controller.store
    if not store.gradients.has_gradient():
        return None
    may_have_edits = controller.weight_edits.may_have_edits()
    norm = controller.ledger.norm_for_update(along=may_have_edits)
    store.gradients.drop_unused()
    if not store.gradients.with_gradient:
        return None
    _warn_of_missing_clip(controller)
    store.masters.undo_dummy_step()
    controller.open_view()
    if math.isfinite(norm):
        controller.track_weight_edits()
        if may_have_edits.read():
            controller.weight_edits.sync_masters()
    controller.weight_edits.require_agreement()
    return norm


def _apply(
    controller: Controller, micro_batches: int, step_scheduler: bool, lr_kwargs: dict[str, Any] | None
) -> BaseException | None:
    """Run `_step_masters()` within the engine's own `step()`, between the optimizer's step hooks.

    Returns an exception from a hook, the scheduler or a monitor, raised after all weights have moved.
    """
    backend, store = controller.backend, controller.store
    with (
        optimizer_calls.with_its_settings(controller),
        optimizer_calls.firing_hooks(controller) as fire_post_hooks,
    ):
        # A post hook sees the new weights, and the learning rate that they were stepped with.
        defers_scheduler = step_scheduler and fire_post_hooks is not None and controller.engine.lr_scheduler
        if fire_post_hooks is None:
            controller.whole_grads.release_weights()  # Or the update would gather them again.
        with controller.moving_weights(), optimizer_calls.beside(controller, "step"):
            store.gradients.collect()
            with store.loss_scale.in_unscaled_update():
                late_error = backend.apply_update(
                    partial(_step_masters, controller),
                    micro_batches,
                    step_scheduler and not defers_scheduler,
                    lr_kwargs,
                )
            optimizer_calls.weights_moved(controller, store.gradients.with_gradient)
        try:
            if fire_post_hooks is not None:
                fire_post_hooks()
            if defers_scheduler:
                scheduler_step(controller.engine, lr_kwargs or {})
        except BaseException as error:
            return error
    return late_error


def _step_masters(controller: Controller, wrappers_step: Stock) -> None:
    """The update itself, on every stage and for every optimizer."""
    masters, timing = controller.store.masters, controller.backend.timing
    view = controller.view or Unwrapped(controller.store, wrappers_step)
    with timing("optimizer_step"), view.stepping():
        for batch in masters.batches(view.batch_size):
            view.step(batch)
            masters.write_back(batch)
    with timing("optimizer_allgather"), native_grads:
        masters.all_gather()


def step(controller: Controller, lr_kwargs: dict[str, Any] | None = None) -> None:
    """Run whichever phases this micro-batch still lacks."""
    controller.require_ready("step()", is_phase=True)
    changes.follow_at_phase_call(controller, "step()")
    check_lr_kwargs(controller.engine.lr_scheduler, lr_kwargs)
    is_open = controller.progress in (Progress.OPEN, Progress.STEPPED)
    updates = controller.backend.is_at_boundary() if is_open else controller.progress is Progress.AT_BOUNDARY
    if updates:
        _check_can_update(controller)
    if is_open:
        end_micro_batch(controller)
    uses_gradient = updates and controller.has_gradient()
    if updates:
        clip_as_configured(controller)
    try:
        if updates:
            optimizer_step(controller, step_scheduler=True, lr_kwargs=lr_kwargs)
    finally:
        if controller.progress is Progress.UPDATED:  # Also if the scheduler has raised, as in stock.
            controller.zero_grad()
            controller.zero_grad_outside()
            if controller.store.masters.are_the_params:  # As stock's step does, with this optimizer alone.
                drop_untrained_gradients(controller)
        if controller.progress is not Progress.AT_BOUNDARY:
            controller.step_returned(used_gradient=uses_gradient)


def scheduler_step(engine: Any, lr_kwargs: dict[str, Any]) -> None:
    if _accepts(engine.lr_scheduler.step, lr_kwargs):
        engine.lr_scheduler.step(**lr_kwargs)
    else:  # Megatron's schedulers take the number of samples, and stock gives it to them.
        engine.lr_scheduler.step(engine.train_batch_size())


@native_grads
def drop_untrained_gradients(controller: Controller) -> None:
    """Drop the gradients of the model's parameters that no engine's optimizer has."""
    for param in controller.engine.param_names:
        if id(param) not in controller.trained and param.grad is not None and not registry.trainers_of(param):
            param.grad = None


def check_lr_kwargs(scheduler: Any, lr_kwargs: object) -> None:
    if lr_kwargs is not None and not isinstance(lr_kwargs, Mapping):
        raise TypeError(f"lr_kwargs must be a dict for the scheduler's step(), not {lr_kwargs!r}.")
    # Stock would take the TypeError for a Megatron scheduler's, and pass the batch size as the epoch.
    if lr_kwargs and scheduler is not None and not _accepts(scheduler.step, lr_kwargs):
        name = type(scheduler).__name__
        raise TypeError(f"lr_kwargs has {sorted(lr_kwargs)}, which does not fit {name}.step().")


def _accepts(function: Any, kwargs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(**kwargs)
    except TypeError:
        return False
    return True


@native_grads
def _check_can_update(controller: Controller) -> None:
    store = controller.store
    controller.require_complete_update("This step")
    if controller.has_gradient():
        store.require_reloaded("lp_grads", "lp_params", "hp_params", "optim_states")
    controller.require_not_withheld()
    if store.masters.are_the_params:
        return
    if controller.engine.client_optimizer is not None and noted_groups(controller.engine) is not None:
        return  # The program has chosen what its optimizer has, and PyTorch would train no more.
    for param in controller.frozen_at_start:
        if param.requires_grad and param.grad is not None and not registry.trainers_of(param):
            raise UnsupportedError(
                f"{controller.name_of(param)} has been unfrozen, but DeepSpeed's optimizer was made without "
                "it. Give it to optimizer.add_param_group(), or freeze it again."
            )


def _warn_of_missing_clip(controller: Controller) -> None:
    if controller.warns_of_missing_clip and not controller.window.is_clipped:
        controller.warn_once(
            "This update is not clipped, but stock DeepSpeed would have clipped it to a norm of 1.0, "
            'since gradient_clipping is "auto" or missing in its config. Clip in the loop, or write '
            '"gradient_clipping": 1.0 there. Write 0 to train without a clip, and without this warning.'
        )
