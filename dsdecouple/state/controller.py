"""The one owner of an engine's state. Others read its attributes, and change them only through its events."""

import math
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from dsdecouple import activation
from dsdecouple.backend import parallelism
from dsdecouple.backend.engine import Backend, Traces
from dsdecouple.backend.frozen_groups import hide_later_groups
from dsdecouple.backend.mode import Mode
from dsdecouple.backend.params import follow_dtypes, name_in, native_grads
from dsdecouple.backend.partitioning import order_gathers_after_writes
from dsdecouple.backend.support import Refusal
from dsdecouple.errors import PhaseOrderError, UnsupportedError
from dsdecouple.gradients.ledger import Ledger
from dsdecouple.optimizers.choosing import has_flat_state, open_view, require_fit_for_splits
from dsdecouple.optimizers.groups import is_borrowing
from dsdecouple.optimizers.outside import OutsideTensors
from dsdecouple.optimizers.view import Record, View
from dsdecouple.overrides import added
from dsdecouple.state.dot_grads import DotGrads
from dsdecouple.state.layout import Layout
from dsdecouple.state.skips import Skips
from dsdecouple.state.stock_loop import StockLoop
from dsdecouple.state.tasks import Tasks
from dsdecouple.state.values import Activity, Damage, Fault, Progress, Window
from dsdecouple.state.whole_grads import WholeGrads
from dsdecouple.weights import copies, real, repeats
from dsdecouple.weights.edits import WeightEdits

_UNREADABLE = (Fault.INTERRUPTED_BACKWARD, Fault.UNSEEN_BACKWARD)


class Controller:
    """The state of one engine. It lives on the engine, also while the layer is off, and dies with it.

    `store`, `ledger`, `dot_grads` and `skips` exist only if `backend.has_store`.
    """

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.backend = Backend(engine)
        self.partitioning = self.backend.partitioning
        self.cleanup = ExitStack()
        """Takes the layer's hooks off the engine. What the controller knows stays."""
        if self.backend.has_store:
            self.store = self.backend.store
            self.ledger = Ledger(self.store)
            self.dot_grads = DotGrads(self)
            self.skips = Skips(self.ledger)
        self._find_params()
        self.layout = Layout(self)

        self.view: View | None = None
        """What a wrapped optimizer is shown, from the first phase call on."""
        self.outside: OutsideTensors | None = None
        """Under an opt-in, what the optimizer trains besides the model."""
        self.whole_grads = WholeGrads(self)

        self.stock_loop = StockLoop(self.backend)
        """What matters only until the engine is driven."""
        self.tasks = Tasks()
        self.has_real_weights = False
        """Whether its ZeRO-3 parameters, if any, behave as in PyTorch wherever the program touches them."""
        self.activity = Activity.IDLE
        self.progress = Progress.OPEN
        self.window = Window()
        self.fault: Fault | None = None
        self.updates = 0
        self.is_updating = False
        """An update is running, and with it the optimizer's hooks and the scheduler."""
        self.holds_applied_gradient = False
        self._default_clip: tuple[str, Callable[[], float] | None, bool] = "engine", None, False
        self.siblings: weakref.WeakSet[Controller] = weakref.WeakSet()
        """The other engines of the model that this one's parameters belong to."""
        self._awaits_reduction = False
        self._faulty_name = ""
        self._damage: Damage | None = None
        self._left: tuple[Traces, View | None] | None = None
        """How things stood when the layer was switched off."""
        self._conflicts: weakref.WeakKeyDictionary[Controller, str] = weakref.WeakKeyDictionary()
        self._topics: set[str] = set()

    # Questions.

    @property
    def is_supported(self) -> bool:
        """Whether the engine has an optimizer, and nothing that the layer refuses."""
        return self.backend.has_store and not self._conflicts

    @property
    def is_refused(self) -> bool:
        """Whether it has a feature that the layer cannot drive, and so behaves as stock."""
        return self.backend.refusal is not None or bool(self._conflicts)

    @property
    def is_driven(self) -> bool:
        """Whether it is supported, and has had a phase call."""
        return self.backend.mode.is_driven and self.is_supported

    @property
    def is_unreadable(self) -> bool:
        return self.fault in _UNREADABLE

    @property
    def refusal(self) -> Refusal | None:
        if self.backend.refusal is not None or not self._conflicts:
            return self.backend.refusal
        return Refusal(
            f"a parameter that two engines both optimize, as they do {next(iter(self._conflicts.values()))}: "
            "each keeps a master copy of its own",
            "Give it to one optimizer only, or call destroy() on the engine that is no longer used.",
        )

    @property
    def default_threshold(self) -> Callable[[], float] | None:
        """While an opt-in is on, what `step()` clips to in place of DeepSpeed's default."""
        opt_in, threshold, _ = self._default_clip
        return threshold if activation.is_enabled(opt_in) else None

    @property
    def warns_of_missing_clip(self) -> bool:
        opt_in, _, warns = self._default_clip
        return warns and activation.is_enabled(opt_in)

    def is_at_rest(self) -> bool:
        """Whether the engine is supported, and neither a backward nor one of DeepSpeed's calls is running."""
        is_busy = self.activity is Activity.BACKWARD or self.backend.is_delegating or self.backend.in_no_sync
        return self.is_supported and not is_busy

    def has_gradient(self) -> bool:
        return self.store.gradients.has_gradient()

    def name_of(self, param: Tensor) -> str:
        return name_in(self.engine, param)

    def named_trained(self) -> dict[str, nn.Parameter]:
        """The trained ones of `named_parameters()`, without any that have been frozen all along."""
        if self.is_at_rest() and self.activity is Activity.IDLE:
            self._follow_new_groups()
        frozen = {id(param) for param in self.frozen_at_start if not param.requires_grad}
        named = self.engine.module.named_parameters()
        return {name: param for name, param in named if id(param) in self.trained and id(param) not in frozen}

    def is_first(self, topic: str) -> bool:
        """Whether this engine has yet to speak of this topic. From now on it has."""
        is_new = topic not in self._topics
        self._topics.add(topic)
        return is_new

    def warn_once(self, message: str) -> None:
        if self.is_first(message):
            warnings.warn(message, stacklevel=2)

    # Checks. Each names the refused `call`.

    def require_supported(self, call: str) -> None:
        if (refusal := self.refusal or self.backend.refusal_to_gather) is not None:
            raise UnsupportedError(refusal.message(call))
        if not self.is_supported:
            raise UnsupportedError(
                f"{call} needs an engine with an optimizer. Give one to deepspeed.initialize()."
            )

    def require_outside_gathered_grads(self, call: str) -> None:
        if self.activity is Activity.GATHERED_GRADS:
            raise PhaseOrderError(
                f"{call} cannot be called inside gathered_grads(). Use p.grad there, or leave the block."
            )

    def require_idle(self, call: str) -> None:
        self.require_supported(call)
        self.require_outside_gathered_grads(call)
        if is_borrowing():
            raise PhaseOrderError(
                f"{call} cannot be called within this optimizer's step(). Use p.grad there."
            )
        if self.activity is Activity.BACKWARD:
            remedy = Fault.INTERRUPTED_BACKWARD.value
            raise PhaseOrderError(f"{call} cannot be called during a backward. {remedy}")

    def require_ready(self, call: str, *, is_phase: bool = False) -> None:
        """Raise unless the gradient can be looked at. A stock loop may read one that is not PyTorch's."""
        self.require_idle(call)
        if self.backend.in_no_sync:
            raise PhaseOrderError(
                f"{call} cannot be called inside no_sync() or coalesce_grad_reduction(). Leave the block."
            )
        if self.fault and (is_phase or self.is_driven or self.is_unreadable):
            raise PhaseOrderError(f"{call} cannot go on. {self.fault.value.format(name=self._faulty_name)}")
        self._follow_new_groups()

    def require_complete_update(self, call: str) -> None:
        if self._damage is not None:
            raise PhaseOrderError(
                f"{call} cannot go on, because {self._damage.value}. Load a checkpoint, with its optimizer "
                "states, on every rank."
            )

    def require_same_edits(self) -> None:
        """Raise unless all ranks have made the same edits of weights. All ranks call this."""
        if self.has_real_weights and (self.is_driven or self.partitioning is not None):
            self.weight_edits.sync_masters()
            self.weight_edits.require_agreement()

    def require_not_withheld(self) -> None:
        if self.window.is_withheld and not self.window.had_backward:
            raise PhaseOrderError(
                "This engine has no gradient to apply, because the isolate opt-in kept it from the only "
                "backward that reached it. Name the engine there: engine.backward(loss, inputs=[a, b])."
            )

    # Events of the set-up. Those of switching make no collective: a dropped engine may linger on one rank.

    def hooks_coming(self, put_hooks: "Callable[[Controller], None]") -> None:
        """Get ready for `put_hooks`, which each new layout calls again."""
        self.put_hooks = put_hooks
        for weight in self.weight_edits.partitioned:
            weight.name = weight.name or self.name_of(weight.param)
            weight.end_setup()
            if self.backend.refusal is None and parallelism.has_split_params(self.engine):
                weight.read_with(parallelism.all_ranks(self.engine))
                weight.offer()
        self.cleanup.callback(setattr, self, "has_real_weights", False)
        if self.backend.has_store:
            self.cleanup.push(self.store.cleanup)
        self.cleanup.callback(self.close_view)
        self.cleanup.callback(self.whole_grads.release_weights)

    def switched_on(self) -> None:
        """The engine has been without its hooks. Catch up with what stock has done meanwhile."""
        if self.backend.mode.value is not Mode.STOCK:
            self._make_weights_real()
        if self.backend.mode.is_driven:
            self.dot_grads.provide()
        if self._left is not None:
            left, self._left = self._left, None
            self._catch_up(*left)
        if self.backend.has_store and self.store.gradients.find_stock_gradient():
            self.fault = self.fault or Fault.UNSEEN_BACKWARD

    def switching_off(self) -> None:
        """Leave the engine as stock expects it."""
        self.weight_edits.sync_masters()
        if not self.backend.has_store:
            return
        if self.is_driven:
            # Stock would apply again what has been applied. Zeros that stand for a gradient do it no harm.
            fault = self.fault
            self.zero_grad(set_to_none=self.holds_applied_gradient or self.whole_grads.is_on or bool(fault))
            self.fault = None if fault is Fault.UNSEEN_BACKWARD else fault
        self.store.masters.forget_weight_buffers()
        self._left = self.backend.traces(), self.view

    def conflict_found(self, other: "Controller", param: Tensor) -> None:
        """Another engine updates this parameter too, in a way that conflicts."""
        self._conflicts[other] = self.name_of(param)
        self.close_view()  # Its steps are stock's for as long.

    def conflict_ended(self, other: "Controller") -> None:
        self._conflicts.pop(other, None)

    def default_clip_replaced(
        self, opt_in: str, threshold: Callable[[], float] | None, *, warns: bool
    ) -> None:
        """An opt-in does without the threshold at which DeepSpeed would clip each update by default."""
        self._default_clip = opt_in, threshold, warns

    def model_shared(self, controllers: "Iterable[Controller]") -> None:
        self.siblings.update(other for other in controllers if other is not self)

    def outside_given(self, outside: OutsideTensors) -> None:
        self.outside = outside

    def track_weight_edits(self) -> None:
        """The loop has used something of the layer's, so its edits of weights are kept from now on."""
        self.backend.mode.advance(Mode.MIXED)
        self._make_weights_real()
        self.weight_edits.catch_up()

    def phase_called(self) -> None:
        self.start_driving()
        self.stock_loop.phase_called()

    def start_driving(self) -> None:
        gradients, is_first = self.store.gradients, not self.backend.mode.is_driven
        if is_first:
            gradients.require_can_drive()
            require_fit_for_splits(self.store, self.layout.groups_now())
            repeats.require_same_start(self.store)
        gradients.drop_unused()
        self.store.masters.undo_dummy_step()
        if is_first:
            hide_later_groups(self.store.optimizer, len(self.layout.groups))
            self.open_view()
            self.backend.mode.advance(Mode.DRIVEN)
            gradients.start_driving()
            self.weight_edits.start_comparing()
            self.dot_grads.start()
        real.make_waiting_real()
        self.track_weight_edits()

    def open_view(self, loaded: Record | None = None) -> None:
        if self.view is None and not self.store.masters.are_the_params:
            self.view = open_view(self.store, self.layout.groups_now(), self.warn_once, loaded)

    def close_view(self) -> None:
        if self.view is not None:
            self.view.close()
        self.view = None

    def laid_out(self) -> None:
        """DeepSpeed has set the wrapper or ZeRO-3 up again, while the layer's hooks were off."""
        if self.backend.has_store:
            self.store.lay_out()
        self._find_params()
        self.layout.note()
        self._make_weights_real()

    def go_on_driving(self) -> None:
        """Do for a new layout, whose hooks are on, what the first phase call has done for the last."""
        self.store.masters.undo_dummy_step()
        self.open_view()
        self.store.gradients.start_driving()
        self.weight_edits.start_comparing()
        self.ledger.agreement.find_replicas()
        self.dot_grads.laid_out()

    def optimizer_loaded(self) -> None:
        self.layout.forget_lost()
        self._damage = None

    # Events of a backward.

    def backward_called(self, *, with_inputs: bool) -> None:
        """Some engine's backward is called. This one catches up with what the loop has done unseen."""
        if with_inputs:
            real.make_waiting_real()
            self.track_weight_edits()
            self.stock_loop.inputs_seen()
        if self.is_supported and self.activity is not Activity.GATHERED_GRADS:
            self._follow_new_groups()
            self._follow_cleared_grads(is_on_all_ranks=False)
            self.store.gradients.before_backward()

    def backward_began(self, expect: Callable[[], None]) -> None:
        """A backward has come to this engine. `expect` is to call `gradient_expected()`."""
        if self.activity is Activity.BACKWARD:
            return
        self.require_outside_gathered_grads("A backward")
        if self.backend.accepts_backward:  # Otherwise the prologue raises, and nothing may have changed.
            self.ledger.agreement.backward_coming()
            expect()
        self.backend.run_prologue()
        self.activity = Activity.BACKWARD

    def gradient_expected(self, indices: Iterable[int]) -> None:
        """A backward may reach these on some rank. DeepSpeed need not run a prologue or epilogue for it."""
        if self.engine.zero_optimization_partition_gradients():  # Even past the engine, it is collective.
            self.ledger.agreement.backward_coming()
        if self.is_driven or self.whole_grads.has_gathered:
            self._follow_cleared_grads(is_on_all_ranks=True)
        self.dot_grads.backward_began()
        self.ledger.agreement.backward_began()
        self._awaits_reduction = True
        self.store.gradients.open()
        self.store.gradients.expect(indices)
        self.ledger.note_backward()
        self.progress = Progress.OPEN
        self.window = self.window._replace(backwards=self.window.backwards + 1)
        self.stock_loop.backward_began()

    def backward_ended(self) -> None:
        self.backend.run_epilogue()
        self.activity = Activity.IDLE
        self.stock_loop.backward_ended()

    def backward_returned(self) -> None:
        """All engines have ended a backward, and the program goes on. They get here in the same order."""
        if not self._awaits_reduction or self.activity is not Activity.IDLE:
            return
        if self.engine.zero_optimization_partition_gradients() or self.store.gradients.is_reduced:
            self.ledger.agreement.note_summed()
            self.layout.backward_reduced()
        if self.backend.is_at_boundary() and self.backend.reduces_in_backward:
            self.whole_grads.window_ended()
        if self.store.gradients.is_reduced:
            self.reduced()

    def reduced(self) -> None:
        """The gradient is reduced, and an update may come next."""
        self._awaits_reduction = False
        self.ledger.agreement.reduced()
        self.dot_grads.reduced()

    def backward_interrupted(self) -> None:
        self.fault = Fault.INTERRUPTED_BACKWARD
        self.backend.abandon_backward()
        self.activity = Activity.IDLE

    def gradient_withheld(self) -> None:
        self.window = self.window._replace(is_withheld=True)

    def fault_found(self, fault: Fault, param: Tensor | None = None) -> None:
        self.fault, self._faulty_name = fault, "" if param is None else self.name_of(param)

    # Events between the backward and the update.

    def micro_batch_ended(self, progress: Progress) -> None:
        micro_batches = self.window.micro_batches + bool(self.window.backwards)
        self.window, self.progress = self.window._replace(micro_batches=micro_batches, backwards=0), progress

    def clipped(self, threshold: float) -> None:
        self.window = self.window._replace(is_clipped=self.window.is_clipped or threshold != math.inf)

    def gradient_edited(self, *, is_assigned: bool = False) -> None:
        """The loop has made an edit or used `inputs=`, so stock's update would apply another gradient."""
        if is_assigned:
            self.window = self.window._replace(is_assigned=True)
        self.stock_loop.gradient_edited(is_assigned=is_assigned)

    @contextmanager
    def in_accessor(self, indices: Collection[int] | None, *, writes: bool) -> Iterator[None]:
        """Keep the gradient in step with a `safe_get_*_grad` or `safe_set_*_grad` that runs within."""
        self.dot_grads.store_edits(indices)
        if writes:
            self.dot_grads.await_reads(completes=False)
        if not writes and self.store.gradients.has_gradient() and self.store.reduction.may_have_late:
            self.ledger.settle()
        with native_grads:
            yield
        if writes:
            self.ledger.note_set(indices or ())
            if kept := self.ledger.wholes.tensors.keys() & set(indices or ()):
                for index, whole in self.ledger.gather(kept).items():
                    self.dot_grads.put_whole(index, whole)

    @contextmanager
    def in_gathered_grads(self) -> Iterator[None]:
        before, self.activity = self.window, Activity.GATHERED_GRADS
        try:
            yield
        except BaseException:
            self.window = before  # A clip in the block is lost with its other edits.
            raise
        finally:
            self.activity = Activity.IDLE

    # Events of the update and after it.

    def check_outside(self) -> bool:
        """Whether the optimizer's gradients outside the model are finite. If not, this update is skipped."""
        is_finite = self.outside is None or self.outside.are_finite(self.engine.device)
        if not is_finite:
            self.ledger.note_overflow()
        return is_finite

    def updated(self, *, had_gradient: bool, applied: bool) -> None:
        self._start_window()
        self.progress = Progress.UPDATED
        self.updates += had_gradient
        self.holds_applied_gradient |= applied
        self.store.gradients.forget_room()
        self.ledger.agreement.updated(had_gradient=had_gradient)

    def updating(self) -> AbstractContextManager[None]:
        return added(self, is_updating=True)

    def half_updated(self) -> None:
        """Only some weights have moved, so updates and saves are refused until `optimizer_loaded()`."""
        self._damage = Damage.HALF_UPDATED
        self.zero_grad()

    @contextmanager
    def moving_weights(self) -> Iterator[None]:
        """After an exception within, refuse whatever would go on from a partial update.

        An optimizer without a wrapper has no copies that could disagree, and is left as it would be on DDP.
        """
        view = self.view
        steps_before = 0 if view is None else view.steps_begun
        try:
            yield
        except BaseException:
            order_gathers_after_writes()
            # With whole tensors, another rank may have stepped for this one.
            if view is not None and (view.steps_begun > steps_before or not view.has_deepspeed_layout):
                self.half_updated()
            elif view is not None:  # A part of the gradient may have been scaled.
                self.zero_grad()
                self.fault = Fault.INTERRUPTED_UPDATE
            raise

    def step_returned(self, *, used_gradient: bool) -> None:
        self.progress = Progress.STEPPED if used_gradient else Progress.OPEN

    def stock_will_step(self) -> None:
        if self.view is not None:
            self.close_view()
            View.forget_state(self.store)

    def stock_updated(self) -> None:
        """Stock's update has used the gradient up."""
        self.store.gradients.forget()
        self.ledger.forget()
        self._start_window()
        self.fault = None

    def zero_grad(self, *, set_to_none: bool = True) -> None:
        """Drop the gradient, wherever it is. The engine's count of micro-batches stays."""
        self.require_outside_gathered_grads("zero_grad()")
        if self.activity is Activity.BACKWARD:
            self.backward_interrupted()
        self.whole_grads.release_weights()
        self.dot_grads.zeroing(set_to_none=set_to_none)
        self.store.gradients.discard(set_to_none=set_to_none)
        if self.whole_grads.has_gathered or (self.whole_grads.is_on and set_to_none):
            self.dot_grads.show_wholes()
        self._awaits_reduction = False
        self.backend.forget_backwards()
        self._start_window()
        self.fault, self.holds_applied_gradient = None, False
        self.ledger.clear()

    def zero_grad_outside(self, *, set_to_none: bool = True) -> None:
        if self.outside is not None:
            self.outside.zero_grad(set_to_none)

    def _find_params(self) -> None:
        named = self.engine.param_names
        params = [param for param in named if param.requires_grad and self.backend.has_optimizer]
        params = self.store.params if self.backend.has_store else params
        follow_dtypes(params)
        self.trained = {id(param): param for param in params}
        self.frozen_at_start = [param for param in named if not param.requires_grad]
        self.weight_edits = WeightEdits(self.backend)

    def _make_weights_real(self) -> None:
        if not self.has_real_weights and self.backend.refusal is None:
            self.has_real_weights = True
            real.make_real(self.weight_edits.partitioned)
            copies.watch(self.engine, self.cleanup)

    def _catch_up(self, before: Traces, view: View | None) -> None:
        now, store = self.backend.traces(), self.store
        has_counted = now.global_steps != before.global_steps  # A load sets this too.
        has_updated = has_counted and now.micro_steps != before.micro_steps
        has_loaded = now.state is not before.state
        if has_counted or has_loaded:
            store.masters.stock_moved()
        if has_updated:
            store.gradients.disown()
            self.ledger.forget()
            self._start_window()
            self.fault, self.progress = None, Progress.OPEN
        if has_updated or has_loaded:
            View.forget_state(store)
        if has_loaded:
            self.optimizer_loaded()
        if view is None:
            return
        if has_loaded and view.needs_the_layer:  # Stock loads only a state for flat shards.
            self.open_view()
            return
        if view.needs_the_layer and (has_updated or has_flat_state(store)):
            self._damage = self._damage or Damage.STEPPED_FLAT
        self.view = view
        view.open()

    def _start_window(self) -> None:
        self.window = Window()
        self.stock_loop.window_started()

    def _follow_cleared_grads(self, *, is_on_all_ranks: bool) -> None:
        """Notice that the loop has cleared or zeroed each `.grad` itself, which ends an overflow too."""
        gradients, ledger = self.store.gradients, self.ledger
        if gradients.uses_dot_grad and not gradients.has_gradient():
            ledger.clear()
        elif ledger.overflowed and gradients.uses_dot_grad:
            self.dot_grads.store_edits(None)
            with native_grads:
                grads = [param.grad for param in self.store.params if param.grad is not None]
            if not any(grad.any() for grad in grads):
                ledger.clear()
        elif ledger.overflowed and is_on_all_ranks and gradients.is_reduced and not ledger.norm(math.inf):
            ledger.clear()

    def _follow_new_groups(self) -> None:
        if self.store.follow_new_groups():
            self.trained = {id(param): param for param in self.store.params}
