"""Runs a collective over many tensors in flat buckets, with no more extra memory than a bucket's."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from dsdecouple.backend.params import full_shape
from dsdecouple.buckets import in_buckets

BUCKET_BYTES = 25 << 20  # As DDP's.


def buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    return in_buckets(
        tensors, lambda tensor: full_shape(tensor).numel() * tensor.element_size(), BUCKET_BYTES
    )


def communicate(
    tensors: Iterable[Tensor], collective: Callable[[Tensor], object], device: torch.device
) -> None:
    """Have `collective` overwrite these tensors. It gets flat ones on `device`, as NCCL demands."""
    kinds: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for tensor in tensors:
        # Through `.data`, since the graph of an earlier forward may have saved the tensor.
        kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor.data)
    for alike in kinds.values():
        for bucket in buckets(alike):
            _communicate_bucket(bucket, collective, device)


def _communicate_bucket(
    bucket: list[Tensor], collective: Callable[[Tensor], object], device: torch.device
) -> None:
    parts = [tensor.reshape(-1) for tensor in bucket]
    is_flat = len(parts) == 1 and parts[0].stride() == (1,)
    flat = (parts[0] if is_flat else torch.cat(parts)).to(device)
    collective(flat)
    if flat.data_ptr() != bucket[0].data_ptr():
        parts = list(flat.to(bucket[0].device).split([tensor.numel() for tensor in bucket]))
        torch._foreach_copy_(bucket, [part.view_as(each) for part, each in zip(parts, bucket, strict=True)])
