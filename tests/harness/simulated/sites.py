"""Which Python code an operation came from."""

import functools
import sys
from pathlib import Path
from typing import NamedTuple

DEPTH = 6
_PASSED_OVER = (  # They only hand a call on.
    "/torch/",
    "/wrapt/",
    "/contextlib.py",
    "/deepspeed/comm/",
    "/deepspeed/utils/nvtx.py",
    "/tests/harness/simulated/",
)


class Site(NamedTuple):
    frames: tuple  # The code and the line of each, innermost first.

    @property
    def function(self):
        """Such as "zero/stage3.py:step", which outlasts a line number."""
        return f"{_short(self.frames[0][0])}:{self.frames[0][0].co_name}" if self.frames else "autograd"

    def __str__(self):
        return " < ".join(f"{_short(code)}:{line} {code.co_name}" for code, line in self.frames) or "autograd"


def here():
    frames, frame = [], sys._getframe()
    while frame and len(frames) < DEPTH:
        if _is_shown(frame.f_code.co_filename):
            frames.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return Site(tuple(frames))


@functools.cache
def _is_shown(filename):
    return not any(part in filename for part in _PASSED_OVER)


def _short(code):
    return "/".join(Path(code.co_filename).parts[-2:])
