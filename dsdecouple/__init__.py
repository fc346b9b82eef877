"""Splits DeepSpeed's `step()` into the phases of a PyTorch loop, and keeps engines' gradients apart.

Importing this package adds the methods to `DeepSpeedEngine`, before or after `import deepspeed`.
It imports neither torch nor DeepSpeed itself.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from dsdecouple import activation
from dsdecouple.activation import Status, disable, enable, status
from dsdecouple.errors import DecoupleError, PhaseOrderError, UnsupportedError

if TYPE_CHECKING:
    from collections.abc import Iterable

    from deepspeed import DeepSpeedEngine
    from torch import Tensor, nn

__version__ = "0.1.0"

__all__ = [
    "DecoupleError",
    "PhaseOrderError",
    "Status",
    "UnsupportedError",
    "__version__",
    "backward",
    "clip_grad_norm_",
    "clip_grad_value_",
    "disable",
    "enable",
    "engine_of",
    "status",
]


def backward(
    loss: Tensor,
    *,
    inputs: Tensor | nn.Module | Iterable[Tensor | nn.Module] | None = None,
    retain_graph: bool = False,
    scale_wrt_gas: bool = True,
) -> None:
    """Backpropagate `loss` as `engine.backward` does, with no engine named. It is never isolated.

    `inputs` is a tensor, a module, an engine or an iterable of these: gradients accumulate there and
    nowhere else. Each engine gets its gradient with its own accumulation divisor and loss scale.
    """
    activation.require_active("dsdecouple.backward()")
    from dsdecouple.backprop import entry

    entry.backward(loss, inputs=inputs, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)


def clip_grad_norm_(
    parameters: Tensor | nn.Module | Iterable[Tensor | nn.Module],
    max_norm: float | Tensor,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Clip by one norm over the parameters of any number of engines, and of none, as torch's does."""
    activation.require_active("dsdecouple.clip_grad_norm_()")
    from dsdecouple.phases import joint

    return joint.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)


def clip_grad_value_(
    parameters: Tensor | nn.Module | Iterable[Tensor | nn.Module], clip_value: float | Tensor
) -> None:
    """Clamp the gradients of the parameters of any number of engines, and of none, as torch's does."""
    activation.require_active("dsdecouple.clip_grad_value_()")
    from dsdecouple.phases import joint

    joint.clip_grad_value_(parameters, clip_value)


def engine_of(module_or_param: nn.Module | Tensor) -> DeepSpeedEngine:
    """Return the engine that trains this module or parameter."""
    activation.require_active("dsdecouple.engine_of()")
    from dsdecouple import registry

    return registry.engine_of(module_or_param)


activation.start()
