"""Which Python code an operation came from."""

import sys

SHOWN = 6
_PASSED_OVER = (  # They only hand a call on.
    "/torch/",
    "/wrapt/",
    "/contextlib.py",
    "/typing_extensions.py",
    "/deepspeed/comm/",
    "/deepspeed/utils/nvtx.py",
    "/tests/harness/simulated/",
)


class Site:
    """The calling thread's stack. One is made for every operation, so all else waits until it is asked."""

    def __init__(self):
        self._stack, frame = [], sys._getframe()
        while frame and frame.f_code.co_name != "_serve":  # A rank's loop, under which pytest's frames lie.
            self._stack.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back

    @property
    def functions(self):
        """Innermost first, such as "zero/stage3.py:step"."""
        return [f"{_short(code)}:{code.co_name}" for code, _ in self._frames()]

    def __str__(self):
        frames = self._frames()[:SHOWN]
        shown = (f"{_short(code)}:{_line(code, offset)} {code.co_name}" for code, offset in frames)
        return " < ".join(shown) or "autograd"

    def _frames(self):
        return [
            frame for frame in self._stack if not any(map(frame[0].co_filename.__contains__, _PASSED_OVER))
        ]


def _short(code):
    return "/".join(code.co_filename.split("/")[-2:])


def _line(code, offset):
    return next(line for start, end, line in code.co_lines() if start <= offset < end)
