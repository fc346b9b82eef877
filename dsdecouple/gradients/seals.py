"""Tells without reading a CPU tensor that nothing has written to it, also not through `.data`.

A lazy clone makes the storage copy-on-write. Once the clone is gone, the next write ends that state and
copies nothing.
"""

import torch
from torch import Tensor

_is_copy_on_write = getattr(torch._C, "_is_cow_tensor", None)


def seal(tensor: Tensor) -> bool:
    """Whether it could be sealed. A storage that NumPy shares cannot be resized, and is written unseen."""
    storage = tensor.untyped_storage()
    if _is_copy_on_write is None or not tensor.is_cpu or not storage.resizable() or storage.is_shared():
        return False
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:  # Not from torch's own allocator.
        return False
    return True


def is_sealed(tensor: Tensor) -> bool:
    return _is_copy_on_write is not None and bool(_is_copy_on_write(tensor))
