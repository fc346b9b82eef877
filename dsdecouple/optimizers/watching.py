"""Sees what an optimizer's code does with tensors."""

import itertools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_READS_WHOLE = frozenset(
    [
        "shape",
        "size",
        "dim",
        "ndim",
        "ndimension",
        "numel",
        "nelement",
        "stride",
        "__len__",
        "data_ptr",
        "equal",
        "allclose",
        "tolist",
        "numpy",
    ]
)
_WRITES = frozenset(["__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__", "data="])
_GO_BETWEENS = (__name__, "dsdecouple.weights.parameters")


class Call(NamedTuple):
    """One call of a torch function, or use of a tensor's attribute. An assignment's name ends in `=`."""

    module: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return list(_tensors([*self.args, *self.kwargs.values()]))

    @property
    def written(self) -> list[Tensor]:
        is_in_place = self.name in _WRITES or (self.name.endswith("_") and not self.name.endswith("__"))
        return list(_tensors([self.kwargs.get("out"), *self.args[: int(is_in_place)]]))

    def is_the_programs(self) -> bool:
        """Whether the nearest caller is neither the layer's nor an optimizer's. Ask during the call."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        for frame in itertools.dropwhile(lambda frame: frame.f_code.co_name != "__torch_function__", frames):
            module = str(frame.f_globals.get("__name__"))
            if module.startswith(_GO_BETWEENS):
                continue
            if module.startswith(("dsdecouple.", "deepspeed.", "torch.optim.")):
                return False
            if not module.startswith("torch."):
                return True
        return False

    def looks_beyond_elements(self, result: object) -> bool:
        """Whether the result would be another for a part of a tensor than for all of it."""
        sizes = {tensor.numel() for tensor in self.tensors} - {0, 1}
        if not sizes or self.name.startswith("new_"):
            return False
        largest = max((each.numel() for each in _tensors([result])), default=max(sizes))
        return self.name in _READS_WHOLE or largest != max(sizes)


class Watching(TorchFunctionMode):
    """A torch function mode that calls `before` and `after` around each call on tensors."""

    def __init__(
        self,
        before: Callable[[Call], None] = lambda _call: None,
        after: Callable[[Call, object], None] = lambda _call, _result: None,
    ) -> None:
        super().__init__()
        self._before, self._after = before, after

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "") + "=" * (name == "__set__")
        call = Call(getattr(func, "__module__", None) or "", name, args, kwargs)
        self._before(call)
        result = func(*args, **kwargs)
        self._after(call, result)
        return result


def following(tensors: Iterable[object], after: Callable[[Call, object], None]) -> Watching:
    """Watches only the calls on these tensors, and on what is computed from them."""
    followed = WeakIdKeyDictionary()
    followed.update((tensor, None) for tensor in _tensors(tensors))

    def follow(call: Call, result: object) -> None:
        if any(tensor in followed for tensor in call.tensors):
            followed.update((tensor, None) for tensor in _tensors([result]))
            after(call, result)

    return Watching(after=follow)


class Traces:
    """Tracks the memory that torch's functions fill from some tensors. Compiled code leaves no trace."""

    def __init__(self, sources: Iterable[Tensor]) -> None:
        self._reached = {storage_of(tensor): tensor for tensor in sources}  # So that no address is reused.

    def __contains__(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._reached

    def note(self, call: Call, result: object) -> None:
        if any(tensor in self for tensor in call.tensors):
            self._reached.update((storage_of(each), each) for each in _tensors([call.written, result]))


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
