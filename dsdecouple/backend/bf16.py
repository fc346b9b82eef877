"""`BF16_Optimizer` (ZeRO-1 in bf16 with fp32 accumulation): every rank sums the whole gradient in fp32."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import deepspeed.comm as dist
from deepspeed import DeepSpeedEngine
from torch import Tensor

from dsdecouple.backend.replicated import ReplicaGroups, comparing_usage
from dsdecouple.backend.zero import FlatGroupStore
from dsdecouple.errors import PhaseOrderError, listing
from dsdecouple.overrides import do_nothing, overridden
from dsdecouple.requirements import is_before, require_in_code
from dsdecouple.shards import Master, Shard, Shards, Slot, rebase_all


class BF16Store(FlatGroupStore):
    uses = """
        _update_storage_to_flattened_tensor bf16_groups bf16_groups_flat clear_hp_grads clear_lp_grads
        clip_grad fp32_groups_flat_partition fp32_groups_gradients fp32_groups_has_gradients
        get_grads_for_norm has_moe_layers update_hp_grads
    """

    def __init__(self, engine: DeepSpeedEngine) -> None:
        require_in_code(type(engine.optimizer).__module__, "all_gather_dp_groups get_global_norm_of_tensors")
        super().__init__(engine)
        optimizer = self.optimizer
        self.masters = []
        for position, indices in enumerate(self._index(optimizer.bf16_groups)):
            group = optimizer.real_dp_process_group[position]
            master = Master(optimizer.fp32_groups_flat_partition[position], indices, position, group)
            size = master.tensor.numel()
            offset = -size * dist.get_rank(group)
            for index in indices:
                first, last = max(offset, 0), min(offset + self.params[index].numel(), size)
                if first < last:
                    master.slots.append(Slot(index, first - offset, last - first, first))
                offset += self.params[index].numel()
            self.masters.append(master)
        self._full_slots = [Slot(index, 0, param.numel(), 0) for index, param in enumerate(self.params)]
        self._replicas = ReplicaGroups(engine, self.params)
        self.placements = self._replicas.placements
        self._staged: dict[int, int] = {}
        """The version of each bf16 `.grad` that a stock loop's last backward has left."""

    def lost_edit(self) -> str | None:
        versions = self._staged_versions() if self._staged and self.has_gradient() else {}
        edited = [index for index, version in versions.items() if self._staged.get(index, version) != version]
        if not edited:
            return None
        return (
            f"The gradient of {listing(self.names_of(edited))} was set or edited in a bf16 copy that "
            "DeepSpeed does not train with. Use engine.set_grad(), or call engine.start_phases() before the "
            "first backward and use safe_set_full_grad()."
        )

    def start_phases(self) -> None:
        if message := self.lost_edit():
            raise PhaseOrderError(message)
        if self._staged and not self.is_open:
            self._drop_staged()
        super().start_phases()

    def open(self) -> None:
        if not self.is_open:
            self._drop_staged()
        super().open()

    def close(self) -> None:
        super().close()
        if self.in_phases:
            self._drop_staged()
        else:
            self._staged = self._staged_versions()

    def _staged_versions(self) -> dict[int, int]:
        return {at: param.grad._version for at, param in enumerate(self.params) if param.grad is not None}

    def _drop_staged(self) -> None:
        """These are in the fp32 sum already, and DeepSpeed's accessors would go to them instead of it."""
        self.optimizer.clear_lp_grads(set_to_none=True)
        self._staged = {}

    def _sums(self) -> list[Tensor]:
        return [gradient for group in self.optimizer.fp32_groups_gradients for gradient in group]

    def reading(self, param: Any) -> AbstractContextManager[None]:
        """Before 0.19.8, `safe_get_full_grad` adds up whole gradients, and past rank 0 the wrong ones."""
        if (mapping := param._hp_mapping) is None or not is_before("0.19.8"):
            return nullcontext()
        whole, own = self._sums()[self.index_of[id(param)]], mapping.lp_fragment_address
        return overridden(mapping, get_lp_grad_fragment=lambda _: whole.narrow(0, own.start, own.numel))

    def reattach_weights(self) -> None:
        # The other wrappers do this in their step.
        for params, flat in zip(self.optimizer.bf16_groups, self.optimizer.bf16_groups_flat, strict=True):
            self.optimizer._update_storage_to_flattened_tensor(params, flat)

    def before_prologue(self) -> None:
        # The prologue erases what a backward has left in `.grad` without going through the engine.
        self.optimizer.update_hp_grads()

    @contextmanager
    def applying(self, shards: Shards) -> Iterator[None]:
        rebase_all(shards.values())
        with (
            overridden(
                self.optimizer,
                get_grads_for_norm=lambda: ([], {}),
                has_moe_layers=False,
                clip_grad=0.0,
                clear_hp_grads=do_nothing,
            ),
            overridden(  # Before 0.19.8, DeepSpeed asserts that the norm is above 0.
                sys.modules[type(self.optimizer).__module__], get_global_norm_of_tensors=lambda **_: 1.0
            ),
            self._exchanging_weights(self.optimizer.bf16_groups_flat),
        ):
            yield

    def aligned(self, shards: Shards) -> Shards:
        return {
            slot.index: Shard(slot, whole.data.reshape(-1).narrow(0, slot.start, slot.numel), whole.factor)
            for master in self.masters
            for slot in master.slots
            if (whole := shards.get(slot.index)) is not None
        }

    def write_weights(self) -> None:
        with self._exchanging_weights(self.optimizer.bf16_groups_flat):
            self.optimizer.update_lp_params()

    def _resume(self, held: Shards) -> None:
        self._replicas.ready_for_another_reduction(held.values(), self.inverse_scale)

    def _around_reduction(self, boundary: bool) -> AbstractContextManager[None]:
        return comparing_usage(self) if boundary else nullcontext()

    def _close_late(self, *, unfinished: bool) -> None:
        if unfinished:
            self.optimizer.update_hp_grads()
        super()._close_late(unfinished=unfinished)

    def _take(self) -> Shards:
        self._drop_staged()
        sums = self._sums()
        return {
            index: Shard(self._full_slots[index], sums[index], self.inverse_scale)
            for index in sorted(self.with_gradient)
        }

    def _publish(self) -> None:
        for flags, master in zip(self.optimizer.fp32_groups_has_gradients, self.masters, strict=True):
            flags[:] = [
                flag or at in self.with_gradient for flag, at in zip(flags, master.indices, strict=True)
            ]

    def _stock_has_gradient(self) -> bool:
        return any(map(any, self.optimizer.fp32_groups_has_gradients))

    def _clear(self) -> None:
        self._drop_staged()
        if self.with_gradient or self._deepspeed_owns:
            self.optimizer.clear_hp_grads()
