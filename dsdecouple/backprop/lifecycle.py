"""One engine's part in a backward: DeepSpeed's prologue and epilogue, once each."""

from collections.abc import Iterable

from deepspeed.runtime.base_optimizer import ZeROOptimizer

from dsdecouple.state import EngineState


def begin(state: EngineState, indices: Iterable[int] | None = None) -> None:
    """Start a backward that gives a gradient to these parameters, by default to all that are not frozen."""
    if state.in_backward:
        return
    engine = state.engine
    # Stock refuses tensor.backward() on ZeRO-0, and that must leave the engine as it was.
    if engine._running_engine_backward or engine._support_torch_style_backward:
        expect(state, indices)
        state.store.before_prologue()
        _reset_hook_counts(state)
    with state.calling_deepspeed():
        engine._backward_prologue()
    state.in_backward = True


def expect(state: EngineState, indices: Iterable[int] | None) -> None:
    store = state.store
    store.open()
    store.given.update(store.trainable() if indices is None else indices)
    state.ledger.note_backward()
    state.window.note_backward()
    state.window.held_open |= state.engine._is_gradient_accumulation_boundary is False


def arrive(state: EngineState, index: int) -> None:
    """A gradient is about to be added to this parameter."""
    if index in state.store.bucketed_on_arrival:
        before_bucketing(state, index)


def before_bucketing(state: EngineState, index: int) -> None:
    store = state.store
    if index in store.arrived and not state.engine.inside_no_sync_ctxt:
        # A reentrant checkpoint delivers a parameter's gradient once for each use. DeepSpeed takes
        # one per backward, so for it this backward ends here and another begins.
        state.engine.allreduce_gradients()
        store.open()
    if getattr(store.params[index], "ds_grad_is_ready", True):
        store.arrived.add(index)
        if (
            state.engine.zero_optimization_partition_gradients()
            or state.engine.is_gradient_accumulation_boundary()
        ):
            store.note_reduced(index)


def end(state: EngineState) -> None:
    with state.calling_deepspeed():
        state.engine._backward_epilogue()
    state.store.close()
    state.window.kept_local = state.engine.inside_no_sync_ctxt or not state.engine.enable_backward_allreduce
    state.in_backward = False


def recover(state: EngineState) -> None:
    """Undo what the prologue of an interrupted backward has set going."""
    engine = state.engine
    _reset_hook_counts(state)
    timers = engine.engine_timers
    for name in timers.backward_timers + timers.backward_inner_timers + timers.backward_reduce_timers:
        engine.timers(name).reset()
    if state.partitioning is not None:
        state.partitioning.release_unused()
    state.in_backward = False


def _reset_hook_counts(state: EngineState) -> None:
    # Stock resets these in the forward, and there need not have been one since the last backward.
    optimizer = state.engine.optimizer
    if isinstance(optimizer, ZeROOptimizer):
        optimizer._backward_active_depth = 0
        optimizer._backward_hook_state.reset_for_new_step()
