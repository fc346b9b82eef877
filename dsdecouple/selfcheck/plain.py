"""The phases in plain PyTorch, on the global batch: what an engine is compared with."""

import math
from typing import Any

import torch
from torch import Tensor, nn


class PlainEngine(nn.Module):
    """The engine's phase methods in plain PyTorch, as the reference for a scenario."""

    def __init__(self, module: nn.Module, optimizer: Any, scheduler: Any, divisor: int, window: int) -> None:
        super().__init__()
        self.module, self.optimizer, self.lr_scheduler = module, optimizer, scheduler
        self._divisor, self._window, self._count = divisor, window, 0

    def forward(self, x: Tensor) -> Any:
        return self.module(x)

    def backward(self, loss: Tensor, *, inputs: nn.Module | None = None) -> None:
        (loss / self._divisor).backward(inputs=None if inputs is None else list(inputs.parameters()))

    def start_phases(self) -> None:
        pass

    def accumulation_boundary(self, force: bool = False) -> bool:
        self._count = 0 if force else (self._count + 1) % self._window
        return self._count == 0

    def clip_grad_norm_(self, max_norm: float) -> None:
        if max_norm != math.inf:
            nn.utils.clip_grad_norm_(self.parameters(), max_norm)

    def scale_grads_(self, factor: float) -> None:
        torch._foreach_mul_(self._grads(), factor)

    def optimizer_step(self) -> None:
        if all(grad.isfinite().all() for grad in self._grads()):
            self.optimizer.step()
            self.lr_scheduler.step()

    def _grads(self) -> list[Tensor]:
        return [param.grad for param in self.parameters() if param.grad is not None]
