"""Makes ZeRO-3's parameters real, with the patches that this takes on torch and DeepSpeed.

The patches are applied with the first such parameter, so that every other program goes without.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import wrapt
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from dsdecouple import rendezvous
from dsdecouple.activation.patches import OnDemand, Patch, Shadow, Wrap
from dsdecouple.backend import patch_points as points
from dsdecouple.backend.compiler import eager, is_compilers_call
from dsdecouple.backend.params import RECORD, native_data, unwatched
from dsdecouple.errors import UnsupportedError
from dsdecouple.overrides import Stock
from dsdecouple.requirements import uses
from dsdecouple.weights import sharing
from dsdecouple.weights.aliases import Alias
from dsdecouple.weights.downcast.tensor import as_view_of, follow_assignment
from dsdecouple.weights.parameters import AtRest, accumulator_of, is_watching, stand_in
from dsdecouple.weights.partitioned import Weight, all_weights, note_shared

uses(
    "torch",
    """
    Tensor._base _C._DisableAutocast _C._LegacyVariableBase _C._VariableFunctions
    _C._dispatch_tls_is_dispatch_key_excluded
    _functorch.utils.unwrap_dead_wrappers jit._builtins._register_builtin
    """,
)

_waiting: weakref.WeakSet[Weight] = weakref.WeakSet()
"""Those that no stock loop trains. They become real with the next phase call of any engine."""
_groups_waiting: list[Any] = []
_accumulators: list[object] = []
"""Those of the latest custom function's parameters, which have to live until it has made its node."""
_NOTHING: dict[str, Any] = {}


def make_real(weights: Iterable[Weight], *, begins_setup: bool = False) -> None:
    for weight in weights:
        DATA.apply()
        PATCHES.apply()
        _waiting.discard(weight)
        weight.make_real(begins_setup=begins_setup)


def make_stock(weights: Iterable[Weight]) -> None:
    for weight in weights:
        weight.make_stock()


def let_wait(weights: Iterable[Weight]) -> None:
    for weight in (each for each in weights if not each.is_real):
        _waiting.add(weight)
        if weight.group not in _groups_waiting:
            _groups_waiting.append(weight.group)


def stop_waiting(weights: Iterable[Weight]) -> None:
    _waiting.difference_update(weights)


def make_waiting_real() -> None:
    if _groups_waiting:
        # Not the weights' groups: some ranks may have collected a weight that others still have.
        for group in filter(rendezvous.is_alive, _groups_waiting):
            rendezvous.of_group(group)
        _groups_waiting.clear()
        make_real([weight for weight in _waiting if rendezvous.is_alive(weight.group)])


def switch_off() -> None:
    real = [weight for weight in all_weights() if weight.is_real]
    make_stock(real)
    let_wait(real)
    PATCHES.remove()
    DATA.remove()


# DeepSpeed's gathers and releases.


@eager
def _unwatched(stock: Stock, _instance: object, args: Any, kwargs: Any) -> Any:
    with unwatched(), torch._C._DisableAutocast():  # A CPU's autocast refuses to join fp16 partitions.
        return stock(*args, **kwargs)


# What takes a tensor apart without asking its class.


def _weight_of(tensor: object) -> Any:
    """The `Weight` of a parameter whose `.data` is an alias now, or None."""
    weight = getattr(tensor, "__dict__", _NOTHING).get(RECORD)
    return weight if weight is not None and weight.has_aliases and is_watching() else None


def _plain(value: Any) -> Any:
    """A copy of a real parameter or an alias, for what would otherwise share its memory."""
    return value.detach().clone() if isinstance(value, Alias) or _weight_of(value) else value


def _is_in_dispatch() -> bool:
    """Whether a dispatch mode is running, such as the compiler's, which expects a parameter's plain data."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.ADInplaceOrView)


@eager
def _get_data(tensor: Tensor) -> Any:
    if type(tensor) is not Tensor and getattr(tensor, "own_class", None) is not Tensor:
        weight = _weight_of(tensor)
        if weight is None or is_compilers_call() or (_is_in_dispatch() and weight.whole() is not None):
            return native_data.__get__(tensor)
        return weight.alias(shares_version=False)
    with torch._C.DisableTorchFunction():
        base = tensor._base
    if base is not None and (weight := _weight_of(base)):  # As in a forward's `self.weight[0].data.zero_()`.
        alias = weight.alias(shares_version=False)
        if alias.backing.untyped_storage() is tensor.untyped_storage():
            with unwatched():
                return as_view_of(alias.viewed_as(native_data.__get__(tensor)), base)
    return native_data.__get__(tensor)


@eager
def _set_data(tensor: Tensor, value: Any) -> None:
    if type(tensor) is Tensor and type(value) is Tensor:
        native_data.__set__(tensor, value)
        return
    if weight := _weight_of(tensor):
        weight.assign(value.data if _weight_of(value) else value)
    else:
        sharing.renew(tensor)
        native_data.__set__(tensor, _plain(value))
    if is_watching():
        note_shared(tensor, value)
        if not (weight or isinstance(value, Alias) or _weight_of(value)):
            follow_assignment(tensor, value)


class _Data(property):
    """Has the name of torch's own descriptor, by which a `__torch_function__` knows it."""

    def __init__(self, *accessors: Any) -> None:
        super().__init__(*accessors)
        self.__name__ = "data"


def _new_parameter(stock: Stock, _instance: object, args: Any, kwargs: Any) -> Any:
    made = stock(*map(_plain, args), **{key: _plain(value) for key, value in kwargs.items()})
    note_shared(made, args[1] if len(args) > 1 else kwargs.get("data"))
    return made


def _new_tensor(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _on_aliases(torch._C.TensorBase.new_tensor, None, (tensor, *args), kwargs)


def _new(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _on_aliases(torch._C.TensorBase.new, None, (tensor, *args), kwargs)


def _init(tensor: Tensor, *args: Any, **kwargs: Any) -> None:
    """Refuse `torch.Tensor(param)`. Its `__new__` is not the layer's to patch, since `zero.Init` does."""
    if args and (weight := _weight_of(args[0])) and tensor.numel() == 0 < weight.shape.numel():
        raise UnsupportedError(
            f"{type(tensor).__name__}() finds {weight.described} empty, because ZeRO-3 has "
            "partitioned it. Pass its .data, or use the parameter as it is."
        )
    inherited = super(Tensor, tensor).__init__
    if getattr(inherited, "__objclass__", None) is not object:  # That of a mixin.
        inherited(*args, **kwargs)


def _new_variable(cls: type, *args: Any, **kwargs: Any) -> Any:
    return _on_aliases(torch._C._LegacyVariableBase.__new__, None, (cls, *args), kwargs)


def _on_aliases(stock: Stock, _instance: object, args: Any, kwargs: Any) -> Any:
    if is_watching() and any(isinstance(each, AtRest) for each in tree_leaves((args, kwargs))):
        args, kwargs = tree_map_only(AtRest, stand_in, (args, kwargs))
    return stock(*args, **kwargs)


def _arguments_of_custom_function(stock: Stock, _instance: None, args: Any, _kwargs: Any) -> Any:
    """`Function.apply()` passes its arguments through this, also where it was bound before any patch."""
    _accumulators.clear()
    for each in args[0]:
        if isinstance(each, AtRest) and each.requires_grad and is_watching() and torch.is_grad_enabled():
            earlier = _accumulators.copy()  # The call comes through here too.
            _accumulators[:] = accumulator_of(each), *earlier
    return stock(*args)


class _Constructor(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """One of torch's functions that make a tensor of any data, and ask nothing of a tensor's class."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)

    def __deepcopy__(self, _memo: object) -> "_Constructor":
        return self


def _construct(stock: Stock, _instance: None, args: Any, kwargs: Any) -> Any:
    if args and isinstance(args[0], AtRest) and is_watching():
        made = stock(alias := stand_in(args[0]), *args[1:], **kwargs)
        return args[0] if made is alias else made
    return stock(*args, **kwargs)


class _WrapConstructor(Patch):
    """Wraps a `_Constructor`, also in the copy that `zero.Init` keeps and puts back."""

    @functools.cached_property
    def _wrapper(self) -> _Constructor:
        wrapper = _Constructor(getattr(torch._C._VariableFunctions, self.path), _construct)
        torch.jit._builtins._register_builtin(wrapper, f"aten::{self.path}")
        return wrapper

    def apply(self) -> None:
        self._swap(self._wrapper.__wrapped__, self._wrapper)

    def remove(self) -> None:
        self._swap(self._wrapper, self._wrapper.__wrapped__)

    def _swap(self, old: object, new: object) -> None:
        for attributes, name in ((vars(torch), self.path), points.kept_by_zero_init(self.path)):
            if attributes.get(name) is old:
                attributes[name] = new


def _apply(stock: Stock, _module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Have `module.to()` and its kin convert a partition where it is."""
    function = args[0] if args else kwargs.pop("fn")

    def convert(tensor: Any) -> Any:
        if (weight := _weight_of(tensor)) is None:
            return function(tensor)
        converted = function(torch.empty(0, dtype=weight.dtype, device=weight.device))
        if converted.is_meta:
            return converted.new_empty(weight.shape)
        weight.convert(converted.dtype, converted.device)
        return tensor

    is_wrapped = getattr(function, "__code__", None) is convert.__code__  # By the parent module's call.
    return stock(function if is_wrapped else convert, *args[1:], **kwargs)


DATA = OnDemand(Shadow("torch", "Tensor.data", _Data(_get_data, _set_data)))
"""What `Downcast` weights need too."""
PATCHES = OnDemand(
    *(Wrap(*point, _unwatched) for point in points.MOVING_PARTITIONS + points.COUNTING_PARAMETERS),
    *(_WrapConstructor("torch", name) for name in ("tensor", "as_tensor", "asarray")),
    Shadow("torch", "Tensor.new_tensor", _new_tensor),
    Shadow("torch", "Tensor.new", _new),
    Shadow("torch", "Tensor.__init__", _init),
    Shadow("torch.autograd", "Variable.__new__", staticmethod(_new_variable)),
    *(Wrap("torch._C", f"{name}.__call__", _on_aliases) for name in ("ScriptFunction", "ScriptMethod")),
    Wrap("torch.nn.parameter", "Parameter.__new__", _new_parameter),
    Wrap("torch._functorch.utils", "unwrap_dead_wrappers", _arguments_of_custom_function),
    Wrap("torch.nn.modules.module", "Module._apply", _apply),
)
