"""`zero_grad()`, on the engine, on its optimizers and on any part of its model."""

from collections.abc import Callable
from typing import Any

import torch
from deepspeed import DeepSpeedEngine

from dsdecouple import arguments, registry
from dsdecouple.backprop import lifecycle
from dsdecouple.state import INTERRUPTED, EngineState

_IGNORED = (
    "zero_grad() was called on the model or on the optimizer given to deepspeed.initialize() before this "
    "engine's first phase call, and ZeRO ignored it. Call engine.zero_grad(), now and in its place."
)


def engine_zero_grad(wrapped: Callable[[], None], engine: DeepSpeedEngine, args: Any, kwargs: Any) -> None:
    state = registry.find(engine)
    set_to_none = _set_to_none(*args, **kwargs)
    if state is None or state.delegating or not state.driven:
        wrapped()
    else:
        _zero_grad(state, set_to_none, wrapped, of_optimizer=False)
        drop_untrained(state)


def optimizer_zero_grad(state: EngineState, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """On the optimizer that `deepspeed.initialize` returned."""
    _zero_grad(state, _set_to_none(*args, **kwargs), lambda: original(*args, **kwargs), of_optimizer=True)


def inner_zero_grad(state: EngineState, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """On the optimizer inside DeepSpeed's wrapper, which sees only master weights."""
    if state.phased:
        discard(state, set_to_none=_set_to_none(*args, **kwargs))
        return
    if state.store.has_gradient():
        state.window.fault = state.window.fault or _IGNORED
    original(*args, **kwargs)


def module_zero_grad(wrapped: Callable[..., None], module: torch.nn.Module, args: Any, kwargs: Any) -> None:
    """On any module, since under ZeRO the gradients are not in its parameters' `.grad`."""
    states = [state for state in registry.states() if state.driven and not state.in_gathered_grads]
    if states and not getattr(module, "_is_replica", False):
        ids = {id(param) for param in module.parameters()}
        for state in states:
            indices = [state.store.index_of[key] for key in ids & state.trained.keys()]
            if indices:
                _zero_part(state, sorted(indices), set_to_none=_set_to_none(*args, **kwargs))
    wrapped(*args, **kwargs)


def _zero_part(state: EngineState, indices: list[int], *, set_to_none: bool) -> None:
    store = state.store
    if not state.phased:
        if store.exposed or store.given.isdisjoint(indices):
            return
        if store.survives_stock_zero_grad(of_optimizer=False):
            state.window.fault = state.window.fault or _IGNORED
        elif store.has_been_read:  # That has moved the gradient out of `.grad`, where stock drops it.
            state.ledger.drop(indices)
    elif set(indices).issuperset(store.given) and (not store.exposed or len(indices) == len(store.params)):
        discard(state, set_to_none=set_to_none)
    elif store.exposed or not store.given.isdisjoint(indices):
        state.require_idle("zero_grad() on a part of the model")
        store.collect()
        had = store.given.intersection(indices)
        state.ledger.drop(indices)
        if not set_to_none:
            store.give(had)


def _zero_grad(
    state: EngineState, set_to_none: bool, stock: Callable[[], None], *, of_optimizer: bool
) -> None:
    window, store = state.window, state.store
    pending = window.had_backward and window.fault != INTERRUPTED and not state.in_backward
    held_open = window.held_open or state.engine._is_gradient_accumulation_boundary is False
    if not state.phased and pending and held_open:
        state.warn_once(
            "zero_grad() was called in the middle of an accumulation window. It does what it does in stock "
            "DeepSpeed, where the ZeRO stage decides whether the gradient is dropped. Call it once per "
            "update, or use accumulation_boundary(), after which it always drops the gradient."
        )
        if store.survives_stock_zero_grad(of_optimizer=of_optimizer):
            with state.calling_deepspeed():
                stock()
            return
    emptied = window.emptied or (not state.phased and bool(window.backwards))
    still_open = window.held_open
    discard(state, set_to_none=set_to_none)
    window.emptied, window.held_open = emptied, still_open


def discard(state: EngineState, *, set_to_none: bool = True) -> None:
    """Drop the gradient, wherever it is. The micro-batch count stays."""
    if state.in_gathered_grads:
        state.require_idle("zero_grad()")
    engine, store = state.engine, state.store
    if state.in_backward:
        lifecycle.recover(state)
    if store.exposed:
        kept = {index for index, param in enumerate(store.params) if param.grad is not None}
    else:
        kept = set(store.given)
    store.discard()
    if not set_to_none:
        store.keep_as_zeros(kept)
    engine.losses = None
    engine._unmanaged_backward_count = 0
    state.window.restart()
    state.window.fault = None
    state.window.applied_since_zeroing = False
    state.ledger.clear()


def drop_untrained(state: EngineState) -> None:
    """Drop the gradients of the model's parameters that no engine's optimizer has."""
    for param in state.engine.param_names:
        if id(param) not in state.trained and param.grad is not None and not registry.trainers_of(param):
            param.grad = None


def _set_to_none(set_to_none: object = True) -> bool:
    return arguments.flag("set_to_none", set_to_none)
