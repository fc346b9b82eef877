"""A tensor's bits, summed up in one number, without a host sync."""

import torch
from torch import Tensor

from dsdecouple.devices import device_of

_WORDS = 1021  # In a row. A prime, so that the rows of a weight seldom line up with these.
_ODD = 0x2545F4914F6CDD1D


def digest(tensor: Tensor) -> Tensor:
    """A 64-bit hash of the sums over the rows and the columns that the tensor's 8-byte words fill."""
    raw = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    words = raw[: len(raw) // 8 * 8].view(torch.int64)
    count = len(words) // _WORDS
    parts = [words[count * _WORDS :], raw[8 * len(words) :].long()]
    if count:
        rows = words[: count * _WORDS].view(count, _WORDS)
        parts += [rows.sum(1), rows.new_empty(_WORDS)]
        device_of(rows).column_sums(rows, out=parts[-1])
    values = torch.cat(parts)
    values.add_(torch.arange(len(values), device=values.device), alpha=_ODD)
    for _ in range(2):  # Or changes of the high bits would cancel.
        values.bitwise_xor_(values >> 29).mul_(_ODD)
    return values.sum()


def as_numbers(digests: list[Tensor]) -> list[int]:
    """The values of these digests, with one host sync for each device."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for each in digests:
        by_device.setdefault(each.device, []).append(each)
    values = {device: iter(torch.stack(own).tolist()) for device, own in by_device.items()}
    return [next(values[each.device]) for each in digests]
