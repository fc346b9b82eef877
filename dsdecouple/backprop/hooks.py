"""What the layer does when autograd reaches an engine's outputs and parameters."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from deepspeed import DeepSpeedEngine
from deepspeed.runtime.engine import is_functorch_transforming
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dsdecouple import registry
from dsdecouple.backprop import divisions, graph, lifecycle, released, session
from dsdecouple.gradients.zero0 import PlainStore
from dsdecouple.state import EngineState

_NOT_SCALED = (
    "A backward reached this engine's parameters without its loss scale. Call engine.zero_grad(), and use "
    "engine.backward(loss) or dsdecouple.backward(loss)."
)


def watch_parameters(state: EngineState, start: int = 0) -> None:
    """Hear of every gradient before it is accumulated, however the backward was started."""
    reference = weakref.ref(state)
    for index, param in enumerate(state.store.params[start:], start):
        if not (param.is_floating_point() or param.is_complex()):
            continue
        hook = unserializable_hook(functools.partial(_on_gradient, reference, index))
        trainable = param.requires_grad  # torch registers no hook on a frozen tensor, but keeps one.
        state.cleanup.callback(param.requires_grad_(True).register_hook(hook).remove)
        param.requires_grad_(trainable)


def follow_new_groups(state: EngineState) -> None:
    """Follow `optimizer.add_param_group()`, which only an unwrapped optimizer supports."""
    store = state.store
    if isinstance(store, PlainStore) and store.has_new_groups():
        known = len(store.params)
        store.lay_out()
        state.find_trained()
        watch_parameters(state, known)


def _on_gradient(reference: weakref.ref[EngineState], index: int, grad: Tensor | None) -> Tensor | None:
    state = reference()
    if state is None or not state.driven or not state.store.params[index].requires_grad:
        return None
    if state.in_gathered_grads:
        state.require_idle("A backward")
    if state.partitioning is not None:
        released.check_is_whole(state, state.store.params[index], grad)
    running = session.current()
    if running is None:
        _arrive_outside_session(state, index)
        return None
    if not running.is_accumulating(state.store.params[index]):
        return None
    factor = running.factors.get(state)
    shared_with = _earlier_trainers(state, index, running) if state.store.updates_in_place else []
    if factor is None:
        if shared_with:  # The other engine reduces it now, and this one when it needs to.
            if not state.store.is_open:
                lifecycle.expect(state, ())
            state.store.given.add(index)
            return None
        factor = running.join(state)
    lifecycle.arrive(state, index)
    return None if factor == 1.0 or grad is None or shared_with else grad * factor


def _earlier_trainers(state: EngineState, index: int, running: session.Session) -> list[EngineState]:
    """Engines that joined before this one and train the same parameter."""
    key, earlier = id(state.store.params[index]), []
    for other in running.factors:
        if other is state:
            break
        if key in other.trained:
            earlier.append(other)
    return earlier


def _arrive_outside_session(state: EngineState, index: int) -> None:
    if graph.is_restricted() and not graph.accumulates_into(state.store.params[index]):
        return
    if not state.in_backward:
        # It went past engine.forward, so DeepSpeed runs neither prologue nor epilogue.
        if not state.store.is_open:
            lifecycle.expect(state, _reached(state))
        state.store.given.add(index)
        if state.store.loss_scale.active and not state.engine._manual_backward_expected:
            state.window.fault = _NOT_SCALED
    lifecycle.arrive(state, index)


def _reached(state: EngineState) -> list[int] | None:
    """The parameters that a backward started by torch gives a gradient, or None for all."""
    if not graph.is_restricted():
        return None
    params = state.store.params if state.has_store else []
    return [index for index, param in enumerate(params) if graph.accumulates_into(param)]


def _is_silenced(state: EngineState | None) -> bool:
    """Whether the hooks that `engine.forward` put on its outputs are to do nothing."""
    if state is None or state.delegating or is_functorch_transforming():
        return False
    running = session.current()
    if running is not None:
        if state.is_refused and not running.restricted and running.caller is None and state.trained:
            state.require_driven("dsdecouple.backward()")
        return running.restricted or running.caller is None or not state.is_refused
    return not state.is_refused and not state.in_backward and _reached(state) == []


def prologue(wrapped: Callable[[], None], engine: DeepSpeedEngine, _args: Any, _kwargs: Any) -> None:
    state = registry.find(engine)
    if _is_silenced(state):
        return
    if state is None or state.delegating or not state.driven or is_functorch_transforming():
        wrapped()
    else:
        lifecycle.begin(state, _reached(state))


def output_gradient(wrapped: Callable[..., Any], engine: DeepSpeedEngine, args: Any, kwargs: Any) -> Any:
    state = registry.find(engine)
    if _is_silenced(state):
        return args[0]
    if state is not None and not state.is_refused and not is_functorch_transforming():
        if state.driven:  # Stock runs the prologue only in the first backward over a graph.
            lifecycle.begin(state, _reached(state))
        if engine.gradient_accumulation_steps() > 1:
            divisions.note()
    return wrapped(*args, **kwargs)


def epilogue(wrapped: Callable[[], None], engine: DeepSpeedEngine, _args: Any, _kwargs: Any) -> None:
    state = registry.find(engine)
    if state is None or state.delegating or not state.driven:
        wrapped()
    elif session.current() is None:
        lifecycle.end(state)


def reduction(wrapped: Callable[..., None], engine: DeepSpeedEngine, args: Any, kwargs: Any) -> None:
    state = registry.find(engine)
    if state is None or not state.driven:
        wrapped(*args, **kwargs)
        return
    with state.store.reducing():
        wrapped(*args, **kwargs)
