"""What DDP keeps alike on all ranks and DeepSpeed does not: buffers, and gradients without an optimizer."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from dsdecouple.integrations.lightning.assembly import Assembly, assemblies


def share_buffers(assembly: Assembly, *, every_update: bool = True, without_grad: bool = True) -> None:
    """Give all ranks rank 0's buffers now, and then before the forwards at which DDP does."""

    def before_forward(_engine: object, _inputs: object) -> None:
        if torch.is_grad_enabled() or without_grad:
            if assembly.buffers_are_due:
                _broadcast_buffers(assembly.module)
            assembly.buffers_are_due = every_update and assembly.syncs and torch.is_grad_enabled()

    if dist.get_world_size() > 1:
        _broadcast_buffers(assembly.module)
        assembly.front.register_forward_pre_hook(before_forward)


def notice_backwards(assembly: Assembly) -> None:
    """Fabric's backward does not say which models it is for."""

    def note(_gradient: Tensor) -> None:
        assembly.is_reached = True

    def watch(output: Tensor) -> None:
        if output.grad_fn is not None:
            output.register_hook(note)

    def after_forward(_engine: object, _inputs: object, outputs: object) -> None:
        apply_to_collection(outputs, Tensor, watch, allow_frozen=True)

    assembly.front.register_forward_hook(after_forward)


def average_unowned_gradients() -> None:
    """A clip over `module.parameters()` sees these too. What is averaged already stays as it is."""
    world, alive = dist.get_world_size(), assemblies()
    trained = {param for assembly in alive for param in assembly.trained()}
    for assembly in alive:
        is_due, assembly.is_reached = assembly.is_reached and assembly.syncs and world > 1, False
        params = [p for p in assembly.module.parameters() if p.requires_grad and p not in trained]
        if not (is_due and params):
            continue
        reached = torch.tensor([int(p.grad is not None) for p in params], device=assembly.front.device)
        dist.all_reduce(reached)
        for param, ranks in zip(params, reached.tolist(), strict=True):
            if ranks:
                dist.all_reduce(_gradient_or_zeros(param).div_(world))


def _gradient_or_zeros(param: nn.Parameter) -> Tensor:
    if param.grad is None:
        # Under ZeRO-3 the gradient is whole while the parameter is not, which torch would refuse.
        data = param.data
        param.data = zeros = data.new_zeros(getattr(param, "ds_shape", param.shape))
        param.grad, param.data = zeros, data
        return zeros
    return param.grad


def _broadcast_buffers(module: nn.Module) -> None:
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
