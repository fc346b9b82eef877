"""Helpers for single parameters, which ZeRO-3 may have partitioned.

Importing this does not import DeepSpeed.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ContextDecorator, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dsdecouple.backend.prefetches import wait_for_prefetches
from dsdecouple.requirements import uses

uses("torch", "_C.DisableTorchFunctionSubclass _C.TensorBase.data Tensor._post_accumulate_grad_hooks")

unwatched = torch._C.DisableTorchFunctionSubclass
"""Within this, a released ZeRO-3 parameter is the empty tensor that DeepSpeed takes it for."""
native_data: Any = vars(torch._C.TensorBase)["data"]
"""torch's own descriptor of `.data`."""
RECORD = "_dsdecouple_weight"
"""The attribute in which a ZeRO-3 parameter has its `Weight`."""

_pinned = WeakIdKeyDictionary()


class _NativeGrads(ContextDecorator):
    depth = 0  # Not for each thread: a backward goes on in others.
    depth_of_program = 0
    """The depth at which the program's own code runs, and at which weights compute as it has given them."""

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_exception: object) -> None:
        self.depth -= 1


native_grads = _NativeGrads()
"""Within this block or decorated function, `.grad` is what torch and DeepSpeed have put there."""


def name_in(engine: Any, param: Tensor) -> str:
    return str(engine.param_names.get(param, "a parameter outside the model"))


def has_partition(tensor: object) -> bool:
    """Whether ZeRO-3 manages this tensor, be it gathered now or not."""
    return hasattr(tensor, "ds_id")


def is_real(param: Tensor) -> bool:
    """Whether this is a ZeRO-3 parameter that behaves as in PyTorch wherever the program touches it."""
    return RECORD in vars(param) and vars(param)[RECORD].is_real


def as_in_stock(params: Iterable[Tensor]) -> AbstractContextManager[None]:
    """Give real ZeRO-3 parameters their own class for a block, and with that their empty data."""
    return _suspending(params, 1)


def as_in_pytorch(params: Iterable[Tensor]) -> AbstractContextManager[None]:
    """Undo `as_in_stock()` for a block within it, in which the program's code runs."""
    return _suspending(params, -1)


@contextmanager
def _suspending(params: Iterable[Tensor], change: int) -> Iterator[None]:
    weights = [weight for param in params if (weight := vars(param).get(RECORD))]
    for weight in weights:
        weight.suspend(change)
    try:
        yield
    finally:
        for weight in weights:
            weight.suspend(-change)


def hide_partitions(params: Iterable[Tensor]) -> Callable[[], None]:
    """Make ZeRO-3 take these for plain parameters, never gathered or released. Returns what undoes that."""
    hidden = [(param, vars(param).pop("ds_id")) for param in params if has_partition(param)]

    def restore() -> None:
        for param, number in hidden:
            vars(param)["ds_id"] = number

    return restore


def is_gathered(param: Any) -> bool:
    return bool(param.ds_status.name == "AVAILABLE")


def full_shape(param: Tensor) -> torch.Size:
    return torch.Size(param.ds_shape) if hasattr(param, "ds_shape") else param.shape


def read_full(param: Tensor, *, keep: bool) -> Tensor | None:
    """Gather a parameter to a copy on the CPU. Every rank calls this, and only those that `keep` get one."""
    with _gathered(param, modifier_rank=None):
        return param.detach().to("cpu", param.dtype, copy=True) if keep else None


def write_full(param: Tensor, value: Tensor) -> None:
    with _gathered(param, modifier_rank=0), torch.no_grad():
        param.copy_(value)


def _gathered(param: Tensor, modifier_rank: int | None) -> AbstractContextManager[None]:
    from deepspeed import zero

    wait_for_prefetches([param])
    gathered: AbstractContextManager[None] = zero.GatheredParameters(param, modifier_rank=modifier_rank)
    return gathered


def drop_secondary_partitions(params: Iterable[Any]) -> None:
    """Drop these parameters' secondary partitions.

    Hierarchical partitioning (hpZ) gathers from a second copy, and makes a missing one at a release.
    """
    for param in params:
        param.ds_secondary_tensor = None


def assign_grad(tensor: Tensor, grad: Tensor | None) -> None:
    """Set `.grad`, also where torch refuses: a full one on a partitioned parameter, or a widened one."""
    with unwatched(), native_grads:
        is_plain = grad is None or not tensor.is_leaf or tensor.grad_dtype in (None, grad.dtype)
        if grad is None or (is_plain and grad.shape == tensor.shape):
            tensor.grad = grad
            return
        values, grad.data = grad.data, tensor.data.new_empty((), dtype=tensor.grad_dtype).expand(tensor.shape)
        tensor.grad = grad
        grad.data = values


@native_grads
def set_grad_dtype(param: Tensor, dtype: torch.dtype | None) -> None:
    """Set `grad_dtype`, and keep the existing `.grad`."""
    grad, param.grad = param.grad, None
    param.grad_dtype, _pinned[param] = dtype, None
    assign_grad(param, grad)


def follow_dtypes(params: Iterable[Tensor]) -> None:
    """Set `grad_dtype` to each parameter's dtype, where the layer has set it before.

    Once it has been set, torch no longer changes it with the parameter's type.
    """
    for param in params:
        if param in _pinned:
            set_grad_dtype(param, param.dtype)


def run_programs_hooks_first(params: Iterable[Tensor]) -> None:
    """Put the hooks that narrow `.grad` after an accumulation, and take it away, behind the program's."""
    with unwatched():
        having_several = [
            hooks for param in params if len(hooks := param._post_accumulate_grad_hooks or {}) > 1
        ]
    for hooks in having_several:
        for home in ("dsdecouple.weights.", "deepspeed."):
            for key in [
                key for key, hook in hooks.items() if str(getattr(hook, "__module__", "")).startswith(home)
            ]:
                hooks[key] = hooks.pop(key)


def check_gradient(name: str, value: object, param: Tensor) -> None:
    if not isinstance(value, Tensor) or value.is_complex() or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense, real tensor, not {type(value).__name__}.")
    if not param.is_floating_point():
        raise ValueError(f"{name} is for a parameter of {param.dtype}, which cannot have a gradient.")
    if value.shape != (shape := tuple(full_shape(param))):
        raise ValueError(f"{name} has the shape {tuple(value.shape)}, but the parameter has {shape}.")


@native_grads
def fill_missing_grads(params: Iterable[Tensor]) -> None:
    for param in params:
        if param.grad is None:
            assign_grad(param, torch.zeros(full_shape(param), dtype=param.dtype, device=param.device))


def set_requires_grad(param: Tensor, requires_grad: bool) -> None:
    """As torch's, which refuses a parameter that ZeRO-3 has released or gathered in inference mode."""
    with unwatched():
        if has_partition(param) and param.is_inference():
            with torch.inference_mode(False):
                data = native_data.__get__(param)
                native_data.__set__(param, data.new_empty(0).set_(data))
        param.requires_grad = requires_grad


@contextmanager
def requires_grad_flipped(params: Sequence[Tensor]) -> Iterator[None]:
    """Invert these parameters' `requires_grad` for the block.

    DeepSpeed goes by `requires_grad` as it is now, and PyTorch by what it was in the backward.
    """
    for param in params:
        set_requires_grad(param, not param.requires_grad)
    try:
        yield
    finally:
        for param in params:
            set_requires_grad(param, not param.requires_grad)


def trainable_only(module: torch.nn.Module, params: Container[Tensor]) -> AbstractContextManager[None]:
    """Have only these parameters require a gradient for the block.

    DeepSpeed's checkpoints go by `requires_grad`, which the loop may have toggled.
    """
    return requires_grad_flipped([p for p in module.parameters() if p.requires_grad != (p in params)])
