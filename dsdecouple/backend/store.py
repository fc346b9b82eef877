"""All that the layer knows of one engine's optimizer wrapper, in three parts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from deepspeed import DeepSpeedEngine
from torch import Tensor

from dsdecouple.backend.buffers.base import GradientBuffer
from dsdecouple.backend.masters.base import MasterWeights
from dsdecouple.backend.mode import EngineMode
from dsdecouple.backend.param_groups import noted_groups, second_optimizer, share_groups
from dsdecouple.backend.reduction.base import Reduction
from dsdecouple.backend.wrapper import Wrapper


class Parts(NamedTuple):
    """The classes that serve one kind of wrapper."""

    masters: Callable[[Wrapper], MasterWeights]
    reduction: Callable[[Wrapper, MasterWeights], Reduction]
    gradients: Callable[..., GradientBuffer]


class Store(Wrapper):
    """A wrapper with its `masters`, `reduction` and `gradients`. Each of them alone writes its own state."""

    def __init__(self, engine: DeepSpeedEngine, mode: EngineMode, parts: Parts) -> None:
        super().__init__(engine, mode)
        self._parts = parts
        self.lay_out()

    def lay_out(self) -> None:
        """Make the parts, for the wrapper as its constructor has left it."""
        self.masters = self._parts.masters(self)
        self.reduction = self._parts.reduction(self, self.masters)
        self.gradients = self._parts.gradients(self, self.masters, self.reduction)

    def let_go(self) -> None:
        """Drop the parts, and with them the master weights, until the next `lay_out()`."""
        del self.masters, self.reduction, self.gradients

    def watch(self) -> None:
        """Put the parts' hooks on the wrapper, until `cleanup` is closed."""
        if (second := second_optimizer(self.engine)) is not None:
            share_groups(self.engine.basic_optimizer, second)
        self.masters.watch()
        self.reduction.watch()

    def follow_new_groups(self) -> bool:
        """In a stock loop, follow an unwrapped optimizer's `add_param_group()`. True if it had to."""
        known, can_follow = len(self.params), self.masters.are_the_params and not self.mode.is_driven
        if not can_follow or sum(map(len, self.masters.grouped_params())) <= known:
            return False
        self.masters.lay_out()
        self.reduction.lay_out()
        self.hook_parameters(self._hook, known)
        return True

    def given_groups(self) -> list[list[Tensor]]:
        """What the optimizer's groups had when it was wrapped. If the layer was off, their trained ones."""
        return noted_groups(self.engine) or [
            [self.params[index] for master in own for index in master.indices]
            for own in self.masters.by_group
        ]

    def threshold_in_stock_step(self) -> float:
        """The norm that stock's `step()` would clip to, or 0."""
        is_the_engines = self.masters.are_the_params
        return float(self.engine.gradient_clipping() if is_the_engines else self.optimizer.clip_grad)

    @contextmanager
    def in_stock_update(self, on_overflow: Callable[[], None]) -> Iterator[None]:
        """Mend the faults of the wrapper's own step, which a stock loop runs within."""
        with self.masters.in_stock_update(), self.loss_scale.in_stock_update(on_overflow):
            yield
