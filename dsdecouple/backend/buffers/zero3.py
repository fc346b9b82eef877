"""The gradient of ZeRO-3."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from deepspeed.accelerator import get_accelerator
from torch import Tensor

from dsdecouple.backend.buffers.base import GradientBuffer
from dsdecouple.backend.buffers.offload import OffloadBuffer
from dsdecouple.backend.masters.base import MasterWeights
from dsdecouple.backend.reduction.zero3 import Zero3Reduction
from dsdecouple.backend.wrapper import Wrapper
from dsdecouple.overrides import do_nothing
from dsdecouple.shards import Master, Shard, Shards, Slot, rebase_all


class Zero3Buffer(GradientBuffer):
    """ZeRO-3's gradient buffer, which outlives the window. Each backward adds its reduced gradients."""

    is_freed_in_stock_step = True
    _restarts_after_boundary = False
    uses = """
        _DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition _offload_boundary_param_ids
        averaged_gradients finalize_gradient_accumulation_boundary ipg_buckets micro_step_id reset_cpu_buffers
        reduce_and_partition_stream
    """
    _reduction: Zero3Reduction

    def __init__(self, wrapper: Wrapper, masters: MasterWeights, reduction: Zero3Reduction) -> None:
        super().__init__(wrapper, masters, reduction)
        self._ds_ids = [param.ds_id for param in wrapper.params]  # type: ignore[attr-defined]

    def open(self) -> None:
        if not self.is_open:
            super().open()
            # DeepSpeed 0.19 overwrites the buffer while this is 0, and only a forward advances it.
            self._optimizer.micro_step_id = int(bool(self._written))

    def shards_of(self, master: Master) -> list[Shard]:
        own = super().shards_of(master)
        is_uniform = len(own) == len(master.slots) and len({shard.factor for shard in own}) == 1
        if is_uniform and (run := self._run_of(master)) is not None:  # One copy then takes them all.
            return [Shard(Slot(own[0].slot.index, 0, run.numel(), 0), run, own[0].factor)]
        return own

    def lend(self, master: Master) -> Tensor | None:
        if self._sum_of(master.indices[0]).dtype != master.tensor.dtype:
            return None
        if (run := self._run_of(master)) is not None:
            rebase_all(master.shards_among(self._collected()))
        return run

    def forget(self) -> None:
        self._written.clear()
        self._reduction.forget_leaves()
        super().forget()

    @property
    def _written(self) -> set[int]:
        """The `ds_id`s whose part of the buffer belongs to this window."""
        written: set[int] = self._optimizer._offload_boundary_param_ids
        return written

    def _sum_of(self, index: int) -> Tensor:
        """One parameter's part of the buffer, with its padding."""
        sums = self._optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        padded: Tensor = sums[self._ds_ids[index]]
        return padded

    def _run_of(self, master: Master) -> Tensor | None:
        """The part of the buffer that is laid out as this master tensor is, if there is one."""
        sums = [self._sum_of(index) for index in master.indices]
        first = sums[0]
        adjacent = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in itertools.pairwise(sums))
        if not adjacent or first.device != master.tensor.device:
            return None
        return first.as_strided((master.tensor.numel(),), (1,))

    def _resume(self, held: Shards) -> None:
        self._written.clear()
        self._restore(held)
        self._written.update(self._ds_ids[index] for index in held)
        if held:
            self._zero_unwritten()

    def _restore(self, held: Shards) -> None:
        rebase_all(held.values(), self.inverse_scale)

    def _zero_unwritten(self) -> None:
        written, own = self._written, self._masters.slot_of
        if len(written) < len(own):
            for index in own:
                if self._ds_ids[index] not in written:
                    self._sum_of(index).zero_()
                    written.add(self._ds_ids[index])

    @contextmanager
    def _in_epilogue(self, boundary: bool) -> Iterator[None]:
        with super()._in_epilogue(boundary):
            yield
        self._zero_unwritten()

    def _finish_reduction(self, *, unfinished: bool) -> None:
        if (stream := self._optimizer.reduce_and_partition_stream) is not None:
            # DeepSpeed waits only when a gradient arrives, and would write zeros under a read.
            stream.wait_stream(get_accelerator().current_stream())
        if unfinished:
            super()._finish_reduction(unfinished=unfinished)
        else:
            self._optimizer.finalize_gradient_accumulation_boundary()

    def _take(self) -> Shards:
        return self._as_shards(self._reduced_tensors)

    def _reduced_tensors(self, master: Master) -> list[Tensor]:
        sums = (self._sum_of(slot.index) for slot in master.slots)
        return [
            padded if padded.numel() == slot.numel else padded[: slot.numel]
            for slot, padded in zip(master.slots, sums, strict=True)
        ]

    def _publish(self) -> None:
        self._written.update(self._ds_ids[index] for index in self._masters.slot_of)
        for position, master in enumerate(self._masters):
            self._optimizer.averaged_gradients[position] = [self._sum_of(index) for index in master.indices]

    def _stock_has_gradient(self) -> bool:
        return bool(self._written) or super()._stock_has_gradient()

    def _clear(self) -> None:
        optimizer = self._optimizer
        for param in self._wrapper.params:  # Its own zero_grad() fails on a CPU if there is one left.
            param.grad = None
        type(optimizer).zero_grad(optimizer, set_to_none=True)
        optimizer.reset_cpu_buffers()
        for bucket in optimizer.ipg_buckets.values():
            bucket.clear_params()


class Zero3OffloadBuffer(OffloadBuffer, Zero3Buffer):
    """ZeRO-3's gradient buffer with optimizer offload, which is copied to the host at a boundary."""

    uses = """
        _apply_all_deferred_grad_scales>=0.20.2 _constant_buffered_norm2 _offload_copied_param_ids>=0.20.2
        _offload_grad_set_param_ids>=0.20.2
    """

    def note_written(self, shard: Shard) -> None:
        norm = self._optimizer._constant_buffered_norm2(shard.data)
        self._optimizer.norm_for_param_grads[self._param_id(shard.slot.index)] = norm

    def _run_of(self, master: Master) -> Tensor | None:
        return master.tensor.grad

    def _restore(self, held: Shards) -> None:
        super()._restore(held)
        for index, shard in held.items():
            self._sum_of(index)[: shard.slot.numel].copy_(shard.data)

    def _resume(self, held: Shards) -> None:
        for name in ("_offload_copied_param_ids", "_offload_grad_set_param_ids"):
            getattr(self._optimizer, name, set()).clear()
        super()._resume(held)

    @contextmanager
    def _in_epilogue(self, boundary: bool) -> Iterator[None]:
        with super()._in_epilogue(boundary):
            yield
        # DeepSpeed 0.19 copies only what this backward has reached.
        copies_the_rest = hasattr(self._optimizer, "_offload_copied_param_ids")
        if boundary and not copies_the_rest and len(self._reduction.arrived) < len(self._wrapper.params):
            self._optimizer.finalize_gradient_accumulation_boundary()

    def _take(self) -> Shards:
        shards = super()._take()
        # A stock step leaves this for later, and would by then scale what the loop has written.
        getattr(self._optimizer, "_apply_all_deferred_grad_scales", do_nothing)()
        return shards

    def _publish(self) -> None:
        self._written.update(self._ds_ids[index] for index in self._masters.slot_of)
        getattr(self._optimizer, "_offload_copied_param_ids", set[int]()).update(self._written)
        for shard in self._held().values():
            self.note_written(shard)
