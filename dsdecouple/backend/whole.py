"""Whole tensors in `.grad` under ZeRO, which the ledger works on as it does on those of ZeRO-0."""

from collections.abc import Collection, Sequence
from typing import NoReturn

import torch
from torch.distributed import ProcessGroup

from dsdecouple.backend.params import assign_grad, full_shape
from dsdecouple.backend.store import Store
from dsdecouple.backend.zero0 import GradStore
from dsdecouple.shards import Master, Shards, Slot


class WholeStore(GradStore):
    """Stands in for a sharded store between a backward and whatever needs the shards again."""

    def __init__(self, sharded: Store) -> None:
        self._sharded = sharded
        super().__init__(sharded.engine)
        self.takes_true_values = True
        self._slots = {at: Slot(at, 0, full_shape(param).numel(), 0) for at, param in enumerate(self.params)}

    @property
    def replicated_over(self) -> Sequence[ProcessGroup]:
        return self._replicas.groups

    def ensure_gradients(self, indices: Collection[int]) -> Shards:
        for param in (self.params[index] for index in indices):
            if param.grad is None:
                assign_grad(param, torch.zeros(full_shape(param), dtype=torch.float32, device=param.device))
        return super().ensure_gradients(indices)

    def applying(self, shards: Shards) -> NoReturn:
        raise AssertionError("The update is the sharded store's.")

    def _find_masters(self) -> list[Master]:
        self._index([self._sharded.params])
        return []
