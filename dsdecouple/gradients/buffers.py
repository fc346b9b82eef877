"""Buffers that last for one update."""

import ctypes
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only.


def empty_like(tensor: Tensor) -> Tensor:
    """On a CPU, which has no caching allocator, first touching a large buffer costs more than filling it."""
    buffer = torch.empty_like(tensor, requires_grad=False)
    if buffer.is_cpu and buffer.nbytes >= 2 * _HUGE_PAGE and _ADVICE is not None:
        skipped = -buffer.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(buffer.data_ptr() + skipped), ctypes.c_size_t(buffer.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, _ADVICE)  # Only a hint, so a refusal is no error.
    return buffer
