"""One `DeepSpeedEngine`, asked to do one thing at a time.

Each part of an update goes through DeepSpeed's own `step()`, with the other parts switched off for that call.
That keeps the counters, monitors, timers and the profiler true in every release.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from deepspeed.runtime.engine import is_functorch_transforming
from torch import Tensor

from dsdecouple.backend import support
from dsdecouple.backend.mode import EngineMode
from dsdecouple.backend.partitioning import Partitioning
from dsdecouple.backend.store import Store
from dsdecouple.devices.transfers import upload
from dsdecouple.overrides import Stock, added, do_nothing, intercept, overridden, overridden_if_present
from dsdecouple.requirements import is_before, require, require_declared, require_in_code, uses

uses(
    "engine",
    """
    _backward_epilogue _backward_prologue _config._param_dict _global_grad_norm _manual_backward_expected
    _is_gradient_accumulation_boundary _running_engine_backward _running_engine_backward_count
    _running_engine_backward_lock _running_engine_step _step_applied _support_torch_style_backward
    _unmanaged_backward_count allreduce_gradients basic_optimizer enable_backward_allreduce engine_timers
    gradient_clipping inside_no_sync_ctxt losses lr_scheduler managed_gradient_accumulation micro_steps
    param_names seq_data_parallel_group timers.get_timers torch_autocast_z0_gradscaler
    train_batch_size zero_grad
    """,
)

_ACTIVATION_CHECKPOINTS = "deepspeed.runtime.activation_checkpointing.checkpointing"
CHECKPOINT_INPUTS = ("deepspeed_saved_tensors", "non_tensor_args", "tensor_flags")
"""What DeepSpeed's activation checkpoint erases from its node, even if the graph is retained."""


class Traces(NamedTuple):
    """What stock's `step()` and `load_checkpoint()` change, so that one can tell afterwards that they ran."""

    micro_steps: int
    global_steps: int
    state: object
    """The optimizer's, which it replaces when it loads one."""


class Backend:
    """The calls that the layer makes on one engine."""

    store: Store
    """Its optimizer wrapper. The attribute exists only if `has_store`."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self.engine = engine
        self.mode = EngineMode()
        self.refusal = support.refusal_of(engine)
        self.refusal_to_gather = support.refusal_to_gather(engine)
        """Why its weights cannot be held whole. Without an optimizer that is no `refusal` of backwards."""
        self.has_optimizer = engine.basic_optimizer is not None
        self.has_store = self.has_optimizer and self.refusal is None
        self.partitioning: Partitioning | None = None
        self.is_delegating = False
        """The layer is calling DeepSpeed, so its own patches must pass through."""
        if self.refusal is None:
            require_declared(engine)
            require_in_code(_ACTIVATION_CHECKPOINTS, " ".join(CHECKPOINT_INPUTS))
            self.partitioning = Partitioning.of(engine)
        if self.has_store:
            if isinstance(engine.optimizer, ZeROOptimizer):
                require(
                    engine.optimizer,
                    "_backward_active_depth _backward_hook_state.reset_for_new_step overflow>=0.19.8",
                )
            self.store = support.store_for(engine, self.mode)

    def delegating(self) -> AbstractContextManager[None]:
        return added(self, is_delegating=True)

    @property
    def in_no_sync(self) -> bool:
        return bool(self.engine.inside_no_sync_ctxt)

    @property
    def accumulation_steps(self) -> int:
        return int(self.engine.gradient_accumulation_steps())

    def stated_threshold(self) -> float:
        """The config's `gradient_clipping`, or 0 if it is only DeepSpeed's default."""
        is_stated = "gradient_clipping" in self.engine._config._param_dict
        return max(float(self.engine.gradient_clipping()), 0.0) if is_stated else 0.0

    def traces(self) -> Traces:
        state = getattr(self.store.inner_optimizer, "state", None)
        return Traces(self.engine.micro_steps, self.engine.global_steps, state)

    # Micro-batches. Stock finds boundaries by `micro_steps`, modulo the steps in a window.

    @property
    def _window_size(self) -> int:
        return self.accumulation_steps if self.engine.managed_gradient_accumulation() else 1

    @property
    def is_boundary_held_off(self) -> bool:
        """Whether the loop has called `set_gradient_accumulation_boundary(False)`."""
        return self.engine._is_gradient_accumulation_boundary is False

    def is_at_boundary(self) -> bool:
        engine = self.engine
        return not engine.managed_gradient_accumulation() or bool(engine.is_gradient_accumulation_boundary())

    def is_between_windows(self) -> bool:
        return bool(self.engine.micro_steps % self._window_size == 0)

    def align_count(self) -> None:
        self.engine.micro_steps += -self.engine.micro_steps % self._window_size

    def end_micro_batch(self, *, is_boundary: bool) -> None:
        if is_boundary:
            self.engine.micro_steps += 1
            self.align_count()
            self.engine._step_applied = False
        else:
            with overridden(self.engine, _is_gradient_accumulation_boundary=False), self.delegating():
                DeepSpeedEngine.step(self.engine)

    def forget_backwards(self) -> None:
        self.engine.losses, self.engine._unmanaged_backward_count = None, 0

    # The update.

    def apply_update(
        self,
        update: Callable[[Stock], None],
        micro_batches: int,
        step_scheduler: bool,
        lr_kwargs: dict[str, Any] | None,
    ) -> BaseException | None:
        """Run the engine's `step()`, with `update(original)` in place of the optimizer wrapper's.

        Returns an exception from the scheduler or a monitor, which comes after all has moved.
        """
        engine, optimizer = self.engine, self.store.optimizer

        def step(original: Stock) -> None:
            update(original)
            if not self.store.masters.are_the_params and hasattr(optimizer, "_update_scale"):
                optimizer._update_scale(False)

        updates_before, engine._step_applied = engine.global_steps, False
        self._set_overflow(False)
        scheduler = nullcontext() if step_scheduler else overridden(engine, lr_scheduler=None)
        with self._only_updating(micro_batches), scheduler:
            restore_step = intercept(optimizer, "step", step)
            try:
                DeepSpeedEngine.step(engine, lr_kwargs)
            except BaseException as error:
                self._abandon_step()
                if not engine._step_applied:
                    raise
                if engine.global_steps == updates_before:
                    engine.global_steps += 1
                    engine.global_samples += engine.train_batch_size()
                return error
            finally:
                restore_step()
        return None

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Log the time of a part of the update under `wall_clock_breakdown`, as DeepSpeed's wrappers do."""
        if not self.engine.wall_clock_breakdown():
            yield
            return
        self.engine.timers(name).start()
        yield
        self.engine.timers(name).stop()
        self.engine.timers.log([name])

    def skip_update(self, micro_batches: int) -> None:
        with (
            self._only_updating(micro_batches),
            overridden(self.engine, torch_autocast_z0_gradscaler=None),
            added(self.store.optimizer, step=do_nothing, overflow=True),  # A torch optimizer has no flag.
        ):
            DeepSpeedEngine.step(self.engine)

    def report_update(self, norm: float, *, applied: bool) -> None:
        self.report_norm(norm)
        # Before 0.19.8 only stock's check in fp16 clears the flag, and a stock loop would skip for ever.
        self._set_overflow(not applied and (self.engine.fp16_enabled() or not is_before("0.19.8")))

    def _set_overflow(self, overflow: bool) -> None:
        if hasattr(self.store.optimizer, "overflow"):
            self.store.optimizer.overflow = overflow

    def report_norm(self, norm: float) -> None:
        """Set `get_global_grad_norm()`, in stock's type: a float on ZeRO-0, or else a tensor."""
        engine, is_float = self.engine, self.store.gradients.uses_dot_grad
        reported = norm if is_float else upload(norm, torch.float32, engine.device)
        engine._global_grad_norm = reported
        if hasattr(self.store.optimizer, "_global_grad_norm"):
            self.store.optimizer._global_grad_norm = reported

    def end_window(self, *, applied: bool, in_micro_batch: bool) -> None:
        self.engine._step_applied = applied
        self.engine.micro_steps += in_micro_batch
        self.align_count()

    def skipping_reduction(self) -> ExitStack:
        """Keep stock's step from reducing a collected gradient again, as without managed accumulation."""
        stack = ExitStack()
        if self.store.gradients.has_been_read and not self.engine.managed_gradient_accumulation():
            stack.enter_context(overridden(self.engine, allreduce_gradients=do_nothing))
            finalize = {"finalize_gradient_accumulation_boundary": do_nothing}
            stack.enter_context(overridden_if_present(self.store.optimizer, **finalize))
        return stack

    @contextmanager
    def guarding_stock_update(self, on_partial_update: Callable[[], None]) -> Iterator[None]:
        """After an exception in the wrapper's step, tidy up, and call back if the optimizer's had begun."""
        store = self.store
        # The wrappers set these for each step of the inner optimizer, and put them back only if it returns.
        groups = [(optimizer, optimizer.param_groups) for optimizer in store.inner_optimizers]
        params = [(group, group["params"]) for _, each in groups for group in each]
        grads = [master.tensor.grad for master in store.masters]
        has_begun = False

        def step(stock: Stock, *args: Any, **kwargs: Any) -> Any:
            nonlocal has_begun
            has_begun = True
            return stock(*args, **kwargs)

        try:
            with ExitStack() as stack:
                for optimizer in store.inner_optimizers:
                    stack.callback(intercept(optimizer, "step", step))
                yield
        except BaseException:
            for optimizer, own_groups in groups:
                if "param_groups" in vars(optimizer):
                    optimizer.param_groups = own_groups
            for group, own_params in params:
                group["params"] = own_params
            for master, grad in zip(store.masters, grads, strict=True):
                master.tensor.grad = grad
            self._abandon_step()
            if has_begun:
                on_partial_update()
            raise

    @contextmanager
    def _only_updating(self, micro_batches: int) -> Iterator[None]:
        """Show stock's step a boundary that is reduced already, and have it neither clip nor zero."""
        engine = self.engine
        if not engine.managed_gradient_accumulation():
            micro_batches = engine._unmanaged_backward_count
        samples = micro_batches * (engine.train_batch_size() // self.accumulation_steps)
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
            overridden(self.store.optimizer, zero_grad=do_nothing),
            self.delegating(),
        ):
            yield
        engine._unmanaged_backward_count = 0

    def _abandon_step(self) -> None:
        self.engine._running_engine_step = False
        for timer in self.engine.timers.get_timers().values():
            timer.reset()  # One that is still running refuses its next start.

    # The backward.

    @property
    def accepts_backward(self) -> bool:
        """Whether stock accepts the running backward. It refuses `tensor.backward()` on ZeRO-0."""
        return bool(self.engine._running_engine_backward or self.engine._support_torch_style_backward)

    @property
    def is_scaled_by_hand(self) -> bool:
        """Whether the loop has called `engine.scale(loss)`."""
        return bool(self.engine._manual_backward_expected)

    @property
    def reduces_in_backward(self) -> bool:
        return not self.in_no_sync and bool(self.engine.enable_backward_allreduce)

    @property
    def hooks_pass_through(self) -> bool:
        """Whether DeepSpeed's backward hooks run for the layer itself, or for a `torch.func` transform."""
        return self.is_delegating or bool(is_functorch_transforming())

    @contextmanager
    def running_backward(self) -> Iterator[None]:
        """Keep DeepSpeed's hooks from running the epilogue by themselves."""

        def count(change: int) -> None:
            with self.engine._running_engine_backward_lock:
                attributes = vars(self.engine)
                attributes["_running_engine_backward_count"] += change
                attributes["_running_engine_backward"] = attributes["_running_engine_backward_count"] > 0

        count(1)
        try:
            yield
        finally:
            count(-1)

    def run_prologue(self) -> None:
        if self.accepts_backward:
            self.store.gradients.before_prologue()
            self._reset_hook_counts()
        with self.delegating():
            self.engine._backward_prologue()

    def run_epilogue(self) -> None:
        self.store.reduction.reduce_finished_leaves()
        with self.delegating():
            self.engine._backward_epilogue()
        self.store.gradients.close()

    def abandon_backward(self) -> None:
        """Undo what the prologue of an interrupted backward has set going."""
        self._reset_hook_counts()
        timers = self.engine.engine_timers
        for name in timers.backward_timers + timers.backward_inner_timers + timers.backward_reduce_timers:
            self.engine.timers(name).reset()
        if self.partitioning is not None:
            self.partitioning.release_unused()

    def count_backward(self, loss: Tensor, divisor: int) -> None:
        """Count a backward as stock's does, for the monitor and for `global_samples`."""
        engine = self.engine
        if not engine.managed_gradient_accumulation():
            engine._unmanaged_backward_count += 1
        if engine.monitor.enabled:
            share = loss.detach().float().mean() / divisor
            engine.losses = share if engine.losses is None else engine.losses + share

    def _reset_hook_counts(self) -> None:
        # Stock resets these in the forward, and there need not have been one since the last backward.
        optimizer = self.engine.optimizer
        if isinstance(optimizer, ZeROOptimizer):
            optimizer._backward_active_depth = 0
            optimizer._backward_hook_state.reset_for_new_step()
