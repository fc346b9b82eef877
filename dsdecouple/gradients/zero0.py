"""ZeRO-0: every rank has the whole gradient, in `.grad`."""

from abc import abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

from dsdecouple.errors import UnsupportedError
from dsdecouple.gradients.replicas import Replicas
from dsdecouple.gradients.shards import Master, Shard, Slot
from dsdecouple.gradients.store import Store, requires_grad_flipped, unscale_in_place


class GradStore(Store):
    exposed = True

    def __init__(self, engine: DeepSpeedEngine) -> None:
        super().__init__(engine)
        self.foreign_params: list[Tensor] = []
        """Parameters of the module that another engine trains."""
        self.lay_out()

    def lay_out(self) -> None:
        self.masters = self._find_masters()
        self._slots = {slot.index: slot for master in self.masters for slot in master.slots}
        self._replicas = Replicas(self.engine, self.params)
        self.placements = self._replicas.placements

    @abstractmethod
    def _find_masters(self) -> list[Master]: ...

    def _master_each(self, tensors: Iterable[Tensor]) -> list[Master]:
        return [
            Master(tensor, [index], [Slot(index, 0, tensor.numel(), 0)])
            for index, tensor in enumerate(tensors)
        ]

    def has_gradient(self) -> bool:
        # Not from `given`: the loop can assign or clear `.grad` itself.
        return self.is_open or any(param.grad is not None for param in self.params) or self._awaits_zeros()

    def _awaits_zeros(self) -> bool:
        return self._with_deepspeed and not self._reduced and bool(self.given)

    def collect(self) -> dict[int, Shard]:
        if self._with_deepspeed:
            return super().collect()
        self._shards = self._held()
        self.given = set(self._shards)
        return self._shards

    def give(self, indices: Iterable[int]) -> dict[int, Shard]:
        self.collect()
        for index in indices:
            if self.params[index].grad is None:
                self.params[index].grad = torch.zeros_like(self.params[index])
        return self.collect()

    def drop(self, indices: Iterable[int]) -> None:
        for index in indices:
            self.given.discard(index)
            self.params[index].grad = None

    def unscale(self) -> None:
        for shard in self.collect().values():
            if (shard.factor, self._scale) != (1.0, 1.0):
                # In fp32, since fp16 would lose what the scale is there to keep.
                shard.data.data, shard.factor = shard.read().view(shard.data.shape), 1.0
        self._scale = 1.0

    def keep_as_zeros(self, indices: set[int]) -> None:
        self.give(indices)

    def reported_norm(self, norm: float) -> float | Tensor:
        return norm

    def survives_stock_zero_grad(self, *, of_optimizer: bool) -> bool:
        return False

    def _held(self) -> dict[int, Shard]:
        known = self._shards or {}
        if not known and not self._with_deepspeed and not self.given:
            self._scale = self.loss_scale.value()
        shards = {}
        for index, param in enumerate(self.params):
            grad = param.grad
            if grad is None or not grad.numel():
                continue
            shard = known.get(index)
            if shard is None or shard.data is not grad:
                if grad.is_sparse:
                    raise UnsupportedError(
                        f"{self.engine.param_names[param]} has a sparse gradient, which the phases cannot "
                        "handle. Make it dense (sparse=False), or use engine.step()."
                    )
                shard = Shard(self._slots[index], grad, self.unit)
            shards[index] = shard
        return shards

    def _take(self) -> dict[int, Shard]:
        shards = self._held()
        self.given = set(shards)
        return shards

    def _resume(self, held: dict[int, Shard]) -> None:
        self.given = set(held)
        for shard in held.values():
            self._replicas.ready_for_another_reduction(shard, self.unit)
            dtype = self.params[shard.slot.index].grad_dtype or shard.data.dtype
            if shard.data.dtype != dtype:  # It has been unscaled.
                shard.data.data = shard.data.to(dtype)

    def _around_reduction(self, boundary: bool) -> AbstractContextManager[None]:
        # Stock reduces whatever requires a gradient now, and makes up zeros where there is none.
        flipped = []
        if boundary:
            flipped = [param for param in self.foreign_params if param.requires_grad]
            flipped += [
                param
                for index, param in enumerate(self.params)
                if param.requires_grad != (index in self.given)
            ]
        return requires_grad_flipped(flipped)

    def _clear(self) -> None:
        for param in self.params:
            param.grad = None


class PlainStore(GradStore):
    """A torch optimizer with no wrapper around it."""

    updates_in_place = True

    @property
    def inner_optimizer(self) -> Any:
        return self.optimizer

    def _find_masters(self) -> list[Master]:
        self._index([group["params"] for group in self.optimizer.param_groups])
        return self._master_each(self.params)

    def has_new_groups(self) -> bool:
        return sum(len(group["params"]) for group in self.optimizer.param_groups) > len(self.params)

    def threshold_in_stock_step(self) -> float:
        return float(self.engine.gradient_clipping())

    def applying(self, shards: dict[int, Shard]) -> AbstractContextManager[None]:
        unscale_in_place(shards.values())
        return nullcontext()
