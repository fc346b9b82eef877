"""Who has made a call, for the few calls whose meaning depends on that."""

import sys
from collections.abc import Set
from types import FrameType


def calling_package(*, past: Set[str]) -> str | None:
    """The top-level package of the nearest frame that is neither the layer's nor in one of `past`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__", "")).partition(".")[0]
        if package not in past and package not in ("dsdecouple", "wrapt"):
            return package
        frame = frame.f_back
    return None
