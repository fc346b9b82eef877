"""Reading and editing gradients, as methods of `DeepSpeedEngine`.

Every value is the gradient as PyTorch would hold it: averaged over ranks, free of the loss scale,
with earlier clips and edits in it. All ranks call these together.
"""

import math

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

from dsdecouple import arguments
from dsdecouple.arguments import Tensors
from dsdecouple.gradients.shards import full_shape
from dsdecouple.phases.phases import ready
from dsdecouple.state import EngineState


def grad_norm(self: DeepSpeedEngine, norm_type: float = 2.0, *, params: Tensors | None = None) -> Tensor:
    """The total norm of the gradient, for any `norm_type` above 0 or `inf`. 0 if there is none."""
    state = ready(self, "grad_norm()")
    norm = state.ledger.norm(arguments.norm_type(norm_type), arguments.selection(state, params))
    return torch.tensor(norm, dtype=torch.float32, device=self.device)


def grad_norms(self: DeepSpeedEngine, norm_type: float = 2.0) -> dict[str, Tensor]:
    """The norm of each trained parameter's gradient, as in `module.named_parameters()`, in one collective."""
    state = ready(self, "grad_norms()")
    norms = state.ledger.norms(arguments.norm_type(norm_type))
    scalars = torch.tensor(norms, dtype=torch.float32, device=self.device).unbind()
    index_of = state.store.index_of
    frozen = {id(param) for param in state.frozen_at_start if not param.requires_grad}
    return {
        name: scalars[index_of[id(param)]]
        for name, param in self.module.named_parameters()
        if id(param) in index_of and id(param) not in frozen
    }


def clip_grad_value_(
    self: DeepSpeedEngine, clip_value: float | Tensor, *, params: Tensors | None = None
) -> None:
    """Clamp each element of the gradient to `[-clip_value, clip_value]`."""
    state = ready(self, "clip_grad_value_()", phase=True)
    bound = checked_clip_value(clip_value)
    state.ledger.clip_value(bound, arguments.selection(state, params))
    state.window.clipped |= bound != math.inf
    state.note_phase_call()


def scale_grads_(self: DeepSpeedEngine, factor: float | Tensor, *, params: Tensors | None = None) -> None:
    """Multiply the gradient by a factor that is the same on every rank."""
    state = ready(self, "scale_grads_()")
    multiplier = arguments.number("factor", factor)
    if math.isinf(multiplier):
        raise ValueError(f"factor must be finite, not {multiplier}. Was it divided by a count of 0?")
    state.ledger.scale(multiplier, arguments.selection(state, params))
    state.window.decoupled = True


def unscale_grads_(self: DeepSpeedEngine) -> None:
    """On ZeRO-0, make `.grad` the true gradient, in fp32, until the next backward. Nothing else needs it."""
    state = ready(self, "unscale_grads_()")
    if state.store.loss_scale.active:
        state.ledger.unscale()
        state.window.decoupled = True


def get_grad(self: DeepSpeedEngine, param: Tensor) -> Tensor | None:
    """An fp32 copy of one parameter's whole gradient, or None if it has none."""
    state = ready(self, "get_grad()")
    index = _index_of(state, param)
    return None if index is None else state.ledger.gather([index]).get(index)


def set_grad(self: DeepSpeedEngine, param: Tensor, value: Tensor | None) -> None:
    """Replace one parameter's whole gradient. With None it has none, and the update leaves it alone."""
    state = ready(self, "set_grad()")
    index = _index_of(state, param)
    if index is None:
        raise ValueError(f"param is {state.name_of(param)}, which this engine does not train.")
    if value is None:
        state.ledger.drop([index])
    else:
        check_gradient("value", value, param)
        state.ledger.assign({index: value})
    state.window.decoupled = True
    state.window.emptied = False


def checked_clip_value(clip_value: object) -> float:
    bound = arguments.number("clip_value", clip_value)
    if bound < 0:
        raise ValueError(f"clip_value must be 0 or more, not {bound}.")
    return bound


def check_gradient(name: str, value: object, param: Tensor) -> None:
    if not isinstance(value, Tensor) or value.is_complex() or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense, real tensor, not {type(value).__name__}.")
    if value.shape != full_shape(param):
        raise ValueError(
            f"{name} has the shape {tuple(value.shape)}, but the parameter has {tuple(full_shape(param))}."
        )


def _index_of(state: EngineState, param: object) -> int | None:
    if not isinstance(param, Tensor):
        raise TypeError(f"param must be a parameter, not {type(param).__name__}.")
    arguments.selection(state, param, "param")
    return state.store.index_of.get(id(param))
