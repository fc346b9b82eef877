"""Moves small values between the host and a device, with as few host syncs as can be."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def upload(values: float | Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Put numbers on a device without a host sync, which `torch.tensor(..., device=device)` would take."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


@dataclass
class Readout:
    """A scalar on a device that the host will need. Whoever syncs before then can fill in its `value`."""

    tensor: Tensor
    value: float | None = None

    def read(self) -> float:
        return self.tensor.item() if self.value is None else self.value
