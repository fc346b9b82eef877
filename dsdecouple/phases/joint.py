"""Clips over parameters of any number of engines, and of none, with the arguments of torch's."""

import math
from collections.abc import Container

import torch
from torch import Tensor

from dsdecouple import arguments, registry
from dsdecouple.gradients.ledger import clip_coefficient
from dsdecouple.phases import gradient_methods, phases, update
from dsdecouple.state import EngineState


@torch.no_grad()
def clip_grad_norm_(
    parameters: object, max_norm: object, norm_type: object = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    threshold, order = arguments.number("max_norm", max_norm), arguments.norm_type(norm_type)
    if threshold < 0:
        raise ValueError(f"max_norm must be 0 or more, not {threshold}.")
    held, grads = _split(parameters, "clip_grad_norm_()")
    if len(held) == 1 and not grads and not error_if_nonfinite:
        [(state, params)] = held.items()
        norm = phases.clip(state, threshold, order, arguments.selection(state, params))
        state.note_phase_call()
        return torch.tensor(norm, dtype=torch.float32, device=state.engine.device)

    selections = {state: arguments.selection(state, params) for state, params in held.items()}
    norms = {state: state.ledger.norm(order, selection) for state, selection in selections.items()}
    others = [torch.nn.utils.get_total_norm(grads, order).item()] if grads else []
    norm = torch.linalg.vector_norm(
        torch.tensor([0.0, *norms.values(), *others], dtype=torch.float64), order
    ).item()
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(f"The total norm of order {order} of the gradients of parameters is non-finite.")
    coefficient = clip_coefficient(threshold, norm)
    for state, selection in selections.items():
        state.ledger.scale(coefficient, selection)
        state.window.clipped |= threshold != math.inf
        state.note_phase_call()
        if selection is None and order == 2.0 and state.store.has_gradient():
            update.report_norm(state, norms[state])
    for grad in grads:
        grad.mul_(coefficient)
    devices = [*(state.engine.device for state in held), *(grad.device for grad in grads), None]
    return torch.tensor(norm, dtype=torch.float32, device=devices[0])


@torch.no_grad()
def clip_grad_value_(parameters: object, clip_value: object) -> None:
    bound = gradient_methods.checked_clip_value(clip_value)
    held, grads = _split(parameters, "clip_grad_value_()")
    for state, params in held.items():
        gradient_methods.clip_grad_value_(state.engine, bound, params=params)
    for grad in grads:
        grad.clamp_(-bound, bound)


def stands_for(state: EngineState, ids: Container[int]) -> list[Tensor]:
    """The engine's parameters among these tensors, and those whose master weights are.

    The latter are what `optimizer.param_groups` has once DeepSpeed has wrapped the optimizer.
    """
    params = {key: param for key, param in state.trained.items() if key in ids}
    for master in state.store.masters if state.has_store else ():
        if id(master.tensor) in ids:
            params.update(
                (id(state.store.params[index]), state.store.params[index]) for index in master.indices
            )
    return list(params.values())


def _split(parameters: object, call: str) -> tuple[dict[EngineState, list[Tensor]], list[Tensor]]:
    """The parameters whose gradients each engine holds, and the `.grad` of the others."""
    remaining = {id(tensor): tensor for tensor, _ in arguments.tensors("parameters", parameters)}
    if not remaining:
        raise ValueError(
            "parameters is empty, as optimizer.param_groups is under ZeRO-3 and a generator that has been "
            "used is. Pass model.parameters(), anew for each call."
        )
    held = {}
    for state in registry.states():
        params = [] if state.in_gathered_grads else stands_for(state, remaining)
        if params:
            held[phases.ready(state.engine, call, phase=True)] = params
            for tensor in [*params, *(master.tensor for master in state.store.masters)]:
                remaining.pop(id(tensor), None)
    return held, [tensor.grad for tensor in remaining.values() if tensor.grad is not None]
