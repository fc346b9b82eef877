"""`BF16_Optimizer` (ZeRO-1 in bf16 with fp32 accumulation): every rank sums the whole gradient in fp32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import deepspeed.comm as dist
import torch
from deepspeed import DeepSpeedEngine

from dsdecouple.gradients.exchange import exchanging_in_place
from dsdecouple.gradients.replicas import Replicas
from dsdecouple.gradients.shards import Master, Shard, Slot
from dsdecouple.gradients.store import Store, unscale_in_place
from dsdecouple.overrides import do_nothing, overridden


class BF16Store(Store):
    def __init__(self, engine: DeepSpeedEngine) -> None:
        super().__init__(engine)
        optimizer = self.optimizer
        self.masters = []
        for position, indices in enumerate(self._index(optimizer.bf16_groups)):
            master = Master(optimizer.fp32_groups_flat_partition[position], indices)
            size = master.tensor.numel()
            offset = -size * dist.get_rank(optimizer.real_dp_process_group[position])
            for index in indices:
                first, last = max(offset, 0), min(offset + self.params[index].numel(), size)
                if first < last:
                    master.slots.append(Slot(index, first - offset, last - first, first))
                offset += self.params[index].numel()
            self.masters.append(master)
        self._whole = [Slot(index, 0, param.numel(), 0) for index, param in enumerate(self.params)]
        self._replicas = Replicas(engine, self.params)
        self.placements = self._replicas.placements

    def open(self) -> None:
        if not self.is_open:
            # The last backward's bf16 gradients are in the fp32 sum already.
            self.optimizer.clear_lp_grads(set_to_none=True)
        super().open()

    def reattach_weights(self) -> None:
        # The other wrappers do this in their step.
        for params, flat in zip(self.optimizer.bf16_groups, self.optimizer.bf16_groups_flat, strict=True):
            self.optimizer._update_storage_to_flattened_tensor(params, flat)

    def before_prologue(self) -> None:
        # The prologue erases what a backward has left in `.grad` without going through the engine.
        self.optimizer.update_hp_grads()

    def survives_stock_zero_grad(self, *, of_optimizer: bool) -> bool:
        return not of_optimizer

    @contextmanager
    def applying(self, shards: dict[int, Shard]) -> Iterator[None]:
        unscale_in_place(shards.values())
        with (
            overridden(
                self.optimizer,
                get_grads_for_norm=lambda: ([torch.zeros(1, device=self.engine.device)], {}),
                has_moe_layers=False,
                clip_grad=0.0,
                clear_hp_grads=do_nothing,
            ),
            exchanging_in_place(self.optimizer, self.optimizer.bf16_groups_flat),
        ):
            yield

    def _resume(self, held: dict[int, Shard]) -> None:
        for shard in held.values():
            self._replicas.ready_for_another_reduction(shard, self.unit)

    def _around_reduction(self, boundary: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def _close_late(self, *, unfinished: bool) -> None:
        if unfinished:
            self.optimizer.update_hp_grads()
        super()._close_late(unfinished=unfinished)

    def _take(self) -> dict[int, Shard]:
        # DeepSpeed's setters would write to `.grad`, which no longer counts.
        self.optimizer.clear_lp_grads(set_to_none=True)
        sums = [gradient for group in self.optimizer.fp32_groups_gradients for gradient in group]
        return {index: Shard(self._whole[index], sums[index], self.unit) for index in sorted(self.given)}

    def _publish(self) -> None:
        for flags, master in zip(self.optimizer.fp32_groups_has_gradients, self.masters, strict=True):
            flags[:] = [
                flag or index in self.given for flag, index in zip(flags, master.indices, strict=True)
            ]

    def _clear(self) -> None:
        self.optimizer.clear_lp_grads(set_to_none=True)
        if self.given or self._with_deepspeed:
            self.optimizer.clear_hp_grads()
