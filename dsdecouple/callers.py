"""Who has made a call, for the few calls whose meaning depends on that."""

import sys
from contextvars import ContextVar
from types import FrameType
from typing import Any

from dsdecouple.overrides import Stock

_is_in_deepspeed = ContextVar("is_in_deepspeed", default=False)


def as_deepspeed(stock: Stock, _instance: object, /, *args: Any, **kwargs: Any) -> Any:
    """Call one of DeepSpeed's methods, so that what it calls in turn is `is_deepspeeds_call()`."""
    token = _is_in_deepspeed.set(True)
    try:
        return stock(*args, **kwargs)
    finally:
        _is_in_deepspeed.reset(token)


def is_deepspeeds_call() -> bool:
    return _is_in_deepspeed.get()


def package_calling_the_engine() -> str | None:
    """The top-level package of the nearest frame that is neither the layer's nor DeepSpeed's.

    Only the stack can tell whether a framework calls, since one whose opt-in is off is not patched.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__", "")).partition(".")[0]
        if package not in ("deepspeed", "dsdecouple", "wrapt"):
            return package
        frame = frame.f_back
    return None
