"""`BF16_Optimizer` (ZeRO-1 in bf16 with fp32 accumulation): every rank sums the whole gradient in fp32."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from dsdecouple.backend.buffers.replicated import ReplicatedBuffer
from dsdecouple.backend.masters.base import MasterWeights
from dsdecouple.backend.params import native_grads
from dsdecouple.backend.reduction.replicated import AllReduce
from dsdecouple.backend.wrapper import Wrapper
from dsdecouple.errors import PhaseOrderError, listing
from dsdecouple.overrides import overridden
from dsdecouple.requirements import is_before
from dsdecouple.shards import Master, Shard, Shards, Slot, rebase_all


class BF16Buffer(ReplicatedBuffer):
    """The fp32 sums in `fp32_groups_gradients`. A bf16 `.grad` only stages what is added to them."""

    uses = """
        clear_hp_grads clear_lp_grads fp32_groups_gradient_flat_partition fp32_groups_gradients
        fp32_groups_has_gradients update_hp_grads
    """

    def __init__(self, wrapper: Wrapper, masters: MasterWeights, reduction: AllReduce) -> None:
        super().__init__(wrapper, masters, reduction)
        self._whole_slots = [Slot(index, 0, param.numel(), 0) for index, param in enumerate(wrapper.params)]
        self._staged: dict[int, int] = {}
        """The version of each bf16 `.grad` that a stock loop's last backward has left."""

    def open(self) -> None:
        if not self.is_open:
            self._drop_staged()
        super().open()

    def before_prologue(self) -> None:
        # The prologue erases what a backward has left in `.grad` without going through the engine.
        self._optimizer.update_hp_grads()

    def close(self) -> None:
        super().close()
        if self._wrapper.mode.is_driven:
            self._drop_staged()
        else:
            self._staged = self._staged_versions()

    def reading(self, param: Any) -> AbstractContextManager[None]:
        # Before 0.19.8, `safe_get_full_grad` adds up whole gradients, and past rank 0 the wrong ones.
        if (mapping := param._hp_mapping) is None or not is_before("0.19.8"):
            return nullcontext()
        whole, own = self._sums()[self._wrapper.index_of[id(param)]], mapping.lp_fragment_address
        return overridden(mapping, get_lp_grad_fragment=lambda _: whole.narrow(0, own.start, own.numel))

    def aligned(self) -> Shards:
        return {shard.slot.index: shard for master in self._masters for shard in self.shards_of(master)}

    def shards_of(self, master: Master) -> list[Shard]:
        wholes = self._collected()
        return [
            Shard(slot, whole.data.reshape(-1).narrow(0, slot.start, slot.numel), whole.factor)
            for slot in master.slots
            if (whole := wholes.get(slot.index)) is not None
        ]

    def lend(self, master: Master) -> Tensor | None:
        partition: Tensor = self._optimizer.fp32_groups_gradient_flat_partition[
            self._masters.position_of[master]
        ]
        if partition.dtype != master.tensor.dtype:
            return None
        # Not only this rank's part: the ranks' copies are to keep the same bits.
        rebase_all(self._collected()[index] for index in master.indices)
        return partition

    def require_can_drive(self) -> None:
        if message := self.lost_edit():
            raise PhaseOrderError(message)

    def start_driving(self) -> None:
        if self._staged and not self.is_open:
            self._drop_staged()

    def lost_edit(self) -> str | None:
        versions = self._staged_versions() if self._staged and self.has_gradient() else {}
        edited = [index for index, version in versions.items() if self._staged.get(index, version) != version]
        if not edited:
            return None
        return (
            f"The gradient of {listing(self._wrapper.names_of(edited))} was set or edited in a bf16 copy "
            "that DeepSpeed does not train with. Use engine.set_grad(), or call engine.start_phases() before "
            "the first backward and use safe_set_full_grad()."
        )

    @native_grads
    def _staged_versions(self) -> dict[int, int]:
        params = self._wrapper.params
        return {at: param.grad._version for at, param in enumerate(params) if param.grad is not None}

    @native_grads
    def _drop_staged(self) -> None:
        # These are in the fp32 sum already, and DeepSpeed's accessors would go to them instead of it.
        self._optimizer.clear_lp_grads(set_to_none=True)
        self._staged = {}

    def _sums(self) -> list[Tensor]:
        return [gradient for group in self._optimizer.fp32_groups_gradients for gradient in group]

    def _resume(self, held: Shards) -> None:
        self._reduction.ready_for_another(held.values())

    def _in_epilogue(self, boundary: bool) -> AbstractContextManager[None]:
        return self._comparing_usage() if boundary else nullcontext()

    def _finish_reduction(self, *, unfinished: bool) -> None:
        if unfinished:
            self._optimizer.update_hp_grads()
        super()._finish_reduction(unfinished=unfinished)

    def _take(self) -> Shards:
        self._drop_staged()
        sums = self._sums()
        return {
            index: Shard(self._whole_slots[index], sums[index], self.inverse_scale)
            for index in sorted(self.with_gradient)
        }

    def _publish(self) -> None:
        for flags, master in zip(self._optimizer.fp32_groups_has_gradients, self._masters, strict=True):
            flags[:] = [
                flag or at in self.with_gradient for flag, at in zip(flags, master.indices, strict=True)
            ]

    def _stock_has_gradient(self) -> bool:
        return any(map(any, self._optimizer.fp32_groups_has_gradients))

    def _clear(self) -> None:
        self._drop_staged()
        if self.with_gradient or self.state.is_deepspeeds:
            self._optimizer.clear_hp_grads()
