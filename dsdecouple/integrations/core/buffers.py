"""Rank 0's buffers, which DDP gives every rank and DeepSpeed does not."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn


def broadcast_buffers(module: nn.Module) -> None:
    groups: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for buffer in dict.fromkeys(_shared_buffers(module)):
        # Through `.data`, since the graph of an earlier forward may have saved the buffer.
        groups.setdefault((buffer.dtype, buffer.device), []).append(buffer.data)
    for (_, device), buffers in groups.items():
        flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
        if device.type == "cpu" and dist.get_backend() == "nccl":
            flat = flat.cuda()
        dist.broadcast(flat.view(torch.uint8), src=0)
        for buffer, part in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
            buffer.copy_(part.view_as(buffer))


def _shared_buffers(module: nn.Module) -> Iterator[Tensor]:
    """Buffers outside the state dict are caches, whose size may differ between ranks."""
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    for prefix, owner in module.named_modules():
        for name, buffer in owner.named_buffers(recurse=False):
            saved = name not in owner._non_persistent_buffers_set
            if saved and buffer.numel() and f"{prefix}.{name}".lstrip(".") not in ignored:
                yield buffer
