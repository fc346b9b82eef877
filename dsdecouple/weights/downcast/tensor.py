"""`Downcast`: what such a weight, and each of its views and copies, is."""

import copy
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from dsdecouple.backend.params import native_grads, unwatched
from dsdecouple.backend.partitions import own_attributes
from dsdecouple.requirements import uses
from dsdecouple.weights.aliases import Alias
from dsdecouple.weights.downcast.upcast import UpcastAlias
from dsdecouple.weights.parameters import AtRest

uses("torch", "_C._current_graph_task_id")

VIEWED = "_dsdecouple_viewed"
"""The attribute in which a view has its weight."""
IS_COPY = "_dsdecouple_is_copy"
"""The attribute that marks a weight's copy on another device."""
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
    def beside(cls, own: type) -> type:
        """The class that a tensor of the class `own` gets, to compute as this one does."""
        raise NotImplementedError

    def numpy(self: Any, *, force: bool = False) -> Any:
        if upcast_if_copy(self):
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


def given_dtype(tensor: Any) -> torch.dtype:
    """The dtype in which a tensor computes. For DeepSpeed and the layer, that is the stored one."""
    dtype: torch.dtype = tensor.given_dtype if isinstance(tensor, Downcast) and is_on() else tensor.dtype
    return dtype


def is_on() -> bool:
    """Whether the program is running. A backward runs its code too, as for activation checkpointing."""
    return native_grads.depth == native_grads.depth_of_program or torch._C._current_graph_task_id() != -1


def upcast(tensor: Any) -> Any:
    with unwatched():
        if is_partitioned(tensor):
            return UpcastAlias.apply(tensor, tensor.given_dtype)  # type: ignore[no-untyped-call]
        return tensor.to(tensor.given_dtype)


def is_partitioned(tensor: Tensor) -> bool:
    return isinstance(tensor, Alias) and tensor.gathered_at is None and tensor.source.whole() is None


def as_view_of(view: View, viewed: Tensor) -> View:
    """Give a new view the class that it gets from the tensor `viewed`."""
    if isinstance(viewed, Downcast) and not isinstance(view, Downcast) and is_on():
        view.__class__ = viewed.beside(view.__class__)
        vars(view)[VIEWED] = vars(viewed).get(VIEWED, viewed)
    return view


def upcast_if_copy(tensor: Any) -> bool:
    """Upcast a weight's copy on another device for good, once it may be edited."""
    if not vars(tensor).pop(IS_COPY, False):
        return False
    dtype, tensor.__class__ = tensor.given_dtype, tensor.own_class
    tensor.data = tensor.data.to(dtype)
    return True


def follow_assignment(target: Tensor, value: object) -> None:
    """Have a plain tensor compute in fp32, now that its `.data` is `value`, which may be a weight's."""
    if isinstance(value, Downcast) and not isinstance(target, Downcast) and target.dtype == value.dtype:
        as_view_of(target, value)
        if IS_COPY in vars(value):
            del vars(target)[VIEWED]
            vars(target)[IS_COPY] = True
            upcast_if_copy(target)


def _plain(tensor: Any) -> Any:
    with unwatched():
        data = Tensor.detach(tensor)
        if not isinstance(tensor, nn.Parameter):
            return data.requires_grad_(tensor.requires_grad)
        plain = Tensor._make_subclass(tensor.own_class, data, tensor.requires_grad)  # type: ignore[attr-defined]
    vars(plain).update(own_attributes(tensor))
    return plain
