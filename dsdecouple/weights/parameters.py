"""The class of a real ZeRO-3 parameter outside its module. It hands what the program does to an `Alias`."""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils._pytree import tree_map_only

from dsdecouple.backend.compiler import break_graph, eager, is_compilers_call
from dsdecouple.backend.params import RECORD, assign_grad, native_data, set_requires_grad, unwatched
from dsdecouple.backend.partitions import own_attributes
from dsdecouple.errors import UnsupportedError, cannot_transform
from dsdecouple.gradients.attribute import redirected
from dsdecouple.requirements import uses
from dsdecouple.weights.aliases import Alias, meta_tensor

uses("torch", "_C._is_torch_function_enabled _C._are_functorch_transforms_active")

is_watching: Callable[[], bool] = torch._C._is_torch_function_enabled


def _native(name: str, setter: Callable[[Any, Any], None] | None = None) -> Any:
    """A property that DeepSpeed reads often, at a fraction of the cost of `__torch_function__`."""
    descriptor = vars(torch._C.TensorBase)[name]

    def get(param: Tensor) -> Any:
        with unwatched():
            return descriptor.__get__(param)

    def set_natively(param: Tensor, value: Any) -> None:
        with unwatched():
            descriptor.__set__(param, value)

    def set_value(param: Tensor, value: Any) -> None:
        (setter if setter and value is not None and is_watching() else set_natively)(param, value)

    return property(get, set_value)


class AtRest:
    """A parameter that is released, or may be at any time."""

    dtype, requires_grad = _native("dtype"), _native("requires_grad", set_requires_grad)
    grad = _grad = redirected(_native("grad", assign_grad))

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})

    def requires_grad_(self: Any, requires_grad: bool = True) -> Any:
        self.requires_grad = requires_grad
        return self

    def __copy__(self: Any) -> Any:
        return torch.nn.Parameter(self, self.requires_grad)

    def set_(self: Any, *args: Any, **kwargs: Any) -> Any:
        """torch's asks nothing of a tensor's class."""
        if len(args) != 1 or not isinstance(args[0], Tensor):
            raise UnsupportedError(
                "set_() would change the memory of a weight that ZeRO lays out. Assign to .data."
            )
        self.data = args[0]
        return self

    def as_subclass(self, cls: type) -> Any:
        return stand_in(self).as_subclass(cls)

    def __deepcopy__(self, _memo: dict[int, Any]) -> Any:
        return copy.deepcopy(_plain(self, vars(self)[RECORD].as_given().read()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self, vars(self)[RECORD].as_given().on_host()).__reduce_ex__(protocol)

    def __repr__(self: Any) -> str:
        return f"Parameter containing:\n{self.data!r}"


@functools.cache
def subclass(state: type, own: type) -> type:
    # Libraries go by the name, as for bitsandbytes' `Params4bit`.
    return type(own.__name__, (state, own), {"__module__": own.__module__})


def _plain(param: Any, values: Tensor) -> Any:
    """A parameter of the class that this one had, which knows nothing of ZeRO."""
    own = vars(param)[RECORD].own_class
    plain = Tensor._make_subclass(getattr(own, "own_class", own), values, param.requires_grad)
    vars(plain).update(own_attributes(param))
    return plain


def stand_in(param: Any) -> Alias:
    """The alias that takes a parameter's place in an operation, and passes its gradient on."""
    weight = vars(param)[RECORD]
    if torch._C._are_functorch_transforms_active():
        raise cannot_transform()
    with unwatched():
        if not (param.requires_grad and torch.is_grad_enabled()):
            alias: Alias = weight.alias(shares_version=True)
            return alias
        restore = _show_shape(weight)
        try:
            alias = _Use.apply(param, weight)  # type: ignore[no-untyped-call]
        finally:
            restore()
    accumulator = _accumulator_behind(alias)
    if RECORD not in accumulator.metadata:
        restores = accumulator.metadata[RECORD] = []
        accumulator.register_prehook(lambda _grads: restores.append(_show_shape(weight)))
        accumulator.register_hook(lambda *_: restores.pop()())
    return alias


def accumulator_of(param: Any) -> Any:
    """The node that accumulates a parameter's gradient. While it is held, autograd expects the true shape."""
    with torch.enable_grad():
        return _accumulator_behind(stand_in(param))


def _accumulator_behind(alias: Any) -> Any:
    return alias.grad_fn.next_functions[0][0]


def _show_shape(weight: Any) -> Callable[[], None]:
    """Give a released parameter its shape, by which autograd checks and lays out the gradient."""
    if weight.whole() is not None:
        return lambda: None
    with unwatched():
        empty = native_data.__get__(weight.param)
        native_data.__set__(weight.param, empty.new_empty(()).expand(weight.shape))

    def restore() -> None:
        if weight.whole() is None:
            with unwatched():
                native_data.__set__(weight.param, empty)

    return restore


class _Use(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _param: Tensor, weight: Any) -> Any:
        context.weight = weakref.ref(weight)
        context.set_materialize_grads(False)
        return weight.alias(shares_version=True)

    @staticmethod
    def backward(context: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        on_gradient = context.weight().on_gradient
        return grad if grad is None or on_gradient is None else on_gradient(grad), None


# What is done with each of torch's functions. A property comes as its descriptor's `__get__` or `__set__`.

_Handler = Callable[[Any, Any, dict[str, Any]], Any]

_OF_THE_VALUES = {"H", "T", "data", "imag", "mH", "mT", "real"}
_OF_THE_LAYOUT = {
    *("__len__", "dim", "dim_order", "is_contiguous", "nbytes", "ndim", "ndimension", "nelement", "numel"),
    *("shape", "size", "storage_offset", "stride"),
}
_OF_THE_PARAMETER = {
    *("__dir__", "detach_", "element_size", "get_device", "has_names", "is_complex", "is_floating_point"),
    *("is_inference", "register_hook", "register_post_accumulate_grad_hook", "requires_grad_", "retain_grad"),
}
_WAYS_OUT = {"__dlpack__", "__format__", "data_ptr", "numpy", "storage", "tolist", "untyped_storage"}
_IN_PLACE = {"__iadd__", "__idiv__", "__imul__", "__ipow__", "__isub__", "__itruediv__", "__setitem__"}


@eager
def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    handler = _handler_of(func)
    if handler is None:
        with unwatched():
            return func(*args, **kwargs)
    if handler is _way_out and is_compilers_call():  # It would compile for the empty tensor.
        break_graph("ZeRO-3 has partitioned this weight, and it is used outside its module's forward")
    return handler(func, args, kwargs)


def reads_no_values(func: Any) -> bool:
    return _handler_of(func) in (None, _on_layout) or func.__name__ == "__set__"


def leaves_torch(func: Any) -> bool:
    return _handler_of(func) is _way_out


def is_in_place(name: str) -> bool:
    return name in _IN_PLACE or name.endswith("_") != name.endswith("__")


@functools.lru_cache(maxsize=1024)
def _handler_of(func: Any) -> _Handler | None:
    """What runs this function, or None if it is about the parameter itself and not its values."""
    name = getattr(func, "__name__", "")
    if is_property := name in ("__get__", "__set__", "__delete__"):
        name = getattr(func.__self__, "__name__", "")
    if name in _OF_THE_LAYOUT:
        return _on_layout
    if name in _OF_THE_PARAMETER or (is_property and name not in _OF_THE_VALUES):
        return None
    if name == "detach":
        return lambda _func, args, _kwargs: vars(args[0])[RECORD].alias(shares_version=True)
    if name in _WAYS_OUT:
        return _way_out
    if func in (torch.autograd.backward, torch.autograd.grad, Tensor.backward):
        return functools.partial(with_edges, AtRest, _edge_of)
    if name == "view_as":
        return _view_as
    return _edit if getattr(Tensor, name, None) is func and is_in_place(name) else _on_aliases


def _on_layout(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    weight = vars(args[0])[RECORD]
    return func(meta_tensor(weight.shape, weight.dtype), *args[1:], **kwargs)


def _way_out(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    weight = vars(args[0])[RECORD]
    alias = weight.alias(shares_version=False)
    result = getattr(alias, func.__name__)(*args[1:], **kwargs)
    if weight.whole() is None:  # A gathered one's memory is ZeRO-3's to free.
        weight.keep_until_update(vars(alias).get("storage_in_use"))
    return result


def with_edges(kind: Any, edge_of: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Name parameters of a class to autograd by their nodes, so that the backward is not `unwatched()`."""
    edged_args, edged_kwargs = tree_map_only(kind, edge_of, (args, kwargs))
    if func is not torch.autograd.grad:
        return func(*edged_args, **edged_kwargs)

    def as_in_pytorch(param: Any, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return torch.zeros_like(param) if kwargs.get("materialize_grads") else None
        return grad.to(getattr(param, "given_dtype", grad.dtype))

    return tuple(
        map(as_in_pytorch, args[1], func(*edged_args, **{**edged_kwargs, "materialize_grads": False}))
    )


def _edge_of(param: Any) -> Any:
    if not param.requires_grad:
        return param.detach()  # torch has the error for that.
    return GradientEdge(accumulator_of(param), 0)


def _view_as(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """torch finds a parameter's accumulator right behind `param.view_as(param)`."""
    return stand_in(args[0]) if len(args) == 2 and args[0] is args[1] else _on_aliases(func, args, kwargs)


def _edit(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(args[0], AtRest) and args[0].requires_grad and torch.is_grad_enabled():
        raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
    return _on_aliases(func, args, kwargs)


def _on_aliases(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    params = {}

    def replace(param: Any) -> Alias:
        alias = stand_in(param)
        params[id(alias)] = alias, param
        return alias

    alias_args, alias_kwargs = tree_map_only(AtRest, replace, (args, kwargs))
    if not params:  # It is in a container that torch looks into and pytree does not.
        raise UnsupportedError(f"{func} was given ZeRO-3 parameters in an unusual container. Use a list.")
    result = func(*alias_args, **alias_kwargs)
    return params[id(result)][1] if id(result) in params else result
