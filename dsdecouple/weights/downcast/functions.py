"""What each of torch's functions does with a `Downcast` tensor.

| Function | Runs on |
|---|---|
| One that is about the tensor and not its values, or that autocast would run in 16 bits | The 16 bits |
| A view or a selection | The 16 bits. A view is `Downcast` too, and a copy is upcast. |
| An edit | An upcast copy, which is written back |
| Any other | An upcast copy |
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsdecouple.backend.compiler import eager
from dsdecouple.backend.params import assign_grad, has_partition, unwatched
from dsdecouple.requirements import uses
from dsdecouple.weights.aliases import Alias, arguments_of_each
from dsdecouple.weights.downcast.arguments import (
    Kwargs,
    call_on,
    mapped,
    name_of,
    others_are_as_stored,
    source_of,
    targets_of,
    writes,
)
from dsdecouple.weights.downcast.edits import assign, edit
from dsdecouple.weights.downcast.tensor import IS_COPY, Downcast, as_view_of, is_on, upcast, upcast_if_copy
from dsdecouple.weights.parameters import AtRest, is_in_place, leaves_torch, reads_no_values, with_edges

uses("torch", "_C._is_alias_of")

_Handler = Callable[[Any, Any, Kwargs], Any]

_AS_STORED = {"__hash__", "__repr__", "_has_compatible_shallow_copy_type", "item", "record_stream"}
_AS_STORED |= {"share_memory_", "storage_type", "type"}
_LOWERED = {
    *("__matmul__", "__rmatmul__", "addmm", "baddbmm", "bmm", "linear", "matmul", "mm"),
    *(f"{kind}{dims}d" for kind in ("conv", "conv_transpose") for dims in (1, 2, 3)),
    "multi_head_attention_forward",
}
_SELECTIONS = {"H", "T", "__getitem__", "clone", "data", "embedding", "index_select", "mH", "mT"}
_CONVERSIONS = {"bfloat16", "cpu", "cuda", "double", "float", "half", "pin_memory", "to", "type_as"}
_needing_one_dtype: set[object] = set()


class _Computing(Downcast):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1 and any(issubclass(each, AtRest) for each in types):
            return NotImplemented  # It calls again, with aliases.
        if torch.compiler.is_dynamo_compiling():
            return _trace(func, args, kwargs or {})
        if _handler_of(func) is not _as_stored:
            return _call(func, args, kwargs or {})
        with unwatched():  # DeepSpeed makes some thirty such calls for each weight in an iteration.
            return func(*args, **(kwargs or {}))

    @classmethod
    def beside(cls, own: type) -> type:
        return downcast_class(own, cls.given_dtype)


@functools.cache
def downcast_class(own: type, dtype: torch.dtype) -> type:
    members = {"__module__": own.__module__, "own_class": own, "given_dtype": dtype}
    return type(own.__name__, (_Computing, own), members)


@functools.cache
def _handler_of(func: Any) -> _Handler:
    name = name_of(func)
    if name == "data" and func.__name__ == "__set__":
        return assign
    if name == "grad" and func.__name__ == "__set__":  # DeepSpeed's are in 16 bits, unlike `grad_dtype`.
        return _assign_grad
    if func in (torch.autograd.backward, torch.autograd.grad):
        return _with_edges
    is_question = name.lstrip("_").startswith("is_")
    if name in _AS_STORED or is_question or reads_no_values(func) or leaves_torch(func):
        return _as_stored
    if name in _LOWERED:
        return _lowered
    if name.startswith("_foreach_"):
        return _one_by_one
    if name in _CONVERSIONS:
        return _convert
    packet: Any = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    operators = [getattr(packet, overload) for overload in packet.overloads()] if callable(packet) else []
    if name in _SELECTIONS or any(op.is_view for op in operators):
        return _select
    if any(torch.Tag.inplace_view in op.tags for op in operators):
        return _as_stored
    if name.startswith("new_") or name.rpartition("_")[2] == "like":
        return _allocate
    if str(getattr(func, "__module__", "")).startswith("torch.distributed"):
        return _collective
    return _edit if is_in_place(name) else _compute


@eager
def _call(func: Any, args: Any, kwargs: Kwargs) -> Any:
    handler = _handler_of(func)
    return (handler if is_on() or handler in (_assign_grad, _with_edges) else _as_stored)(func, args, kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _traced_kind(func: Any) -> str:
    name = name_of(func)
    is_copy = name in ("clone", "embedding", "index_select")
    return "data" if name == "data" else "_compute" if is_copy else getattr(_handler_of(func), "__name__", "")


def _trace(func: Any, args: Any, kwargs: Kwargs) -> Any:
    """What `torch.compile` follows. It fuses the casts, and what might edit a weight runs eagerly."""
    kind = _traced_kind(func)
    with unwatched():
        may_be_edited = kind == "_select" and not torch.is_grad_enabled()
        is_lowered = kind == "_lowered" and torch.is_autocast_enabled(args[0].device.type)
        if kind == "_as_stored" or may_be_edited or is_lowered:
            return func(*args, **kwargs)
        is_read = kind in ("_allocate", "_compute", "_convert", "_lowered") and not writes(kwargs)
        if is_read or kind == "_select":
            return call_on(lambda tensor: tensor.to(tensor.given_dtype), func, args, kwargs)
    return _call(func, args, kwargs)


def _as_stored(func: Any, args: Any, kwargs: Kwargs) -> Any:
    with unwatched():
        return func(*args, **kwargs)


def _lowered(func: Any, args: Any, kwargs: Kwargs) -> Any:
    with unwatched():
        if args and not writes(kwargs) and torch.is_autocast_enabled(args[0].device.type):
            return func(*args, **kwargs)
    return _compute(func, args, kwargs)


def _compute(func: Any, args: Any, kwargs: Kwargs) -> Any:
    """Run a function on upcast weights.

    A script that has cast its other tensors to `weight.dtype` gets the 16 bits, if the function cannot mix.
    """
    if writes(kwargs) and targets_of(args, kwargs):
        return _edit(func, args, kwargs)
    if func in _needing_one_dtype and others_are_as_stored(args, kwargs):
        return _as_stored(func, args, kwargs)
    try:
        return call_on(upcast, func, args, kwargs)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or not others_are_as_stored(args, kwargs):
            raise
    result = _as_stored(func, args, kwargs)
    _needing_one_dtype.add(func)
    return result


def _select(func: Any, args: Any, kwargs: Kwargs) -> Any:
    source = source_of(args, kwargs)
    if upcast_if_copy(source):
        return func(*args, **kwargs)

    def finish(result: Tensor) -> Any:
        if result is source or not isinstance(source, Downcast) or result.dtype != source.dtype:
            return result
        is_view = isinstance(result, Alias) or torch._C._is_alias_of(result, source)  # type: ignore[attr-defined]
        if is_view:
            return as_view_of(result, source)
        picks_rows = name_of(func) in ("__getitem__", "embedding") and not kwargs.get("max_norm")
        if not (picks_rows and result.requires_grad):
            return result.to(source.given_dtype)
        # The gradients of a row that is picked many times have to be summed in fp32.
        return result.detach() + call_on(_Zeros.apply, func, args, kwargs)

    with unwatched():
        results = func(*args, **kwargs)
        return finish(results) if isinstance(results, Tensor) else type(results)(map(finish, results))


class _Zeros(torch.autograd.Function):
    """Zeros in a weight's given dtype that take no memory, and whose gradient is the weight's."""

    @staticmethod
    def forward(_context: Any, weight: Any) -> Tensor:
        return torch.zeros((), dtype=weight.given_dtype, device=weight.device).expand(weight.shape)

    @staticmethod
    def backward(_context: Any, grad: Tensor) -> Tensor:
        return grad


def _convert(func: Any, args: Any, kwargs: Kwargs) -> Any:
    def empty(tensor: Any) -> Any:
        return tensor.new_empty(0, dtype=tensor.given_dtype)

    with unwatched():
        source, options = args[0], mapped(empty, args[1:])
        result = func(source, *options, **kwargs)
        if not isinstance(source, Downcast) or result.dtype != source.dtype:
            return result
        settings = {key: value for key, value in kwargs.items() if key != "memory_format"}
        if func(empty(source), *options, **settings).dtype == result.dtype:  # 16 bits were asked for.
            # ZeRO-3 can release a matrix that a forward has used, but no copy of it.
            is_released = has_partition(source) and source.dim() > 1 and torch.is_grad_enabled()
            return result.clone() if result is source and not is_released else result
        if result is source:
            return source
        if result.device == source.device or result.requires_grad or kwargs.get("copy"):
            return result.to(source.given_dtype)
    # Writers of files note the dtype, and only then move a tensor to the host.
    result.__class__ = downcast_class(Tensor, source.given_dtype)
    vars(result)[IS_COPY] = True
    return result


def _allocate(func: Any, args: Any, kwargs: Kwargs) -> Any:
    if args and isinstance(args[0], Downcast) and kwargs.get("dtype") is None:
        kwargs = {**kwargs, "dtype": args[0].given_dtype}
    return _as_stored(func, args, kwargs)


def _collective(func: Any, args: Any, kwargs: Kwargs) -> Any:
    """Send a weight as it is stored, as its `dtype` tells the receiver, unless the output is wider."""
    is_wider = source_of(args, kwargs).itemsize > 2
    return call_on(upcast, func, args, kwargs) if is_wider else _as_stored(func, args, kwargs)


def _one_by_one(func: Any, args: Any, kwargs: Kwargs) -> Any:
    """Run a foreach function for one tensor at a time, so that no more than that is upcast."""
    handler = _edit if is_in_place(name_of(func)) else _compute
    results = [handler(func, *each) for each in arguments_of_each(args, kwargs)]
    return None if results[0] is None else tuple(tensor for own in results for tensor in own)


def _with_edges(func: Any, args: Any, kwargs: Kwargs) -> Any:
    return with_edges(Downcast, _edge_of, func, args, kwargs)


def _edge_of(tensor: Any) -> Any:
    with unwatched():
        return torch.autograd.graph.get_gradient_edge(tensor) if tensor.requires_grad else upcast(tensor)


def _assign_grad(_func: Any, args: Any, _kwargs: Kwargs) -> None:
    assign_grad(*args)


def _edit(func: Any, args: Any, kwargs: Kwargs) -> Any:
    targets = {id(each): each for each in targets_of(args, kwargs) if not upcast_if_copy(each)}
    return edit(targets, func, args, kwargs) if targets else _compute(func, args, kwargs)
