"""torch's gradient clipping functions, over parameters of any number of engines, and of none."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsdecouple import activation, arguments
from dsdecouple.activation.patches import Patch, WrapInside
from dsdecouple.backend import parallelism
from dsdecouple.devices.transfers import upload
from dsdecouple.engine import changes, update
from dsdecouple.engine import gradient_access as access
from dsdecouple.engine.api import Engine
from dsdecouple.gradients.ledger import Selection, clip_coefficient
from dsdecouple.optimizers.groups import is_borrowing
from dsdecouple.overrides import Stock
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.values import Activity


@torch.no_grad()
def clip_grad_norm_(
    parameters: object,
    max_norm: object,
    norm_type: object = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    threshold, order = arguments.at_least_zero("max_norm", max_norm), arguments.norm_type(norm_type)
    held, others = _split(parameters, "clip_grad_norm_()")
    grads = [tensor.grad for tensor in others if tensor.grad is not None]
    spread = _split_ones(others)
    selections = {controller: access.select(controller, params) for controller, params in held.items()}
    # One rank may measure alone, as it may read each `.grad`.
    is_read = threshold == math.inf and all(each.is_driven or each.whole_grads.has_gathered for each in held)
    # Not by `grads` alone, which only some ranks may have.
    is_joint = grads or error_if_nonfinite or any(each.requires_grad for each in others)
    if len(held) == 1 and not (is_read or is_joint):
        [(controller, selection)] = selections.items()
        norm = update.clip(controller, threshold, order, selection)
        controller.phase_called()
        return access.as_tensor(controller, norm)

    norms = {each: _norm(each, selection, order, is_read=is_read) for each, selection in selections.items()}
    rest = [_norm_over(group, params, order) for group, params in spread.items()]
    counted = {id(param.grad) for params in spread.values() for param in params}
    if alike := [grad for grad in grads if id(grad) not in counted]:
        rest.append(torch.nn.utils.get_total_norm(alike, order).item())
    norm = torch.tensor([0.0, *norms.values(), *rest], dtype=torch.float64).norm(order).item()
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(f"The total norm of order {order} of the gradients of parameters is non-finite.")
    coefficient = clip_coefficient(threshold, norm)
    for controller, selection in selections.items():
        if not is_read:
            controller.ledger.scale(coefficient, selection)
            controller.phase_called()
        is_total = selection is None and order == 2.0
        update.note_clip(controller, threshold, norms[controller], is_total=is_total)
    for grad in grads if coefficient != 1.0 else ():
        grad.mul_(coefficient)
    devices = [*(controller.engine.device for controller in held), *(grad.device for grad in grads)]
    return upload(norm, torch.float32, devices[0] if devices else torch.get_default_device())


@torch.no_grad()
def clip_grad_value_(parameters: object, clip_value: object, foreach: bool | None = None) -> None:
    bound = arguments.at_least_zero("clip_value", clip_value)
    held, others = _split(parameters, "clip_grad_value_()")
    for controller, params in held.items():
        Engine.clip_grad_value_(controller.engine, bound, params=params)
    for grad in (tensor.grad for tensor in others if tensor.grad is not None):
        grad.clamp_(-bound, bound)


def _norm(controller: Controller, selection: Selection, order: float, *, is_read: bool) -> float:
    if not is_read:
        return controller.ledger.norm(order, selection)
    store, dot_grads = controller.store, controller.dot_grads
    is_whole = controller.whole_grads.has_gathered or (dot_grads.is_native and store.gradients.is_reduced)
    if not is_whole or parallelism.has_split_params(controller.engine):
        return dot_grads.requests.norm(selection, order, "the gradient's norm")
    params = store.params if selection is None else [store.params[index] for index in selection]
    grads = [param.grad for param in params if param.grad is not None]
    norms = [torch.linalg.vector_norm(grad, order, dtype=torch.float32) for grad in grads]
    return float(torch.stack(norms).double().norm(order)) if norms else 0.0


def _split_ones(tensors: Collection[Tensor]) -> dict[Any, list[Tensor]]:
    """The experts and slices among these, by the group on whose ranks each is another tensor."""
    engines = [each.engine for each in registry.controllers() if parallelism.has_split_params(each.engine)]
    by_group = defaultdict(list)
    for tensor in tensors if engines else ():
        owner = next((each for each in engines if tensor.requires_grad and tensor in each.param_names), None)
        if owner is not None and (group := parallelism.split_over(owner, tensor)) is not None:
            by_group[group].append(tensor)
    return by_group


def _norm_over(group: Any, params: list[Tensor], order: float) -> float:
    grads = [param.grad for param in params if param.grad is not None]
    own = torch.nn.utils.get_total_norm(grads, order).to(params[0].device, torch.float32)
    norms = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(norms, own, group=group)
    return float(torch.stack(norms).double().norm(order))


def _split(parameters: object, call: str) -> tuple[dict[Controller, list[Tensor]], list[Tensor]]:
    """The parameters whose gradients each engine holds, and the other tensors."""
    remaining = {id(tensor): tensor for tensor, _ in arguments.tensors("parameters", parameters)}
    if not remaining:
        raise ValueError(
            "parameters is empty, as optimizer.param_groups is under ZeRO-3 and a generator that has been "
            "used is. Pass model.parameters(), anew for each call."
        )
    held = {}
    untrained = {
        key for key, each in remaining.items() if each.requires_grad and not registry.trainers_of(each)
    }
    for controller in registry.controllers() if untrained else ():
        if controller.activity is Activity.IDLE and controller.layout.awaits_any(untrained):
            changes.follow_at_phase_call(controller, call)
    for controller in registry.controllers():
        if controller.activity is not Activity.GATHERED_GRADS and (params := _among(controller, remaining)):
            controller.require_ready(call, is_phase=True)
            held[controller] = params
            for tensor in params:
                remaining.pop(id(tensor), None)
            for master in controller.store.masters if remaining else ():
                remaining.pop(id(master.tensor), None)
    return held, list(remaining.values())


def _among(controller: Controller, ids: Collection[int]) -> list[Tensor]:
    """The engine's parameters among these tensors, and those whose master weights are.

    The latter are what `optimizer.param_groups` has once DeepSpeed has wrapped the optimizer.
    """
    params = [controller.trained[key] for key in ids if key in controller.trained]
    has_others = len(params) < len(ids) and controller.backend.has_store
    for master in controller.store.masters if has_others else ():
        if id(master.tensor) in ids:
            params += [controller.store.params[index] for index in master.indices]
    return params


def _torch_patch(through_engines: Callable[..., Any], threshold_name: str) -> Patch:
    """A patch that makes torch's function of this name clip through the engines, or warn.

    By itself it finds no `.grad` under ZeRO.
    """
    name = through_engines.__name__

    def wrapper(stock: Stock, _instance: None, args: Any, kwargs: Any) -> Any:
        alive = registry.controllers()
        if not alive or is_borrowing() or not (args or "parameters" in kwargs):
            return stock(*args, **kwargs)
        kwargs = dict(kwargs)
        given, *others = args or [kwargs.pop("parameters")]
        parameters = [given] if isinstance(given, Tensor) else list(given)
        ids = {id(param) for param in parameters}
        reached = [each for each in alive if _among(each, ids)]
        if any(each.backend.is_delegating for each in reached):  # The optimizer's step() has `.grad`.
            return stock(parameters, *others, **kwargs)
        if not parameters:  # They may be from the empty groups of a ZeRO-3 optimizer.
            reached = [each for each in alive if each.partitioning and each.window.had_backward]
        holders = [each for each in reached if each.activity is not Activity.GATHERED_GRADS]
        if holders and all(each.is_supported and _clips_through_engine(each) for each in holders):
            with ExitStack() as stack:
                for each in (each for each in holders if each.is_driven):
                    stack.enter_context(each.stock_loop.going_on())
                return through_engines(parameters, *others, **kwargs)
        is_split = not holders and any(parallelism.has_split_params(each.engine) for each in reached)
        result = (through_engines if is_split else stock)(parameters, *others, **kwargs)
        for controller in reached:
            if controller not in holders:
                controller.clipped(float(others[0] if others else kwargs[threshold_name]))
            elif controller.engine.zero_optimization() or _has_loss_scale(controller):
                controller.warn_once(
                    f"torch.nn.utils.{name}() sees no gradient under ZeRO, and a scaled one under a loss "
                    f"scale. Call engine.{name}() instead."
                )
        return result

    return WrapInside("torch.nn.utils.clip_grad", name, wrapper)


def _has_loss_scale(controller: Controller) -> bool:
    return controller.is_supported and controller.store.loss_scale.active


def _clips_through_engine(controller: Controller) -> bool:
    # On ZeRO-0 in fp16, it is the layer that has put the loss scale into `.grad`.
    is_scaled_by_us = controller.store.gradients.uses_dot_grad and controller.engine.fp16_enabled()
    is_opted_in = activation.is_integrating() or controller.whole_grads.is_on
    return controller.is_driven or is_opted_in or is_scaled_by_us


PATCHES = [_torch_patch(clip_grad_norm_, "max_norm"), _torch_patch(clip_grad_value_, "clip_value")]
