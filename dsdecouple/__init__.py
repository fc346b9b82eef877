"""Splits DeepSpeed's `step()` into the phases of a PyTorch loop, and keeps engines' gradients apart.

Importing this package adds the methods to `DeepSpeedEngine`, before or after `import deepspeed`.
It imports neither torch nor DeepSpeed itself.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from dsdecouple import activation
from dsdecouple.activation import Status, disable, enable, status
from dsdecouple.errors import DecoupleError, PhaseOrderError, RankMismatchError, UnsupportedError
from dsdecouple.skipped import SkippedUpdate

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from dsdecouple.arguments import Tensors
    from dsdecouple.engine.api import Engine
else:

    def __getattr__(name: str) -> object:
        if name != "Engine":
            raise AttributeError(f"module 'dsdecouple' has no attribute {name!r}")
        from dsdecouple.engine.api import Engine  # Needs wrapt, which start-up does without.

        return Engine


__version__ = "0.1.0"

__all__ = [
    "DecoupleError",
    "Engine",
    "PhaseOrderError",
    "RankMismatchError",
    "SkippedUpdate",
    "Status",
    "UnsupportedError",
    "__version__",
    "backward",
    "clip_grad_norm_",
    "clip_grad_value_",
    "disable",
    "enable",
    "engine_of",
    "set_optimizer_kind",
    "status",
]


def backward(
    loss: Tensor, *, inputs: Tensors | None = None, retain_graph: bool = False, scale_wrt_gas: bool = True
) -> None:
    """Backpropagate as `engine.backward` does, with no engine named. It is never isolated.

    Args:
        loss: A tensor of one element.
        inputs: A tensor, a module, an engine or an iterable of these. Gradients accumulate only there.
        retain_graph: Keep the graph for another backward.
        scale_wrt_gas: Divide by each engine's `gradient_accumulation_steps`.
    """
    activation.require_active("dsdecouple.backward()")
    from dsdecouple.backprop.backward import backward
    from dsdecouple.engine.changes import around_backward

    with around_backward():
        backward(loss, inputs=inputs, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)


def clip_grad_norm_(
    parameters: Tensors, max_norm: float | Tensor, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Clip the gradients by their total norm, as torch does, and return the norm before clipping.

    Args:
        parameters: Parameters or modules, of any number of engines, and of none.
        max_norm: The largest norm that the gradients keep.
        norm_type: The p of the norm: above 0, or `inf`.
        error_if_nonfinite: Raise, with nothing clipped, if the norm is not finite.
    """
    activation.require_active("dsdecouple.clip_grad_norm_()")
    from dsdecouple.engine import joint_clips

    return joint_clips.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)


def clip_grad_value_(parameters: Tensors, clip_value: float | Tensor) -> None:
    """Clamp each element of the gradients, as torch does.

    Args:
        parameters: Parameters or modules, of any number of engines, and of none.
        clip_value: The largest magnitude that an element keeps.
    """
    activation.require_active("dsdecouple.clip_grad_value_()")
    from dsdecouple.engine import joint_clips

    joint_clips.clip_grad_value_(parameters, clip_value)


def engine_of(module_or_param: nn.Module | Tensor) -> Engine:
    """Return the engine that trains a module or a parameter.

    Args:
        module_or_param: A model, a part of one, or a parameter.
    """
    activation.require_active("dsdecouple.engine_of()")
    from dsdecouple.state import registry

    engine: Engine = registry.engine_of(module_or_param)
    return engine


def set_optimizer_kind(
    optimizer: Optimizer | type[Optimizer], kind: Literal["elementwise", "per_tensor", "global"]
) -> None:
    """Declare which tensors an optimizer's step needs under ZeRO, so that the layer need not probe it.

    Args:
        optimizer: One that no engine has stepped yet, or a class. A class's kind is not its subclasses'.
        kind: "elementwise" if flat shards will do, "per_tensor" if it needs whole tensors one at a time, or
            "global" if it needs all at once.
    """
    from dsdecouple.optimizers import kinds

    kinds.declare(optimizer, kind)


activation.start()
