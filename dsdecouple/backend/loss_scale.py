"""One interface to the three loss scalers that an engine may have."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.loss_scaler import MIN_LOSS_SCALE
from torch import Tensor

from dsdecouple.overrides import overridden
from dsdecouple.requirements import require


class LossScale:
    """The base class, with no loss scale: fp32 and bf16, in the wrappers that never multiply the loss."""

    stock_clips_scaled = False
    """Whether stock's step would compare the threshold with a norm that still carries the scale."""

    @property
    def active(self) -> bool:
        return False

    @property
    def can_be_lowered(self) -> bool:
        """Whether an overflow lowers the scale. If so, one now and then is how the scale is found."""
        return False

    def value(self) -> float:
        return 1.0

    def lower(self) -> None:
        """Report an overflow to the scaler, which may lower the scale."""

    def in_stock_backward(self) -> AbstractContextManager[None]:
        """Make stock's backward multiply the loss by `value()`."""
        return nullcontext()

    def in_stock_update(self, on_overflow: Callable[[], None]) -> AbstractContextManager[None]:
        """Make stock's update divide by the scale that the gradients carry.

        If it finds an overflow, it calls back while it still has the gradient.
        """
        return nullcontext()

    def in_unscaled_update(self) -> AbstractContextManager[None]:
        """Keep an update from unscaling gradients that already are. It counts toward the scale's growth."""
        return nullcontext()


class _WrapperScale(LossScale):
    """The scaler inside DeepSpeed's optimizer wrapper, or what `override_loss_scale()` has put over it."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        require(engine.optimizer, "_update_scale custom_loss_scaler loss_scale")
        self._engine = engine
        self._optimizer = engine.optimizer

    @property
    def active(self) -> bool:
        return bool(self._engine.fp16_enabled()) or self.value() != 1.0

    @property
    def can_be_lowered(self) -> bool:
        engine = self._engine
        is_dynamic = engine.fp16_enabled() and engine.dynamic_loss_scale()
        lowest = engine.dynamic_loss_scale_args()[MIN_LOSS_SCALE]
        return bool(is_dynamic and not self._optimizer.custom_loss_scaler and self.value() > lowest)

    def value(self) -> float:
        return float(self._optimizer.loss_scale)

    def lower(self) -> None:
        self._optimizer._update_scale(True)

    @contextmanager
    def in_stock_update(self, on_overflow: Callable[[], None]) -> Iterator[None]:
        # Stock grows the scale before it unscales, which halves that update.
        verdicts: list[bool] = []

        def note(overflow: bool) -> None:
            if overflow and not any(verdicts):
                on_overflow()
            verdicts.append(overflow)

        with overridden(self._optimizer, _update_scale=note):
            yield
        for overflow in verdicts:
            self._optimizer._update_scale(overflow)


class _Zero0Scale(_WrapperScale):
    """The loss scale of ZeRO-0's fp16 wrappers, which stock's backward never applies."""

    @contextmanager
    def in_stock_update(self, on_overflow: Callable[[], None]) -> Iterator[None]:
        # Their step divides by the scaler's own value, also where the loop has overridden that.
        with (
            super().in_stock_update(on_overflow),
            overridden(self._optimizer.loss_scale_config, cur_scale=self.value()),
        ):
            yield

    def scale(self, loss: Tensor) -> Tensor:
        return loss.float() * self.value()

    def in_stock_backward(self) -> AbstractContextManager[None]:
        return overridden(self._engine, torch_autocast_z0_gradscaler=self)


class _AutocastScale(LossScale):
    """The `GradScaler` of fp16 `torch_autocast`."""

    def __init__(self, owner: Any, attribute: str, device: torch.device) -> None:
        self._owner = owner
        self._attribute = attribute
        self._device = device
        self.stock_clips_scaled = isinstance(owner, ZeROOptimizer)

    @property
    def active(self) -> bool:
        return True

    @property
    def can_be_lowered(self) -> bool:
        return not (isinstance(self._owner, ZeROOptimizer) and self._owner.custom_loss_scaler)

    def value(self) -> float:
        if not self.can_be_lowered:
            return float(self._owner.external_loss_scale)
        return float(getattr(self._owner, self._attribute).get_scale())

    def lower(self) -> None:
        self._advance(float("inf"))

    @contextmanager
    def in_unscaled_update(self) -> Iterator[None]:
        with overridden(self._owner, **{self._attribute: None}):
            yield
        self._advance(0.0)

    def _advance(self, gradient: float) -> None:
        # A GradScaler learns of an overflow only by inspecting an optimizer, so it gets a tiny one.
        scaler = getattr(self._owner, self._attribute)
        probe = torch.zeros(1, device=self._device)
        probe.grad = scaler.scale(torch.full_like(probe, gradient))
        scaler.unscale_(SimpleNamespace(param_groups=[{"params": [probe]}]))
        scaler.update()


def loss_scale_of(engine: DeepSpeedEngine) -> LossScale:
    optimizer = engine.optimizer
    if isinstance(optimizer, ZeROOptimizer):
        require(optimizer, "custom_loss_scaler torch_autocast_gradscaler")
        if optimizer.torch_autocast_gradscaler is not None:
            return _AutocastScale(optimizer, "torch_autocast_gradscaler", engine.device)
        return LossScale() if isinstance(optimizer, BF16_Optimizer) else _WrapperScale(engine)
    if engine.torch_autocast_z0_gradscaler is not None:
        return _AutocastScale(engine, "torch_autocast_z0_gradscaler", engine.device)
    if engine.fp16_enabled():
        require(optimizer, "loss_scale_config.cur_scale")
        return _Zero0Scale(engine)
    return LossScale()
