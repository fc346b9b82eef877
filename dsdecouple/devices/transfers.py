"""Small values between the host and a device, with as few waits of the host as can be."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def upload(values: float | Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.tensor(..., device=device)` would wait for all that the device has yet to do."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


@dataclass
class Readout:
    """A number that the host will need. Whoever waits for the device before then can fill in its `value`."""

    tensor: Tensor
    value: float | None = None

    def read(self) -> float:
        return self.tensor.item() if self.value is None else self.value
