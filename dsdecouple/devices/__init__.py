"""The one seam for shortcuts that serve one kind of device. `plain.py` is right on all of them."""

from torch import Tensor

from dsdecouple.devices.cpu import Cpu
from dsdecouple.devices.plain import Device

_PLAIN, _CPU = Device(), Cpu()


def device_of(tensor: Tensor) -> Device:
    return _CPU if tensor.is_cpu else _PLAIN
