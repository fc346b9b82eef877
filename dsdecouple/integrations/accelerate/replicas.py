"""When a prepared model's buffers and unowned gradients are made alike on all ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dsdecouple.integrations.replicas import average_gradients, broadcast_buffers

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


class Replicas:
    def __init__(
        self,
        accelerator: Any,
        engine: DeepSpeedEngine,
        *,
        syncs: Callable[[], bool],
        is_on: Callable[[], bool],
    ) -> None:
        self._engine, self._syncs, self._is_on = engine, syncs, is_on
        self._has_peers = accelerator.num_processes > 1
        self._buffers_are_due = False
        is_wanted = getattr(accelerator.ddp_handler, "broadcast_buffers", True)
        if self._has_peers and is_wanted and engine.basic_optimizer is not None:
            broadcast_buffers(engine.module)
            engine.register_forward_pre_hook(self._before_forward)

    def after_update(self) -> None:
        """In place of DDP's broadcast before an evaluation, which would hang one on a single rank."""
        if self._buffers_are_due:
            broadcast_buffers(self._engine.module)

    def unowned(self) -> list[nn.Parameter]:
        """The parameters whose gradients are due to be averaged, and that DeepSpeed leaves alone."""
        engine = self._engine
        is_left_to_us = engine.zero_optimization() or engine.basic_optimizer is None
        if not (self._has_peers and is_left_to_us and self._syncs()):
            return []
        from dsdecouple import registry

        trained = {key for state in registry.states() for key in state.trained}
        return [param for param in engine.param_names if param.requires_grad and id(param) not in trained]

    def average(self, params: list[nn.Parameter]) -> None:
        average_gradients(params, self._engine.device)

    def _before_forward(self, _engine: object, _inputs: object) -> None:
        module = self._engine.module
        if self._is_on() and module.training and torch.is_grad_enabled():
            if self._buffers_are_due:
                broadcast_buffers(module)
            self._buffers_are_due = self._syncs()


def trained_by(engine: DeepSpeedEngine) -> set[Tensor]:
    from dsdecouple import registry

    return set(registry.state_of(engine).trained.values())
