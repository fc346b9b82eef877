"""What is known of an update that was skipped."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SkippedUpdate:
    """An update that moved nothing, because its gradient was not finite. It is the same on every rank.

    Attributes:
        step: Its number, from 1, which `engine.global_steps` has just after it.
        names: The parameters whose gradients were not finite before any clip, as in `named_parameters()`.
            Empty if a clip together with another engine's gradient has spoiled this one.
        in_a_row: How many updates had been skipped since the last applied one, itself included.
        loss_scale: The loss scale that the gradient was computed under, or 1.
    """

    step: int
    names: tuple[str, ...]
    in_a_row: int
    loss_scale: float
