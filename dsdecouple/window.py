"""Where an engine stands between two updates."""

from dataclasses import dataclass


@dataclass
class Window:
    """The micro-batches whose gradients go into one update, and what the loop has done to them."""

    # Of the current micro-batch.
    ended_as_boundary: bool | None = None
    """What `accumulation_boundary()` answered, or None if it has not been called."""
    updated: bool = False
    backwards: int = 0

    # Since the last update.
    micro_batches: int = 0
    held_open: bool = False
    """A stock loop is in the middle of accumulating."""
    clipped: bool = False
    had_backward: bool = False
    withheld: bool = False
    """Isolation has kept a gradient from this engine."""
    kept_local: bool = False
    """The loop has switched the last backward's reduction off."""
    emptied: bool = False
    """`zero_grad()` has dropped this micro-batch's gradient in a loop that makes no phase call."""
    decoupled: bool = False
    """The loop has used `inputs=` or edited the gradient, so stock's update is no longer the promise."""

    # Until `zero_grad()`.
    applied_since_zeroing: bool = False
    fault: str | None = None
    """Why the gradient is not PyTorch's, and the remedy."""

    # Until the next backward.
    used_up_by_step: bool = False
    """`step()` has taken the gradient for its update."""

    def note_backward(self) -> None:
        self.used_up_by_step = False
        self.next_micro_batch()
        self.backwards += 1
        self.had_backward = True
        self.emptied = False

    def end_micro_batch(self) -> None:
        self.micro_batches += bool(self.backwards)
        self.backwards = 0

    def next_micro_batch(self) -> None:
        self.ended_as_boundary = None
        self.updated = False

    def micro_batches_used(self, accumulation_steps: int) -> int:
        """Backwards that no boundary call has followed count one each, as far as the window has room."""
        room = accumulation_steps - self.micro_batches % accumulation_steps
        return self.micro_batches + min(self.backwards, room)

    def restart(self) -> None:
        self.micro_batches = self.backwards = 0
        self.held_open = self.clipped = self.had_backward = False
        self.withheld = self.kept_local = self.emptied = self.decoupled = False
