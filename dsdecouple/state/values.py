"""The values that an engine's state can take. Only its `Controller` assigns them."""

from enum import Enum, auto
from typing import NamedTuple


class Activity(Enum):
    """The block of the layer's that the loop is in, if any."""

    IDLE = auto()
    BACKWARD = auto()  # Also after an exception has stopped a `tensor.backward()`.
    GATHERED_GRADS = auto()


class Progress(Enum):
    """How far the current micro-batch has come. A backward starts the next one."""

    OPEN = auto()
    ENDED = auto()  # `accumulation_boundary()` has answered False.
    AT_BOUNDARY = auto()
    UPDATED = auto()
    STEPPED = auto()  # `step()` has applied a gradient and dropped it.


START_PHASES = "Call zero_grad(), and call engine.start_phases() before the first forward."


class Fault(Enum):
    """Why the gradient is not PyTorch's, and the remedy. It holds until `zero_grad()`."""

    INTERRUPTED_BACKWARD = (
        "A backward through this engine was interrupted by an exception, so its gradient is incomplete. "
        "Call engine.zero_grad() on every rank first."
    )
    INTERRUPTED_UPDATE = (
        "An exception interrupted the last update before any weight moved, and its gradient is lost. "
        "Call engine.zero_grad() on every rank first."
    )
    UNSEEN_BACKWARD = (
        "A backward has reached this engine while dsdecouple was off, and its gradient is still there. Call "
        "engine.zero_grad() on every rank, and switch the layer on or off only between updates."
    )
    IGNORED_ZERO_GRAD = (
        "zero_grad() was called on the model or on the optimizer given to deepspeed.initialize() before this "
        "engine's first phase call, and ZeRO ignored it. Call engine.zero_grad(), now and in its place."
    )
    NOT_SCALED = (
        "A backward reached this engine's parameters without its loss scale. Call engine.zero_grad(), and "
        "use engine.backward(loss) or dsdecouple.backward(loss)."
    )
    DIVIDED_TWICE = (
        "tensor.backward() went through two outputs of engines, one computed from the other, and DeepSpeed "
        "divided the gradient by gradient_accumulation_steps at each. Call engine.zero_grad(), and use "
        "engine.backward(loss) or dsdecouple.backward(loss)."
    )
    EMPTY_PARAMETER = (
        "The loss has used {name} outside its module's forward, as a weight penalty does, and until the "
        f"first phase call ZeRO-3 keeps a parameter empty there. {START_PHASES}"
    )


class Damage(Enum):
    """Why the weights and the optimizer's state are not PyTorch's. It holds until a checkpoint is loaded."""

    HALF_UPDATED = (
        "an exception interrupted an update, and only a part of the weights and of the optimizer's state has "
        "moved"
    )
    STEPPED_FLAT = (
        "while dsdecouple was off, DeepSpeed stepped this optimizer on flat shards and without its state, "
        "and it needs whole tensors"
    )


class Window(NamedTuple):
    """What has happened since the last update or `zero_grad()`."""

    micro_batches: int = 0
    backwards: int = 0
    """The backwards of the current micro-batch."""
    is_clipped: bool = False
    is_assigned: bool = False
    """The loop has set a gradient."""
    is_withheld: bool = False
    """Isolation has kept a gradient from this engine."""

    @property
    def had_backward(self) -> bool:
        return bool(self.micro_batches or self.backwards)

    def micro_batches_used(self, accumulation_steps: int) -> int:
        """The micro-batches in the gradient. Each later backward counts as one, while the window has room."""
        room = accumulation_steps - self.micro_batches % accumulation_steps
        return self.micro_batches + min(self.backwards, room)
