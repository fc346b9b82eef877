"""Has `copy.deepcopy()` and `torch.save()` of an engine's modules give plain ones, without ZeRO's hooks."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from dsdecouple.backend.partitions import own_state

_METHODS = ("__deepcopy__", "__reduce_ex__")


class EngineCopy(nn.Module):
    """A deep copy of an engine: as one of DDP's wrapper, it has the model as `module`, and calls it.

    Users' pickles name this class, so it stays where it is.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)


def watch(engine: Any, cleanup: ExitStack) -> None:
    """Set the methods on each object, which is where `copy` and `pickle` look first."""
    _set(engine, "__reduce_ex__", partial(_reduce_engine, engine.module), cleanup)
    for module in engine.module.modules():
        # No `__deepcopy__` that its class lacks: a wrapper's `__getattr__` would take it for the wrapper's.
        for name in (each for each in _METHODS if hasattr(type(module), each)):
            _set(module, name, partial(_as_plain, module, getattr(type(module), name)), cleanup)


def _set(target: object, name: str, method: object, cleanup: ExitStack) -> None:
    if name not in vars(target):
        vars(target)[name] = method
        cleanup.callback(vars(target).pop, name, None)


def _reduce_engine(module: nn.Module, _protocol: int) -> tuple[type, tuple[nn.Module]]:
    return EngineCopy, (module,)


def _as_plain(module: nn.Module, method: Callable[..., Any], argument: object) -> Any:
    attributes = vars(module)
    plain = {name: value for name, value in own_state(module).items() if name not in _METHODS}
    object.__setattr__(module, "__dict__", plain)
    try:
        return method(module, argument)
    finally:
        object.__setattr__(module, "__dict__", attributes)
