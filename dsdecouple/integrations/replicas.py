"""What DDP keeps alike on all ranks and DeepSpeed does not: buffers, and gradients without an optimizer."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn


def average_gradients(params: Sequence[nn.Parameter], device: torch.device) -> None:
    """What is averaged already stays as it is."""
    reached = torch.tensor([int(param.grad is not None) for param in params], device=device)
    dist.all_reduce(reached)
    for param, ranks in zip(params, reached.tolist(), strict=True):
        if ranks:
            dist.all_reduce(_gradient_or_zeros(param).div_(dist.get_world_size()))


def _gradient_or_zeros(param: nn.Parameter) -> Tensor:
    if param.grad is None:
        # Under ZeRO-3 the gradient is whole while the parameter is not, which torch would refuse.
        data = param.data
        param.data = zeros = data.new_zeros(getattr(param, "ds_shape", param.shape))
        param.grad, param.data = zeros, data
        return zeros
    return param.grad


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
