"""Finds an optimizer's own methods, which may write weights, as schedule-free `train()` and `eval()` do."""

import inspect
from typing import Any

from torch.optim import Optimizer

from dsdecouple.optimizers.kinds import known_kind


def own_methods(optimizer: Any) -> list[str]:
    """The names of an optimizer's public methods that torch's base class and the known optimizers lack."""
    known = [cls for cls in type(optimizer).__mro__ if cls is Optimizer or known_kind(cls)]
    return [
        name
        for name, _ in inspect.getmembers(type(optimizer), inspect.isfunction)
        if not name.startswith("_")
        and not any(hasattr(cls, name) for cls in known)
        and not isinstance(inspect.getattr_static(type(optimizer), name), staticmethod)
    ]
