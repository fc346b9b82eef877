"""What an engine remembers of a stock loop, that is, of one that has made no phase call."""

from collections.abc import Iterator
from contextlib import contextmanager

from dsdecouple.backend.engine import Backend


class StockLoop:
    """What decides whether stock's `step()` and `zero_grad()` will do. See `engine/stock_loop.py`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.is_in_step = False
        """Stock's `engine.step()` is running."""
        self.has_seen_inputs = False
        """Some backward has had `inputs=`, so a window may be meant to stay without a gradient."""
        self.is_over = False
        """The loop has made a phase call. Under the `phases` opt-in, an engine is driven before that."""
        self.window_started()

    def phase_called(self) -> None:
        self.is_over = True

    @contextmanager
    def going_on(self) -> Iterator[None]:
        """Take a phase call within for a call that stock loops make too."""
        was_over = self.is_over
        yield
        self.is_over = was_over

    def window_started(self) -> None:
        self.is_edited = False
        """The window has had `inputs=` or an edit, so `step()` runs the phases, not stock's update."""
        self.is_accumulating = False
        """`step()` or `set_gradient_accumulation_boundary(False)` is holding the window open."""
        self.skips_reduction = False
        """The loop has switched the last backward's reduction off."""
        self.is_emptied = False
        """`zero_grad()` has dropped this micro-batch's gradient."""

    def inputs_seen(self) -> None:
        self.has_seen_inputs = True

    def backward_began(self) -> None:
        self.is_emptied = False
        self.is_accumulating |= self._backend.is_boundary_held_off

    def backward_ended(self) -> None:
        self.skips_reduction = not self._backend.reduces_in_backward

    def gradient_edited(self, *, is_assigned: bool) -> None:
        self.is_edited = True
        self.is_emptied &= not is_assigned

    def micro_batch_ended(self) -> None:
        self.is_accumulating = True

    @contextmanager
    def in_step(self) -> Iterator[None]:
        self.is_in_step = True
        try:
            yield
        finally:
            self.is_in_step = False

    @contextmanager
    def emptying(self, *, had_backward: bool) -> Iterator[None]:
        """Remember a `zero_grad()` that runs within, although that starts a new window."""
        kept = self.is_emptied or had_backward, self.is_accumulating
        yield
        self.is_emptied, self.is_accumulating = kept
