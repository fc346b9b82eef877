"""Broadcasts rank 0's buffers to every rank, which DDP does and DeepSpeed does not."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dsdecouple.integrations.core.buckets import communicate


def broadcast_buffers(module: nn.Module, device: torch.device) -> None:
    buffers = dict.fromkeys(_shared_buffers(module))
    communicate(buffers, lambda flat: dist.broadcast(flat.view(torch.uint8), src=0), device)


def _shared_buffers(module: nn.Module) -> Iterator[Tensor]:
    """The buffers to broadcast. Those outside the state dict are caches, whose size may differ by rank."""
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    for prefix, owner in module.named_modules():
        for name, buffer in owner._buffers.items():  # `named_buffers()` would cost each forward milliseconds.
            saved = buffer is not None and name not in owner._non_persistent_buffers_set
            if saved and buffer.numel() and f"{prefix}.{name}".lstrip(".") not in ignored:
                yield buffer
