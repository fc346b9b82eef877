"""A backward as torch makes it on DDP: into all that the loss reaches, and divided by nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import dsdecouple
from dsdecouple.activation.patches import Wrap
from dsdecouple.callers import calling_package
from dsdecouple.integrations.accelerate import engines
from dsdecouple.integrations.torch_arguments import AutogradCall, weighted


def run(
    loss: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    if create_graph:
        raise engines.refusal(
            "A backward cannot take create_graph=True under DeepSpeed, which reduces gradients past "
            "autograd. Use torch.autograd.grad(..., create_graph=True) for the inner gradient."
        )
    loss = weighted(loss, gradient)
    if loss.requires_grad and loss.grad_fn is None:
        loss = loss.clone()  # A loop's stand-in for a batch with nothing to learn from.
    records = engines.alive()
    for record in records:
        record.announce_backward()
    unowned = _unowned_behind(loss, records)
    dsdecouple.backward(loss, inputs=inputs, retain_graph=bool(retain_graph), scale_wrt_gas=False)
    for record, params in unowned.items():  # A clip over `model.parameters()` sees these too.
        record.replicas.average(params)


def _unowned_behind(loss: Tensor, records: list[engines.Prepared]) -> dict[engines.Prepared, list[Any]]:
    """Only of the models that the loss reaches, since one that was dropped may linger on some ranks."""
    from dsdecouple.backprop import graph

    unowned = {record: params for record in records if (params := record.replicas.unowned())}
    if not unowned:
        return {}
    behind = graph.Graph.behind([loss.grad_fn])
    return {
        record: params
        for record, params in unowned.items()
        if (behind.reentrant and record.trains)
        or any(leaf in record.engine.param_names for leaf in behind.leaves.values())
    }


def _autograd_backward(wrapped: Callable[..., None], _instance: None, args: Any, kwargs: Any) -> None:
    """DeepSpeed would refuse it on ZeRO-0 and in fp16, and elsewhere divide it by the accumulation steps."""
    call = AutogradCall(*args, **kwargs)
    if calling_package(past={"torch"}) == "deepspeed" or not _reaches_a_prepared_engine(call.roots):
        wrapped(*args, **kwargs)
    else:
        run(*call.as_tensor_backward())


def _reaches_a_prepared_engine(roots: list[Any]) -> bool:
    from dsdecouple.backprop import graph, session

    prepared = [record.engine for record in engines.alive()]
    is_scaled_by_hand = any(vars(engine).get("_manual_backward_expected") for engine in prepared)
    is_part_of_another = session.current() is not None or graph.current_task() != -1
    if not prepared or is_scaled_by_hand or is_part_of_another or not all(map(torch.is_tensor, roots)):
        return False
    behind = graph.Graph.behind(root.grad_fn for root in roots)
    leaves = behind.leaves.values()
    return bool(behind.reentrant) or any(leaf in engine.param_names for engine in prepared for leaf in leaves)


# `Tensor.backward` goes through this too. It is patched only once there is an engine, so that every other
# program that imports Accelerate keeps torch's function.
_PATCH = Wrap("torch.autograd", "backward", _autograd_backward)
switch_on = _PATCH.apply
switch_off = _PATCH.remove
