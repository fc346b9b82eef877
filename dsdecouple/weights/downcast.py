"""`Downcast`: the class of a trained weight that the script gave in fp32, and that is stored in 16 bits.

Its `dtype` is the stored one, but it computes as the tensor that the script gave, and so do its views:

| Function | Runs on |
|---|---|
| One that is about the tensor and not its values, or that autocast would run in 16 bits | The 16 bits |
| A view or a selection | The 16 bits. A view is `Downcast` too, and a copy is upcast. |
| An edit | An upcast copy, which is written back |
| Any other | An upcast copy |
"""

import copy
import functools
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from dsdecouple.backend.compiler import eager
from dsdecouple.backend.params import RECORD, assign_grad, full_shape, has_partition, native_grads, unwatched
from dsdecouple.backend.partitions import own_attributes
from dsdecouple.requirements import uses
from dsdecouple.weights.aliases import Alias, arguments_of_each
from dsdecouple.weights.parameters import AtRest, is_in_place, leaves_torch, reads_no_values, with_edges
from dsdecouple.weights.remainders import Remainder
from dsdecouple.weights.upcast import UpcastAlias, upcast_alias

uses("torch", "_C._current_graph_task_id _C._is_alias_of")

_VIEWED, _IS_COPY = "_dsdecouple_viewed", "_dsdecouple_is_copy"
_Kwargs = dict[str, Any]
View = TypeVar("View", bound=Tensor)
if TYPE_CHECKING:
    _Base = Tensor
else:  # It goes in front of any tensor class.
    _Base = object


class Downcast(_Base):
    """A 16-bit tensor that computes in its `given_dtype`."""

    given_dtype: ClassVar[torch.dtype]
    own_class: ClassVar[Any]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1 and any(issubclass(each, AtRest) for each in types):
            return NotImplemented  # It calls again, with aliases.
        return (_trace if torch.compiler.is_dynamo_compiling() else _call)(func, args, kwargs or {})

    def numpy(self: Any, *, force: bool = False) -> Any:
        if _upcast_if_copy(self):
            return self.numpy(force=force)
        array = self.to(self.given_dtype, copy=True).numpy(force=force)
        array.flags.writeable = False  # A write would not reach the weight.
        return array

    set_ = AtRest.set_

    def __deepcopy__(self: Any, memo: dict[Any, Any]) -> Any:
        if isinstance(self, nn.Parameter):
            made = copy.deepcopy(_plain(self))
            made.data = made.data.to(given_dtype(self))
            return made
        memory = id(self.source) if isinstance(self, Alias) else self.untyped_storage().data_ptr()
        key = memory, self.storage_offset(), self.shape, self.stride()  # Tied weights stay tied.
        if key not in memo:
            memo[key] = self.detach().to(given_dtype(self), copy=True)
        return memo[key].detach().requires_grad_(self.requires_grad)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        """A state dict is saved in 16 bits, and a whole module as the script gave it."""
        saved = copy.deepcopy(self) if isinstance(self, nn.Parameter) else _plain(self)
        return saved.__reduce_ex__(protocol)


@functools.cache
def downcast_class(own: type, dtype: torch.dtype) -> type:
    members = {"__module__": own.__module__, "own_class": own, "given_dtype": dtype}
    return type(own.__name__, (Downcast, own), members)


def given_dtype(tensor: Any) -> torch.dtype:
    """The dtype in which a tensor computes. For DeepSpeed and the layer, that is the stored one."""
    dtype: torch.dtype = tensor.given_dtype if isinstance(tensor, Downcast) and _is_on() else tensor.dtype
    return dtype


def as_view_of(view: View, viewed: Tensor) -> View:
    """Give a new view the class that it gets from the tensor `viewed`."""
    if isinstance(viewed, Downcast) and not isinstance(view, Downcast) and _is_on():
        view.__class__ = downcast_class(view.__class__, viewed.given_dtype)
        vars(view)[_VIEWED] = vars(viewed).get(_VIEWED, viewed)
    return view


def _is_on() -> bool:
    """Whether the program is running. A backward runs its code too, as for activation checkpointing."""
    return native_grads.depth == native_grads.depth_of_program or torch._C._current_graph_task_id() != -1


def _plain(tensor: Any) -> Any:
    with unwatched():
        data = Tensor.detach(tensor)
        if not isinstance(tensor, nn.Parameter):
            return data.requires_grad_(tensor.requires_grad)
        plain = Tensor._make_subclass(tensor.own_class, data, tensor.requires_grad)  # type: ignore[attr-defined]
    vars(plain).update(own_attributes(tensor))
    return plain


# What is done with each of torch's functions.

_Handler = Callable[[Any, Any, _Kwargs], Any]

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


@functools.cache
def _handler_of(func: Any) -> _Handler:
    name = _name_of(func)
    if name == "data" and func.__name__ == "__set__":
        return _assign
    if name == "grad" and func.__name__ == "__set__":  # DeepSpeed's are in 16 bits, unlike `grad_dtype`.
        return _assign_grad
    if func in (torch.autograd.backward, torch.autograd.grad):
        return _with_edges
    if (
        name in _AS_STORED
        or name.lstrip("_").startswith("is_")
        or reads_no_values(func)
        or leaves_torch(func)
    ):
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


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    is_property = name in ("__get__", "__set__")
    return str(getattr(func.__self__, "__name__", "") if is_property else name.partition(".")[0])


@eager
def _call(func: Any, args: Any, kwargs: _Kwargs) -> Any:
    handler = _handler_of(func)
    if handler is _as_stored or not (_is_on() or handler in (_assign_grad, _with_edges)):
        with unwatched():
            return func(*args, **kwargs)
    return handler(func, args, kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _traced_kind(func: Any) -> str:
    name = _name_of(func)
    is_copy = name in ("clone", "embedding", "index_select")
    return "data" if name == "data" else "_compute" if is_copy else getattr(_handler_of(func), "__name__", "")


def _trace(func: Any, args: Any, kwargs: _Kwargs) -> Any:
    """What `torch.compile` follows. It fuses the casts, and what might edit a weight runs eagerly."""
    kind = _traced_kind(func)
    with unwatched():
        is_view_to_edit = kind == "_select" and not torch.is_grad_enabled()
        if (
            kind == "_as_stored"
            or is_view_to_edit
            or (kind == "_lowered" and torch.is_autocast_enabled(args[0].device.type))
        ):
            return func(*args, **kwargs)
        is_read = kind in ("_allocate", "_compute", "_convert", "_lowered") and not _writes(kwargs)
        if is_read or kind == "_select":
            return _call_on(lambda tensor: tensor.to(tensor.given_dtype), func, args, kwargs)
    return _call(func, args, kwargs)


def _as_stored(func: Any, args: Any, kwargs: _Kwargs) -> Any:
    with unwatched():
        return func(*args, **kwargs)


def _lowered(func: Any, args: Any, kwargs: _Kwargs) -> Any:
    with unwatched():
        if args and not _writes(kwargs) and torch.is_autocast_enabled(args[0].device.type):
            return func(*args, **kwargs)
    return _compute(func, args, kwargs)


def _compute(func: Any, args: Any, kwargs: _Kwargs) -> Any:
    """Run a function on upcast weights.

    A script that has cast its other tensors to `weight.dtype` gets the 16 bits, if the function cannot mix.
    """
    if _writes(kwargs) and _targets_of(args, kwargs):
        return _edit(func, args, kwargs)
    if func in _needing_one_dtype and _others_are_as_stored(args, kwargs):
        return _as_stored(func, args, kwargs)
    try:
        return _call_on(_upcast, func, args, kwargs)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or not _others_are_as_stored(args, kwargs):
            raise
    result = _as_stored(func, args, kwargs)
    _needing_one_dtype.add(func)
    return result


def _upcast(tensor: Any) -> Any:
    with unwatched():
        if _is_partitioned(tensor):
            return UpcastAlias.apply(tensor, tensor.given_dtype)  # type: ignore[no-untyped-call]
        return tensor.to(tensor.given_dtype)


def _is_partitioned(tensor: Tensor) -> bool:
    return isinstance(tensor, Alias) and tensor.gathered_at is None and tensor.source.whole() is None


def _select(func: Any, args: Any, kwargs: _Kwargs) -> Any:
    source = _source_of(args, kwargs)
    if _upcast_if_copy(source):
        return func(*args, **kwargs)

    def finish(result: Tensor) -> Any:
        if result is source or not isinstance(source, Downcast) or result.dtype != source.dtype:
            return result
        is_view = isinstance(result, Alias) or torch._C._is_alias_of(result, source)  # type: ignore[attr-defined]
        if is_view:
            return as_view_of(result, source)
        if not (result.requires_grad and _name_of(func) in ("__getitem__", "embedding")) or kwargs.get(
            "max_norm"
        ):
            return result.to(source.given_dtype)
        # The gradients of a row that is picked many times have to be summed in fp32.
        return result.detach() + _call_on(_Zeros.apply, func, args, kwargs)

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


def _convert(func: Any, args: Any, kwargs: _Kwargs) -> Any:
    def empty(tensor: Any) -> Any:
        return tensor.new_empty(0, dtype=tensor.given_dtype)

    with unwatched():
        source, options = args[0], _mapped(empty, args[1:])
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
    vars(result)[_IS_COPY] = True
    return result


def _upcast_if_copy(tensor: Any) -> bool:
    """Upcast a weight's copy on another device for good, once it may be edited."""
    if not vars(tensor).pop(_IS_COPY, False):
        return False
    dtype, tensor.__class__ = tensor.given_dtype, tensor.own_class
    tensor.data = tensor.data.to(dtype)
    return True


def _allocate(func: Any, args: Any, kwargs: _Kwargs) -> Any:
    if args and isinstance(args[0], Downcast) and kwargs.get("dtype") is None:
        kwargs = {**kwargs, "dtype": args[0].given_dtype}
    return _as_stored(func, args, kwargs)


def _collective(func: Any, args: Any, kwargs: _Kwargs) -> Any:
    """Send a weight as it is stored, as its `dtype` tells the receiver, unless the output is wider."""
    is_wider = _source_of(args, kwargs).itemsize > 2
    return _call_on(_upcast, func, args, kwargs) if is_wider else _as_stored(func, args, kwargs)


def _one_by_one(func: Any, args: Any, kwargs: _Kwargs) -> Any:
    """Run a foreach function for one tensor at a time, so that no more than that is upcast."""
    handler = _edit if is_in_place(_name_of(func)) else _compute
    results = [handler(func, *each) for each in arguments_of_each(args, kwargs)]
    return None if results[0] is None else tuple(tensor for own in results for tensor in own)


def _with_edges(func: Any, args: Any, kwargs: _Kwargs) -> Any:
    return with_edges(Downcast, _edge_of, func, args, kwargs)


def _edge_of(tensor: Any) -> Any:
    with unwatched():
        return torch.autograd.graph.get_gradient_edge(tensor) if tensor.requires_grad else _upcast(tensor)


# Edits.


def _edit(func: Any, args: Any, kwargs: _Kwargs) -> Any:
    name = _name_of(func)
    targets = {id(each): each for each in _targets_of(args, kwargs) if not _upcast_if_copy(each)}
    if not targets:
        return _compute(func, args, kwargs)
    if name == "__setitem__" and not isinstance(args[1], slice | EllipsisType):  # It may set one row of many.
        value = args[2].to(args[0].dtype) if isinstance(args[2], Tensor) else args[2]
        return _as_stored(func, (*args[:2], value), kwargs)
    with unwatched(), torch.no_grad():
        copies = {key: _upcast_for_edit(target, name) for key, target in targets.items()}
    result = _call_on(
        lambda each: copies[id(each)] if id(each) in copies else _upcast(each), func, args, kwargs
    )
    with unwatched(), torch.no_grad():
        for key, target in targets.items():
            if not isinstance(exact := copies[key], Alias):
                _note_edit(target, exact, name)
                target.copy_(exact)
    given = {id(copies[key]): target for key, target in targets.items()}
    is_several = isinstance(result, list | tuple)
    return [given.get(id(each), each) for each in result] if is_several else given.get(id(result), result)


def _upcast_for_edit(target: Any, name: str) -> Any:
    if not _is_partitioned(target):
        return target.to(target.given_dtype, copy=True).requires_grad_(target.requires_grad)
    remainder = Remainder.of(param := vars(target)[_VIEWED])
    is_kept = remainder is not None and target.source is vars(param)[RECORD]
    on_edit = functools.partial(remainder.note, name) if remainder and is_kept else None
    return upcast_alias(target, target.given_dtype, on_edit)


def _note_edit(target: Tensor, exact: Tensor, name: str) -> None:
    """Keep what the rounding cuts off, for an edit of consecutive elements of a trained weight."""
    param = vars(target).get(_VIEWED, target)
    if (remainder := Remainder.of(param)) is None:
        return
    if isinstance(target, Alias):
        start = target.start if target.source is vars(param)[RECORD] else -1
    else:
        start = (target.data_ptr() - param.data_ptr()) // target.itemsize
    shape = full_shape(param)
    is_all = (start, target.shape) == (0, shape) and (
        isinstance(target, Alias) or target.stride() == param.stride()
    )
    if (is_all or (target.is_contiguous() and param.is_contiguous())) and 0 <= start < shape.numel():
        remainder.note(name, start, target, exact)


def _assign(func: Any, args: Any, _kwargs: _Kwargs) -> None:
    """Do what `param.data = value` does, but have a weight go on storing 16 bits."""
    target, value = args
    with unwatched(), torch.no_grad():
        if _VIEWED in vars(target) or _IS_COPY in vars(target):  # It has only had a weight's values.
            vars(target).pop(_VIEWED, None)
            vars(target).pop(_IS_COPY, None)
            target.__class__ = target.own_class
        elif isinstance(value, Tensor):
            if value.shape == target.shape:
                _note_edit(target, value, "copy_")
            if value.dtype == target.given_dtype and value.itemsize > 2:
                value = value.to(target.dtype)
        func(target, value)


def _assign_grad(_func: Any, args: Any, _kwargs: _Kwargs) -> None:
    assign_grad(*args)


def follow_assignment(target: Tensor, value: object) -> None:
    """Have a plain tensor compute in fp32, now that its `.data` is `value`, which may be a weight's."""
    if isinstance(value, Downcast) and not isinstance(target, Downcast) and target.dtype == value.dtype:
        as_view_of(target, value)
        if _IS_COPY in vars(value):
            del vars(target)[_VIEWED]
            vars(target)[_IS_COPY] = True
            _upcast_if_copy(target)


# A function's arguments.


def _writes(kwargs: _Kwargs) -> bool:
    return bool(kwargs.get("inplace")) or kwargs.get("out") is not None


def _targets_of(args: Any, kwargs: _Kwargs) -> list[Any]:
    written = [*args, *kwargs.values()][0] if kwargs.get("out") is None else kwargs["out"]
    return [each for each in _tensors(written) if isinstance(each, Downcast)]


def _source_of(args: Any, kwargs: _Kwargs) -> Any:
    """The first tensor that holds no indices."""
    with unwatched():
        return next(each for each in _tensors([args, *kwargs.values()]) if each.is_floating_point())


def _others_are_as_stored(args: Any, kwargs: _Kwargs) -> bool:
    floats = [each for each in _tensors([args, *kwargs.values()]) if each.is_floating_point()]
    stored = {each.dtype for each in floats if isinstance(each, Downcast)}
    return {each.dtype for each in floats if not isinstance(each, Downcast)} == stored


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for each in value:
            yield from _tensors(each)


def _mapped(replace: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Downcast):
        return replace(value)
    if isinstance(value, (list, tuple)) and not isinstance(value, torch.Size):
        return (list if isinstance(value, list) else tuple)([_mapped(replace, each) for each in value])
    return value


def _call_on(replace: Callable[[Any], Any], func: Any, args: Any, kwargs: _Kwargs) -> Any:
    return func(*_mapped(replace, args), **{key: _mapped(replace, value) for key, value in kwargs.items()})
