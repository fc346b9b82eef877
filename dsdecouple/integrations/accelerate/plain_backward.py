"""A backward as torch makes it on DDP: into all that the loss reaches, and divided by nothing."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from accelerate.state import GradientState
from torch import Tensor

import dsdecouple
from dsdecouple.activation.patches import Wrap
from dsdecouple.integrations.accelerate import engines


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
    if gradient is not None:
        loss = (loss * gradient.detach()).sum()
    elif loss.requires_grad and loss.grad_fn is None:
        loss = loss.clone()  # A loop's stand-in for a batch with nothing to learn from.
    state = GradientState()
    synchronizes = bool(state.sync_gradients or state.plugin_kwargs.get("sync_each_batch"))
    for record in engines.alive():
        record.announce_backward(synchronizes=synchronizes)
    dsdecouple.backward(loss, inputs=inputs, retain_graph=bool(retain_graph), scale_wrt_gas=False)


def _tensor_backward(wrapped: Callable[..., None], loss: Tensor, args: Any, kwargs: Any) -> None:
    """DeepSpeed would refuse it on ZeRO-0 and in fp16, and elsewhere divide it by the accumulation steps."""
    if _is_called_by_deepspeed() or not _reaches_a_prepared_engine(loss):
        wrapped(*args, **kwargs)
    else:
        run(loss, *args, **kwargs)


def _is_called_by_deepspeed() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and _package_of(frame) in ("dsdecouple", "wrapt", "torch"):
        frame = frame.f_back
    return frame is not None and _package_of(frame) == "deepspeed"


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _reaches_a_prepared_engine(loss: Tensor) -> bool:
    from dsdecouple.backprop import graph

    prepared = [record.engine for record in engines.alive()]
    is_scaled_by_hand = any(vars(engine).get("_manual_backward_expected") for engine in prepared)
    if not prepared or loss.grad_fn is None or is_scaled_by_hand or graph.current_task() != -1:
        return False
    behind = graph.Graph.behind([loss.grad_fn])
    leaves = behind.leaves.values()
    return bool(behind.reentrant) or any(leaf in engine.param_names for engine in prepared for leaf in leaves)


# Only once there is an engine: every other program that imports Accelerate keeps torch's method.
_PATCH = Wrap("torch", "Tensor.backward", _tensor_backward)
switch_on = _PATCH.apply
switch_off = _PATCH.remove
