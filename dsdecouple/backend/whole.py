"""Whole tensors in `.grad` under ZeRO, which the ledger works on as it does on those of ZeRO-0."""

from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from dsdecouple.backend.buffers.zero0 import DotGradBuffer
from dsdecouple.backend.masters.base import MasterWeights
from dsdecouple.backend.params import assign_grad, full_shape
from dsdecouple.backend.reduction.replicated import DotGradReduction
from dsdecouple.backend.store import Parts, Store
from dsdecouple.backend.wrapper import Wrapper
from dsdecouple.shards import Master, Shards, Slot


class WholeStore(Store):
    """Stands in for a sharded store between a backward and whatever needs the shards again."""

    reduction: DotGradReduction
    gradients: DotGradBuffer

    def __init__(self, sharded: Store) -> None:
        parts = Parts(partial(_NoMasters, sharded.params), DotGradReduction, _WholeBuffer)
        super().__init__(sharded.engine, sharded.mode, parts)
        self.gradients.take_true_values(True)


class _NoMasters(MasterWeights):
    """The masters of a `WholeStore`: none, since the update is the sharded store's."""

    def __init__(self, params: Sequence[Tensor], wrapper: Wrapper) -> None:
        self._params = params
        super().__init__(wrapper)
        self.slot_of = {at: Slot(at, 0, full_shape(param).numel(), 0) for at, param in enumerate(params)}

    def grouped_params(self) -> Sequence[Sequence[Tensor]]:
        return [self._params]

    def _find(self, groups: list[list[int]]) -> list[Master]:
        return []

    def write_back(self, batch: Sequence[Master]) -> None:
        pass


class _WholeBuffer(DotGradBuffer):
    def ensure_gradients(self, indices: Collection[int]) -> Shards:
        for param in (self._wrapper.params[index] for index in indices):
            if param.grad is None:
                assign_grad(param, torch.zeros(full_shape(param), dtype=torch.float32, device=param.device))
        return super().ensure_gradients(indices)
