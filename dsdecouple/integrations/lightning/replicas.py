"""When the Trainer and Fabric make the ranks' buffers and unowned gradients alike."""

from __future__ import annotations

import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor

from dsdecouple.integrations.lightning.assembly import Assembly, assemblies
from dsdecouple.integrations.replicas import average_gradients, broadcast_buffers


def share_buffers(assembly: Assembly, *, every_update: bool = True, without_grad: bool = True) -> None:
    """Give all ranks rank 0's buffers now, and then before the forwards at which DDP does."""

    def before_forward(_engine: object, _inputs: object) -> None:
        if torch.is_grad_enabled() or without_grad:
            if assembly.buffers_are_due:
                broadcast_buffers(assembly.module)
            assembly.buffers_are_due = every_update and assembly.syncs and torch.is_grad_enabled()

    if dist.get_world_size() > 1:
        broadcast_buffers(assembly.module)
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
    """A clip over `module.parameters()` sees these too."""
    world, alive = dist.get_world_size(), assemblies()
    trained = {param for assembly in alive for param in assembly.trained()}
    for assembly in alive:
        is_due, assembly.is_reached = assembly.is_reached and assembly.syncs and world > 1, False
        params = [p for p in assembly.module.parameters() if p.requires_grad and p not in trained]
        if is_due and params:
            average_gradients(params, assembly.front.device)
