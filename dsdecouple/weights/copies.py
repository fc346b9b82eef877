"""Has `copy.deepcopy()` and `torch.save()` of an engine's modules give plain ones, without ZeRO's hooks."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from dsdecouple.backend.partitions import own_state

_METHODS = ("__deepcopy__", "__reduce_ex__")


class EngineCopy(nn.Module):
    """A deep copy of an engine: as one of DDP's wrapper, it has the model as `module`, and calls it."""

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
    vars(engine)["__deepcopy__"] = partial(_copy_engine, engine.module)
    cleanup.callback(vars(engine).pop, "__deepcopy__", None)
    for module in engine.module.modules():
        if _METHODS[0] not in vars(module):
            vars(module)["__deepcopy__"] = partial(_as_plain, module, copy.deepcopy)
            vars(module)["__reduce_ex__"] = partial(_as_plain, module, type(module).__reduce_ex__)
            for name in _METHODS:
                cleanup.callback(vars(module).pop, name, None)


def _copy_engine(module: nn.Module, memo: dict[int, Any]) -> EngineCopy:
    return EngineCopy(copy.deepcopy(module, memo))


def _as_plain(module: nn.Module, work: Callable[..., Any], argument: object) -> Any:
    attributes = vars(module)
    plain = {name: value for name, value in own_state(module).items() if name not in _METHODS}
    object.__setattr__(module, "__dict__", plain)
    try:
        return work(module, argument)
    finally:
        object.__setattr__(module, "__dict__", attributes)
