"""Test optimizers that cannot step on flat shards. They are smooth, so 16 bits blur them little."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_RATE = 0.5


class PerTensor(torch.optim.Optimizer):
    """SGD with momentum, on each gradient divided by its own norm."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        super().__init__(params, {"lr": _RATE})

    def norms_of(self, grads: list[Tensor]) -> list[Tensor]:
        return [grad.norm() for grad in grads]

    @torch.no_grad()
    def step(self, closure: None = None) -> Any:  # type: ignore[override]
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            for param, norm in zip(params, self.norms_of([param.grad for param in params]), strict=True):
                momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
                param.sub_(momentum.lerp_(param.grad / (norm + 1e-12), 0.5), alpha=group["lr"])


class AcrossTensors(PerTensor):
    """SGD with momentum, on each gradient divided by the norm of all gradients."""

    def norms_of(self, grads: list[Tensor]) -> list[Tensor]:
        return [nn.utils.get_total_norm(grads)] * len(grads)
