"""What the buffers have in common under optimizer offload, on ZeRO 1 to 3."""

from collections.abc import Sequence

from deepspeed.accelerator import get_accelerator
from torch import Tensor

from dsdecouple.backend.buffers.base import GradientBuffer
from dsdecouple.shards import Master, Shards, rebase_all


class OffloadBuffer(GradientBuffer):
    """A buffer whose reduced gradient is on the host, in the masters' own `.grad`."""

    uses = "get_param_id norm_for_param_grads"

    def of(self, batch: Sequence[Master]) -> list[Tensor]:
        rebase_all(shard for master in batch for shard in master.shards_among(self._collected()))
        return [master.tensor.grad for master in batch if master.tensor.grad is not None]

    def lend(self, master: Master) -> Tensor | None:
        return self.of([master])[0]

    def _reduced_tensors(self, master: Master) -> list[Tensor]:
        assert master.tensor.grad is not None
        return master.views_of(master.tensor.grad)

    def _take(self) -> Shards:
        get_accelerator().synchronize()  # The copies to the host don't block.
        adds_earlier = self._has_set_aside()
        shards = super()._take()  # type: ignore[safe-super]
        # DeepSpeed takes each shard's norm before it copies it to the host, which saves a pass there.
        for index, shard in () if adds_earlier else shards.items():
            shard.data_norm = self._optimizer.norm_for_param_grads.get(self._param_id(index))
        return shards

    def _param_id(self, index: int) -> int:
        return int(self._optimizer.get_param_id(self._wrapper.params[index]))
