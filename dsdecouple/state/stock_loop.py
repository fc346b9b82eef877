"""All that serves only loops that have made no phase call, and so must stay bit-identical to DeepSpeed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from dsdecouple.errors import PhaseOrderError
from dsdecouple.overrides import Stock, do_nothing, overridden
from dsdecouple.state.values import Activity, Fault, Progress

if TYPE_CHECKING:
    from dsdecouple.state.controller import Controller


class StockLoop:
    """Runs stock's `step()` and `zero_grad()`, which it is given as `stock`, and knows when they won't do."""

    def __init__(self, controller: "Controller") -> None:
        self._controller, self._backend = controller, controller.backend
        self.is_in_step = False
        self._has_seen_inputs = False
        """Some backward has had `inputs=`, so a window may be meant to stay without a gradient."""
        self.window_started()

    @property
    def needs_phases(self) -> bool:
        """For this window, or for the state that earlier ones have left in the optimizer."""
        view, may_be_edited = self._controller.view, self.is_edited or self._controller.whole_grads.is_shown
        return may_be_edited or (view is not None and (self._has_seen_inputs or not view.suits_stock))

    # The controller's events.

    def window_started(self) -> None:
        self.is_edited = False
        """The window has had `inputs=` or an edit, so `step()` runs the phases, not stock's update."""
        self._is_accumulating = False
        self._is_unreduced = False
        """The loop has switched the last backward's reduction off."""
        self._is_emptied = False
        """`zero_grad()` has dropped this micro-batch's gradient."""

    def inputs_seen(self) -> None:
        self._has_seen_inputs = True

    def backward_began(self) -> None:
        self._is_emptied = False
        self._is_accumulating |= self._backend.is_boundary_held_off

    def backward_ended(self) -> None:
        self._is_unreduced = not self._backend.reduces_in_backward

    def gradient_edited(self, *, is_assigned: bool) -> None:
        self.is_edited = True
        self._is_emptied &= not is_assigned

    # The loop's calls.

    def step(self, stock: Stock, phases: Callable[[], None]) -> None:
        controller, backend = self._controller, self._backend
        boundary = backend.is_at_boundary()
        if self._is_emptied and (boundary or not self._is_accumulating):
            raise PhaseOrderError(
                "step() has nothing to apply, because zero_grad() dropped the gradient after the backward. "
                "Call zero_grad() before the backward or after step(). To skip an update, use "
                "accumulation_boundary() and optimizer_step()."
            )
        if boundary and self._stock_update_is_wrong():
            phases()
            return
        updates = boundary and not backend.in_no_sync
        if updates:
            controller.require_not_withheld()
            self._prepare_update()
        with (
            backend.skipping_reduction() if updates else nullcontext(),
            backend.delegating(),
            overridden(self, is_in_step=True),
        ):
            stock()
        if boundary:
            controller.stock_updated()  # A GradScaler skips the optimizer's step after an overflow.
            controller.weight_edits.after_update()
        else:
            controller.micro_batch_ended(Progress.OPEN)
            self._is_accumulating = True

    def optimizer_step(self, stock: Stock) -> Any:
        """Of the optimizer that `deepspeed.initialize` returned, from `engine.step()` or from the loop."""
        if self.is_in_step:
            with self._in_update():
                return stock()
        self._prepare_update()
        # A wrapper calls its own zero_grad(). A torch optimizer calls only the loop's closure.
        within = nullcontext() if self._controller.store.updates_in_place else self._backend.delegating()
        with within, self._in_update():
            result = stock()
        self._controller.weight_edits.after_update()
        return result

    def zero_grad(self, stock: Stock, *, set_to_none: bool, of_optimizer: bool) -> None:
        controller = self._controller
        is_broken = controller.fault is Fault.INTERRUPTED_BACKWARD or controller.activity is Activity.BACKWARD
        is_held_open = self._is_accumulating or self._backend.is_boundary_held_off
        if is_held_open and controller.window.had_backward and not is_broken:
            controller.warn_once(
                "zero_grad() was called in the middle of an accumulation window. It does what it does in "
                "stock DeepSpeed, where the ZeRO stage decides whether the gradient is dropped. Call it once "
                "per update, or use accumulation_boundary(), after which it always drops the gradient."
            )
            if controller.store.survives_stock_zero_grad(of_optimizer=of_optimizer):
                with controller.whole_grads.set_aside(), self._backend.delegating():
                    stock()
                return
        kept = self._is_emptied or bool(controller.window.backwards), self._is_accumulating
        controller.zero_grad(set_to_none=set_to_none)
        self._is_emptied, self._is_accumulating = kept

    def before_module_zero_grad(self, indices: list[int]) -> None:
        store = self._controller.ledger.store
        if store.uses_dot_grad or store.with_gradient.isdisjoint(indices):
            return
        if store.survives_stock_zero_grad(of_optimizer=False):
            self.zero_grad_ignored()
        elif store.has_been_read:  # That has moved the gradient out of `.grad`, where stock drops it.
            self._controller.ledger.drop(indices)

    def zero_grad_ignored(self) -> None:
        if self._controller.fault is None and self._controller.has_gradient():
            self._controller.fault_found(Fault.IGNORED_ZERO_GRAD)

    def _stock_update_is_wrong(self) -> bool:
        controller = self._controller
        if self.needs_phases or controller.fault is not None:
            return self.needs_phases
        if self._has_seen_inputs and not controller.store.has_gradient():
            return True
        return controller.ledger.overflowed or controller.store.loss_scale.stock_clips_scaled

    def _prepare_update(self) -> None:
        controller, store = self._controller, self._controller.store
        controller.require_complete_update("This step")
        if message := store.lost_edit():
            controller.warn_once(message)
        is_unknown = controller.activity is Activity.BACKWARD or controller.fault is Fault.UNSEEN_BACKWARD
        if not (is_unknown or self._steps_locally()):
            store.restore_for_stock()
        controller.weight_edits.sync_masters()
        controller.stock_will_step()

    def _steps_locally(self) -> bool:
        """On ZeRO-0, a stock loop can mean to step on this rank's own gradient, as local SGD does."""
        store = self._controller.store
        return self._is_unreduced and store.uses_dot_grad and not store.has_been_read

    @contextmanager
    def _in_update(self) -> Iterator[None]:
        controller, store = self._controller, self._controller.store
        # With one group, an exception cannot part one group from the next, so the loop goes on as in stock.
        guard = (
            self._backend.guarding_update(controller.half_updated)
            if store.has_several_groups
            else nullcontext()
        )
        last_skipped = controller.skips.last
        # A rank that steps by itself may be the only one to skip.
        on_overflow = do_nothing if self._steps_locally() else controller.skips.note_skipped
        try:
            with store.in_stock_update(on_overflow), guard:
                yield
        except BaseException:
            if store.frees_gradient_in_step:
                controller.stock_updated()
            raise
        if controller.skips.last is last_skipped:
            controller.skips.note_applied()
        controller.stock_updated()
