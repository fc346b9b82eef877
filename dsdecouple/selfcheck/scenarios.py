"""Short training loops, each written with the phases, and as one would try it in stock DeepSpeed."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsdecouple.selfcheck.optimizers import AcrossTensors, PerTensor

WINDOWS = 3
_SMALL = 1 / 8  # Keeps the gradient within fp16 at a loss scale of 65536.
_TIGHT = 0.04  # A threshold below the gradient's norm.


@dataclass
class Loop:
    """What a scenario works with: real engines, or their stand-ins in plain PyTorch."""

    engines: list[Any]
    batch: Callable[[int], Tensor]
    steps: int
    threshold: float
    loss_factor: float = 1.0

    @property
    def engine(self) -> Any:
        return self.engines[0]

    def loss(self, number: int, *path: Any) -> Tensor:
        x = y = self.batch(number)
        for engine in path or [self.engine]:
            y = engine(y)
        return (y.float() - x.float().flip(1).sin() - 1).square().mean() * _SMALL * self.loss_factor

    def backwards(self, spoiled: int | None = None) -> Iterator[int]:
        """Make a backward for each micro-batch, and give its number."""
        for number in range(WINDOWS * self.steps):
            self.engine.backward(self.loss(number) * (math.nan if number == spoiled else 1.0))
            yield number

    def windows(self, spoiled: int | None = None) -> Iterator[int]:
        """Give the number of each window once its gradient is there."""
        numbers = self.backwards(spoiled)
        return (number // self.steps for number in numbers if self.engine.accumulation_boundary())

    def stock_windows(self) -> Iterator[int]:
        """Run stock's loop, and give the number of each window just before the `step()` that ends it."""
        for number in self.backwards():
            if (number + 1) % self.steps == 0:
                yield number // self.steps
            self.engine.step()

    def update(self, engine: Any, *, threshold: float = math.inf, apply: bool = True) -> None:
        engine.clip_grad_norm_(min(threshold, self.threshold))
        if apply:
            engine.optimizer_step()
        engine.zero_grad()


def _accumulate(loop: Loop, spoiled: int | None = None) -> None:
    for _ in loop.windows(spoiled):
        loop.update(loop.engine)


def _accumulate_in_stock(loop: Loop, spoiled: int | None = None) -> None:
    for _ in loop.backwards(spoiled):
        loop.engine.step()


def _clip(loop: Loop) -> None:
    for window in loop.windows():
        loop.update(loop.engine, threshold=_TIGHT * (1 + window))


def _clip_in_stock(loop: Loop) -> None:
    for window in loop.stock_windows():
        torch.nn.utils.clip_grad_norm_(loop.engine.parameters(), _TIGHT * (1 + window))


def _edit(loop: Loop) -> None:
    for _ in loop.windows():
        loop.engine.scale_grads_(0.25)
        _scale_dot_grads(loop, 2.0)
        loop.update(loop.engine)


def _edit_in_stock(loop: Loop) -> None:
    for _ in loop.stock_windows():
        _scale_dot_grads(loop, 0.5)


def _scale_dot_grads(loop: Loop, factor: float) -> None:
    for param in loop.engine.parameters():
        if param.grad is not None:
            param.grad *= factor


def _clamp(loop: Loop) -> None:
    for _ in loop.windows():
        _clamp_weights(loop)
        loop.update(loop.engine)


def _clamp_in_stock(loop: Loop) -> None:
    for _ in loop.stock_windows():
        _clamp_weights(loop)


def _clamp_weights(loop: Loop) -> None:
    for param in loop.engine.parameters():
        param.data.clamp_(-0.125, 0.125)


def _anchor(loop: Loop) -> None:
    loop.engine.start_phases()
    for _ in _anchored_backwards(loop):
        if loop.engine.accumulation_boundary():
            loop.update(loop.engine)


def _anchor_in_stock(loop: Loop) -> None:
    for _ in _anchored_backwards(loop):
        loop.engine.step()


def _anchored_backwards(loop: Loop) -> Iterator[None]:
    """Make backwards of a loss that draws the last weights to half of what they were at first."""
    layer = loop.engine.module[-1]
    start = copy.deepcopy(layer.state_dict())
    for number in range(WINDOWS * loop.steps):
        named = layer.named_parameters()
        distance = sum((param - start[name] / 2).float().square().mean() for name, param in named)
        loop.engine.backward(loop.loss(number) + distance * _SMALL * loop.loss_factor)
        yield


def _skip(loop: Loop) -> None:
    for window in loop.windows():
        loop.update(loop.engine, apply=window > 0)


def _skip_in_stock(loop: Loop) -> None:
    for number in loop.backwards():
        if number == loop.steps - 1:
            loop.engine.zero_grad()
            loop.engine.micro_steps += 1
        else:
            loop.engine.step()


def _short(loop: Loop) -> None:
    for number in range(loop.steps + 1):
        loop.engine.backward(loop.loss(number))
        if loop.engine.accumulation_boundary(force=number == loop.steps):
            loop.update(loop.engine)


def _short_in_stock(loop: Loop) -> None:
    for number in range(loop.steps + 1):
        loop.engine.backward(loop.loss(number))
        if number == loop.steps:
            loop.engine.set_gradient_accumulation_boundary(True)
        loop.engine.step()


def _thaw(loop: Loop) -> None:
    loop.engine.module[0].requires_grad_(False)
    for window in loop.windows():
        loop.update(loop.engine)
        loop.engine.module[0].requires_grad_(window >= WINDOWS - 2)


def _thaw_in_stock(loop: Loop) -> None:
    loop.engine.module[0].requires_grad_(False)
    for number in loop.backwards():
        loop.engine.step()
        loop.engine.module[0].requires_grad_(number + 1 >= (WINDOWS - 1) * loop.steps)


def _two_engines(loop: Loop) -> None:
    first, second = loop.engines
    for number in range(WINDOWS * loop.steps):
        for engine, path in [(second, [second]), (first, [first, second])]:
            engine.backward(loop.loss(number, *path), inputs=engine)
            if engine.accumulation_boundary():
                loop.update(engine)


def _two_engines_in_stock(loop: Loop) -> None:
    first, second = loop.engines
    for number in range(WINDOWS * loop.steps):
        for engine, path in [(second, [second]), (first, [first, second])]:
            engine.backward(loop.loss(number, *path))
            engine.step()


class Scenario(NamedTuple):
    """One training loop of the check, written with the phases and for stock DeepSpeed."""

    name: str
    with_phases: Callable[[Loop], None]
    in_stock: Callable[[Loop], None]
    engines: int = 1
    optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer] | None = None
    """Makes the optimizer to use in place of the config's."""


SCENARIOS = [
    Scenario("accumulation and a scheduler", _accumulate, _accumulate_in_stock),
    Scenario("a threshold that changes", _clip, _clip_in_stock),
    Scenario("an edited gradient", _edit, _edit_in_stock),
    Scenario("clamped weights", _clamp, _clamp_in_stock),
    Scenario("a penalty on the weights", _anchor, _anchor_in_stock),
    Scenario("a skipped window", _skip, _skip_in_stock),
    Scenario("a short last window", _short, _short_in_stock),
    Scenario("a NaN batch", lambda loop: _accumulate(loop, 0), lambda loop: _accumulate_in_stock(loop, 0)),
    Scenario("a loss through a second engine", _two_engines, _two_engines_in_stock, engines=2),
    Scenario("a layer that thaws late", _thaw, _thaw_in_stock),
    Scenario("an optimizer of whole tensors", _accumulate, _accumulate_in_stock, optimizer=PerTensor),
    Scenario("an optimizer across tensors", _accumulate, _accumulate_in_stock, optimizer=AcrossTensors),
]
