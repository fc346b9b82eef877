"""One update, from top to bottom: the boundary, the clip, the optimizer's step, and `step()` for all."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from dsdecouple.backend.partitioning import order_gathers_after_writes
from dsdecouple.engine import optimizer_calls
from dsdecouple.errors import UnsupportedError, cannot_add_group
from dsdecouple.gradients.ledger import Selection
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.values import Progress


def end_micro_batch(controller: Controller, *, force: bool = False) -> bool:
    is_boundary = force or controller.backend.is_at_boundary()
    if is_boundary:
        controller.ledger.store.collect()
        if controller.store.uses_dot_grad:  # A backward before the first phase call leaves zeros there.
            controller.ledger.settle()
        controller.whole_grads.window_ended()
    controller.backend.end_micro_batch(is_boundary=is_boundary)
    controller.micro_batch_ended(Progress.AT_BOUNDARY if is_boundary else Progress.ENDED)
    return is_boundary


def clip(controller: Controller, max_norm: float, norm_type: float, selection: Selection) -> float:
    norm = controller.ledger.clip_norm(max_norm, norm_type, selection)
    note_clip(controller, max_norm, norm, is_total=selection is None and norm_type == 2.0)
    return norm


def note_clip(controller: Controller, max_norm: float, norm: float, *, is_total: bool) -> None:
    controller.clipped(max_norm)
    if is_total and controller.has_gradient():
        controller.backend.report_norm(norm)


def optimizer_step(controller: Controller, *, step_scheduler: bool, lr_kwargs: dict[str, Any] | None) -> bool:
    _check_can_update(controller)
    with controller.whole_grads.set_aside():
        try:
            return _update(controller, step_scheduler, lr_kwargs)
        finally:
            controller.whole_grads.release_weights()


def _update(controller: Controller, step_scheduler: bool, lr_kwargs: dict[str, Any] | None) -> bool:
    backend, window = controller.backend, controller.window
    has_gradient, applied, late_error = controller.store.has_gradient(), False, None
    is_finite_outside = controller.check_outside()
    if has_gradient:
        may_have_edits = controller.weight_edits.may_have_edits()
        norm = controller.ledger.norm_for_update(along=may_have_edits)
        controller.store.drop_unused()
        has_gradient = bool(controller.store.with_gradient)
    if has_gradient:
        _warn_of_likely_mistakes(controller)
        applied = math.isfinite(norm)
        controller.store.undo_dummy_step()
        controller.open_view()
        micro_batches = window.micro_batches_used(backend.accumulation_steps)
        if applied:
            controller.weight_edits.switch_on()
            if may_have_edits.read():
                controller.weight_edits.sync_masters()
            late_error = _move_weights(controller, micro_batches, step_scheduler, lr_kwargs)
            controller.skips.note_applied()
        else:
            controller.skips.note_skipped()
            controller.ledger.note_skipped()
            backend.skip_update(micro_batches)
        backend.report_update(norm, applied=applied)
    elif not is_finite_outside:
        controller.skips.note_skipped()
        controller.ledger.note_skipped()
        backend.skip_update(0)
    elif controller.outside is not None:
        optimizer_calls.step_outside_alone(controller)
    backend.end_window(applied=applied, in_micro_batch=bool(window.backwards))
    controller.updated(had_gradient=has_gradient, applied=applied)
    if late_error is not None:
        raise late_error
    return applied


def _move_weights(
    controller: Controller, micro_batches: int, step_scheduler: bool, lr_kwargs: dict[str, Any] | None
) -> BaseException | None:
    """Returns an exception from a hook, the scheduler or a monitor, raised after all weights have moved."""
    backend, store, view = controller.backend, controller.store, controller.view
    with (
        optimizer_calls.with_its_settings(controller),
        optimizer_calls.firing_hooks(controller) as fire_post_hooks,
    ):
        # A post hook sees the new weights, and the learning rate that they were stepped with.
        defers_scheduler = step_scheduler and fire_post_hooks is not None and controller.engine.lr_scheduler
        if fire_post_hooks is None:
            controller.whole_grads.release_weights()  # Or the update would gather them again.
        try:
            with backend.guarding_update(controller.half_updated), optimizer_calls.beside(controller, "step"):
                with store.loss_scale.in_unscaled_update(), (view or store).applying(store.collect()):
                    late_error = backend.apply_update(
                        micro_batches, step_scheduler and not defers_scheduler, lr_kwargs
                    )
                optimizer_calls.weights_moved(controller, store.with_gradient)
        except BaseException:
            order_gathers_after_writes()  # Some weights may have moved.
            if view is not None and not view.suits_stock:  # Also on a rank that has had nothing to step.
                controller.half_updated()
            controller.update_failed()
            raise
        try:
            if fire_post_hooks is not None:
                fire_post_hooks()
            if defers_scheduler:
                scheduler_step(controller.engine, lr_kwargs or {})
        except BaseException as error:
            return error
    return late_error


def step(controller: Controller, lr_kwargs: dict[str, Any] | None = None) -> None:
    """Whichever phases this micro-batch still lacks."""
    controller.require_ready("step()", is_phase=True)
    check_lr_kwargs(controller.engine.lr_scheduler, lr_kwargs)
    is_open = controller.progress in (Progress.OPEN, Progress.STEPPED)
    updates = controller.backend.is_at_boundary() if is_open else controller.progress is Progress.AT_BOUNDARY
    if updates:
        _check_can_update(controller)
    if is_open:
        end_micro_batch(controller)
    uses_gradient = updates and controller.has_gradient()
    if uses_gradient and not controller.window.is_clipped:
        threshold = (controller.default_threshold or controller.store.threshold_in_stock_step)()
        if threshold > 0:
            clip(controller, threshold, 2.0, None)
    try:
        if updates:
            optimizer_step(controller, step_scheduler=True, lr_kwargs=lr_kwargs)
    finally:
        if controller.progress is Progress.UPDATED:  # Also if the scheduler has raised, as in stock.
            controller.zero_grad()
            controller.zero_grad_outside()
            if controller.store.updates_in_place:  # As stock's step does, with this optimizer alone.
                drop_untrained_gradients(controller)
        if controller.progress is not Progress.AT_BOUNDARY:
            controller.step_returned(used_gradient=uses_gradient)


def scheduler_step(engine: Any, lr_kwargs: dict[str, Any]) -> None:
    if _accepts(engine.lr_scheduler.step, lr_kwargs):
        engine.lr_scheduler.step(**lr_kwargs)
    else:  # Megatron's schedulers take the number of samples, and stock gives it to them.
        engine.lr_scheduler.step(engine.train_batch_size())


def drop_untrained_gradients(controller: Controller) -> None:
    """Those of the model's parameters that no engine's optimizer has."""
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


def _check_can_update(controller: Controller) -> None:
    store = controller.store
    controller.require_complete_update("This step")
    if controller.has_gradient():
        store.require_reloaded("lp_grads", "lp_params", "hp_params", "optim_states")
    controller.require_not_withheld()
    if store.updates_in_place:
        return
    if (position := controller.added_group()) is not None:
        raise UnsupportedError(
            f"optimizer.param_groups[{position}] has a parameter that was added after "
            f"deepspeed.initialize(), as by add_param_group(). Take it out again. {cannot_add_group()}"
        )
    for param in controller.frozen_at_start:
        if param.requires_grad and param.grad is not None and not registry.trainers_of(param):
            raise UnsupportedError(
                f"{controller.name_of(param)} was frozen at deepspeed.initialize(), so DeepSpeed cannot "
                "train it. Leave it trainable there and freeze it afterwards, or freeze it again now."
            )


def _warn_of_likely_mistakes(controller: Controller) -> None:
    window = controller.window
    has_dot_grad = controller.store.uses_dot_grad or controller.whole_grads.is_on
    if controller.holds_applied_gradient and window.had_backward and not has_dot_grad:
        controller.warn_once(
            "This update includes the gradient of the last one, since zero_grad() was not called between "
            "them. Under ZeRO, setting p.grad to None does not drop it."
        )
    if controller.warns_of_missing_clip and not window.is_clipped:
        controller.warn_once(
            "This update is not clipped, but stock DeepSpeed would have clipped it to a norm of 1.0, "
            'since gradient_clipping is "auto" or missing in its config. Clip in the loop, or write '
            '"gradient_clipping": 1.0 there. Write 0 to train without a clip, and without this warning.'
        )
