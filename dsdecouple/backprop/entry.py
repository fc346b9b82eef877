"""`engine.backward` and `dsdecouple.backward`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

from dsdecouple import arguments, registry
from dsdecouple.backprop import hooks, isolation, released
from dsdecouple.backprop.graph import Graph
from dsdecouple.backprop.routing import Router
from dsdecouple.backprop.session import Session
from dsdecouple.backprop.targets import Targets, accumulation_steps
from dsdecouple.errors import PhaseOrderError
from dsdecouple.state import INTERRUPTED, EngineState


def engine_backward(wrapped: Callable[..., Any], engine: DeepSpeedEngine, args: Any, kwargs: Any) -> Any:
    inputs = kwargs.get("inputs")
    kwargs = {key: value for key, value in kwargs.items() if key != "inputs"}
    state = registry.find(engine) if inputs is None else registry.state_of(engine)
    if state is None:
        return wrapped(*args, **kwargs)
    isolated = inputs is None and isolation.applies_to(state)
    if inputs is None and not isolated and not state.driven:
        return wrapped(*args, **kwargs)

    loss, retain_graph, scale_wrt_gas = _stock_arguments(*args, **kwargs)
    _check_loss(loss)
    _catch_up(with_inputs=inputs is not None)
    if inputs is not None:
        if state.is_refused:
            state.require_driven("backward(inputs=)")
        _run(loss, Targets.from_inputs(inputs), state, retain_graph=retain_graph, divides=scale_wrt_gas)
    elif isolated and isolation.may_reach_another_engine(state, graph := Graph.behind([loss.grad_fn])):
        state.require_driven("An isolated backward()")
        targets = Targets({state: set(state.store.trainable())}, any_tensor=True)
        _run(loss, targets, state, graph, retain_graph=retain_graph, divides=scale_wrt_gas, isolated=True)
    else:
        with _around_stock(state, loss, retain_graph) if state.driven else nullcontext():
            return wrapped(*args, **kwargs)
    return loss / accumulation_steps(state) if scale_wrt_gas else loss


def backward(loss: Tensor, *, inputs: object, retain_graph: bool, scale_wrt_gas: bool) -> None:
    _check_loss(loss)
    _catch_up(with_inputs=inputs is not None)
    retain_graph = arguments.flag("retain_graph", retain_graph)
    graph = Graph.behind([loss.grad_fn])
    targets = Targets.everything_in(graph) if inputs is None else Targets.from_inputs(inputs)
    _run(loss, targets, None, graph, retain_graph=retain_graph, divides=scale_wrt_gas)


def _stock_arguments(
    loss: Tensor, retain_graph: object = False, scale_wrt_gas: object = True
) -> tuple[Tensor, bool, bool]:
    return loss, arguments.flag("retain_graph", retain_graph), arguments.flag("scale_wrt_gas", scale_wrt_gas)


def _check_loss(loss: object) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a tensor, not {type(loss).__name__}.")
    if loss.numel() != 1:
        raise ValueError(f"loss must have one element, not the shape {tuple(loss.shape)}. Reduce it first.")
    if loss.grad_fn is None:
        raise ValueError("loss has no graph. Compute it from the model, outside torch.no_grad().")


def _catch_up(*, with_inputs: bool) -> None:
    """Take note of what the loop may have done past the layer."""
    for state in registry.states():
        if with_inputs:
            state.has_seen_inputs = True
            state.weight_edits.watch()
        if state.driven and not state.in_gathered_grads:
            hooks.follow_new_groups(state)
            if state.store.exposed and not state.store.has_gradient():  # It has set each `.grad` to None.
                state.ledger.clear()


def _check_ready(state: EngineState) -> None:
    if state.in_gathered_grads:
        state.require_idle("backward()")
    if state.phased and (state.in_backward or state.window.fault == INTERRUPTED):
        raise PhaseOrderError(INTERRUPTED)


@contextmanager
def _around_stock(state: EngineState, loss: Tensor, retain_graph: bool) -> Iterator[None]:
    """Let stock's backward run, and keep the books of every engine that it reaches."""
    _check_ready(state)
    others = [other for other in registry.states() if other.driven and other is not state]
    loss_scale = state.store.loss_scale
    session = Session(
        Targets({state: set(state.store.trainable())}, others, any_tensor=True),
        loss_scale=loss_scale.value(),
        divisor=1,
        own_divisors=False,
        restricted=False,
        retains_graph=retain_graph,
        caller=state,
    )
    steering: Any = nullcontext()
    if session.loss_scale != 1.0 or retain_graph:
        graph = Graph.behind([loss.grad_fn])
        steering = Router(session, graph, outside_factor=1.0 / session.loss_scale).steering()
    with steering, released.naming_keep_gathered(loss), session.running(), loss_scale.in_stock_backward():
        yield


def _run(
    loss: Tensor,
    targets: Targets,
    caller: EngineState | None,
    graph: Graph | None = None,
    *,
    retain_graph: bool,
    divides: bool,
    isolated: bool = False,
) -> None:
    for state in targets.named:
        _check_ready(state)
    if divides:
        targets.check_shared_parameters()
    targets.check_ranks_agree()
    graph = graph or Graph.behind([loss.grad_fn])

    # A pass for each loss scale: under another engine's, a gradient could overflow or vanish.
    by_scale: dict[float, list[EngineState]] = {}
    for state in targets.engines:
        by_scale.setdefault(state.store.loss_scale.value(), []).append(state)
    passes = sorted(by_scale.items()) or [(1.0, [])]
    outside_divisor = accumulation_steps(caller) if caller is not None and divides else 1
    for number, (loss_scale, engines) in enumerate(passes):
        divisor = accumulation_steps(engines[0]) if engines and divides else outside_divisor
        session = Session(
            targets.among(engines, with_tensors=number == 0),
            loss_scale=loss_scale,
            divisor=divisor,
            own_divisors=divides,
            restricted=isolated or len(passes) > 1 or not targets.any_tensor,
            retains_graph=retain_graph or number < len(passes) - 1,
        )
        router = Router(
            session,
            graph,
            outside_factor=divisor / outside_divisor / loss_scale,
            other_tensors=targets.tensors if number else (),
            on_withheld=isolation.note_withheld if isolated else None,
        )
        with router.steering(), released.naming_keep_gathered(loss), session.running():
            if router.inputs or not session.restricted:
                torch.autograd.backward(
                    _scaled(loss, loss_scale, divisor),
                    retain_graph=session.retains_graph,
                    inputs=router.inputs if session.restricted else None,
                )
        for state in session.factors:
            state.window.decoupled |= not isolated
            _count_backward(state, loss, divides)


def _scaled(loss: Tensor, loss_scale: float, divisor: int) -> Tensor:
    with torch.enable_grad():
        divided = loss if divisor == 1 else loss / divisor
        return divided if loss_scale == 1.0 else divided.float() * loss_scale


def _count_backward(state: EngineState, loss: Tensor, divides: bool) -> None:
    """The books that stock's backward keeps for the monitor and for `global_samples`."""
    engine = state.engine
    if not engine.managed_gradient_accumulation():
        engine._unmanaged_backward_count += 1
    if engine.monitor.enabled:
        share = loss.detach().float().mean() / (accumulation_steps(state) if divides else 1)
        engine.losses = share if engine.losses is None else engine.losses + share
