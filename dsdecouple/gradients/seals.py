"""Remembers the norm of a CPU tensor for as long as torch has not written to it, also through `.data`.

A lazy clone makes the storage copy-on-write. Once the clone is gone, the next write ends that state and
copies nothing. A write through a pointer that was taken earlier goes unseen, so such a norm may be
reported, but must never change a gradient.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_is_copy_on_write = getattr(torch._C, "_is_cow_tensor", None)
_norms = WeakTensorKeyDictionary()


def remember_norm(tensor: Tensor, norm: Tensor) -> None:
    storage = tensor.untyped_storage()
    # One that NumPy shares cannot be resized.
    if _is_copy_on_write is None or not tensor.is_cpu or not storage.resizable() or storage.is_shared():
        return
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:  # Not from torch's own allocator.
        return
    _norms[tensor] = (norm, storage._cdata)


def remembered_norm(tensor: Tensor) -> Tensor | None:
    if _is_copy_on_write is None or not _is_copy_on_write(tensor):
        return None
    norm: Tensor | None
    norm, storage = _norms.get(tensor, (None, None))
    return norm if storage == tensor.untyped_storage()._cdata else None
