"""Finds the tensors that have been edited, also through `.data`, which no version counter sees."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dsdecouple.devices import device_of

# In 8-byte words. A prime, so that two rows of a weight that change places seldom share their columns.
_ROW = 1021


class Fingerprints:
    """Each has at most 16 KB, and takes one read of its tensor, on that tensor's device."""

    def __init__(self) -> None:
        self._noted: dict[int, Tensor] = {}

    def note(self, tensors: Mapping[int, Tensor]) -> None:
        self._noted.update((key, _fingerprint(tensor)) for key, tensor in tensors.items())

    def changed(self, tensors: Mapping[int, Tensor]) -> list[int]:
        """The keys of those that differ from what was noted under them."""
        pairs = {
            key: (self._noted[key], _fingerprint(tensor))
            for key, tensor in tensors.items()
            if key in self._noted
        }
        suspects = []
        for device in {now.device for _, now in pairs.values()}:
            keys = [key for key, (_, now) in pairs.items() if now.device == device]
            before = torch.cat([pairs[key][0].to(device) for key in keys])
            if not torch.equal(before, torch.cat([pairs[key][1] for key in keys])):  # One host sync for all.
                suspects += keys
        return [key for key in suspects if not torch.equal(pairs[key][0].cpu(), pairs[key][1].cpu())]


def _fingerprint(flat: Tensor) -> Tensor:
    """The sum of each column of words, and the bytes that are left over."""
    raw = flat.view(torch.uint8)
    in_rows = raw.numel() - raw.numel() % (8 * _ROW)
    if not in_rows:
        return raw.clone()
    if raw.storage_offset() % 8:
        raw = raw.clone()
    sums = device_of(raw).column_sums(raw[:in_rows].view(torch.int64).view(-1, _ROW))
    return torch.cat([sums.view(torch.uint8), raw[in_rows:]])
