"""The gradient of `DeepSpeedZeroOptimizer`: ZeRO-1 and ZeRO-2."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from deepspeed.runtime.zero.stage_1_and_2 import INITIAL_MICRO_STEP_ID, get_norm_dtype
from torch import Tensor

from dsdecouple.backend.buffers.base import GradientBuffer, State
from dsdecouple.backend.buffers.offload import OffloadBuffer
from dsdecouple.backend.masters.base import MasterWeights
from dsdecouple.backend.params import requires_grad_flipped
from dsdecouple.backend.reduction.zero12 import Zero12Reduction
from dsdecouple.backend.wrapper import Wrapper
from dsdecouple.requirements import require_in_code
from dsdecouple.shards import Master, Shard, Shards, rebase_all


class Zero12Buffer(GradientBuffer):
    """The gradient buffer of ZeRO-1 and ZeRO-2, whose reduced gradient is in `averaged_gradients`.

    To go on accumulating after a reduction, the shards are set aside, DeepSpeed starts from nothing,
    and the two are added at the next collection.
    """

    is_freed_in_stock_step = True
    uses = """
        _epilogue_ran_this_backward _release_ipg_buffers all_grad_tensors averaged_gradients
        extra_large_param_to_reduce finalize_gradient_accumulation_boundary ipg_buckets micro_step_id
        params_already_reduced previous_reduced_grads use_grad_accum_attribute
    """
    _reduction: Zero12Reduction

    def __init__(self, wrapper: Wrapper, masters: MasterWeights, reduction: Zero12Reduction) -> None:
        require_in_code(type(wrapper.optimizer).__module__, "_zero_padding>=0.19.7 flat_partition")
        super().__init__(wrapper, masters, reduction)
        self._set_aside: Shards = {}
        self._has_earlier = False
        """Some rank has set shards aside. Unlike whether this one has, that is the same on all."""

    @contextmanager
    def reducing(self) -> Iterator[None]:
        with super().reducing():
            yield
        if self._has_earlier and self._reduction.is_stage_2:
            # Adding at once keeps stock's order of summation, and its memory. It needs no collective.
            self.collect()

    def lend(self, master: Master) -> Tensor | None:
        flat = getattr(
            self._optimizer.averaged_gradients.get(self._masters.position_of[master]), "flat_partition", None
        )
        if not isinstance(flat, Tensor) or flat.dtype != master.tensor.dtype:
            return None
        rebase_all(self.shards_of(master))
        return flat

    def adopt(self, master: Master, gradient: Tensor) -> None:
        shards = self.shards_of(master)
        if all(shard.data.dtype == gradient.dtype for shard in shards):
            for shard in shards:
                shard.data, shard.factor = gradient.narrow(0, shard.slot.offset, shard.slot.numel), 1.0
            position = self._masters.position_of[master]
            self._optimizer.averaged_gradients[position] = _with_padding(master, gradient)
            self._optimizer.all_grad_tensors[position] = None

    def forget(self) -> None:
        self._set_aside, self._has_earlier = {}, False
        super().forget()

    def survives_stock_zero_grad(self, *, of_optimizer: bool) -> bool:
        if self._reduction.is_stage_2 or self.state in (State.REDUCED, State.COLLECTED):
            return True
        return bool(self._optimizer.use_grad_accum_attribute) and not of_optimizer

    def _resume(self, held: Shards) -> None:
        self._set_aside, self._has_earlier = held, self._shards is not None and bool(self.with_gradient)
        if self._shards is not None:
            self._reset()

    def _finish_reduction(self, *, unfinished: bool) -> None:
        if self._reduction.is_stage_2 and not unfinished and not self._reduction.holds_gradients:
            self._finalize()
        else:
            super()._finish_reduction(unfinished=unfinished)

    def _finalize(self) -> None:
        frozen_since = self.with_gradient.difference(self._wrapper.trainable())
        with requires_grad_flipped([self._wrapper.params[index] for index in frozen_since]):
            self._optimizer.finalize_gradient_accumulation_boundary()

    def _take(self) -> Shards:
        shards = self._as_shards(self._reduced_tensors)
        for index, earlier in self._set_aside.items():
            self._add(shards[index], earlier)
        self._set_aside, self._has_earlier = {}, False
        return shards

    def _reduced_tensors(self, master: Master) -> list[Tensor]:
        tensors = self._optimizer.averaged_gradients[self._masters.position_of[master]]
        return [tensor for tensor in tensors if not getattr(tensor, "_zero_padding", False)]

    def _add(self, shard: Shard, earlier: Shard) -> None:
        values = earlier.data if earlier.factor == shard.factor else earlier.read().div_(shard.factor)
        shard.data.add_(values.view_as(shard.data))

    def _stock_has_gradient(self) -> bool:
        return self._optimizer.micro_step_id != INITIAL_MICRO_STEP_ID or super()._stock_has_gradient()

    def _has_set_aside(self) -> bool:
        return bool(self._set_aside)

    def _clear(self) -> None:
        self._reset()

    def _reset(self) -> None:
        optimizer = self._optimizer
        # In place: each parameter's `_hp_mapping` refers to these dicts.
        for by_group in (optimizer.averaged_gradients, optimizer.all_grad_tensors):
            by_group.update(dict.fromkeys(by_group))
        type(optimizer).zero_grad(optimizer, set_to_none=True)
        for bucket in optimizer.ipg_buckets.values():
            bucket.clear()
        optimizer.extra_large_param_to_reduce.clear()
        optimizer.previous_reduced_grads.clear()
        optimizer.params_already_reduced = [False] * len(optimizer.params_already_reduced)
        optimizer._release_ipg_buffers()
        optimizer.micro_step_id = INITIAL_MICRO_STEP_ID
        optimizer._epilogue_ran_this_backward = False


def _with_padding(master: Master, flat: Tensor) -> list[Tensor]:
    """Cut a flat gradient into the list that DeepSpeed keeps, which has the padding in it too."""
    pieces, filled = [], 0
    for offset, numel in [*((slot.offset, slot.numel) for slot in master.slots), (flat.numel(), 0)]:
        if offset > filled:
            padding = flat[filled:offset]
            padding._zero_padding = True  # type: ignore[attr-defined]
            pieces.append(padding)
        if numel:
            pieces.append(flat.narrow(0, offset, numel))
        filled = offset + numel
    return pieces


class Zero12OffloadBuffer(OffloadBuffer, Zero12Buffer):
    """The gradient buffer of ZeRO-1 and ZeRO-2 with optimizer offload."""

    uses = """
        _offload_accumulated_param_ids _offload_partition_only_param_ids>=0.20.2 accumulated_grads_in_cpu
        _offload_unpublished_param_ids>=0.20.2 gradient_accumulation_dtype local_overflow reset_cpu_buffers
    """

    @property
    def _reuses_old_gradients(self) -> bool:
        """Whether DeepSpeed takes what its host buffers held last window for a part of this one, as 0.19."""
        return isinstance(self._optimizer.accumulated_grads_in_cpu, dict)

    def note_written(self, shard: Shard) -> None:
        norm = shard.data.to(get_norm_dtype()).norm(2)
        self._optimizer.norm_for_param_grads[self._param_id(shard.slot.index)] = norm

    def _resume(self, held: Shards) -> None:
        super()._resume({index: Shard(old.slot, old.data.clone(), old.factor) for index, old in held.items()})
        if self._reuses_old_gradients:
            buffers: list[Any] = [master.tensor.grad for master in self._masters]
            for buffer in [*buffers, *self._optimizer.accumulated_grads_in_cpu.values()]:
                buffer.zero_()

    @contextmanager
    def _in_epilogue(self, boundary: bool) -> Iterator[None]:
        with super()._in_epilogue(boundary):
            yield
        is_due = self._reuses_old_gradients and boundary and self._reduction.is_stage_2
        if is_due and self.with_gradient - self._reduction.arrived:
            self._finalize()

    def _add(self, shard: Shard, earlier: Shard) -> None:
        super()._add(shard, earlier)
        # Stock sums in the accumulation dtype, and a stock loop is to keep its bits.
        shard.data.copy_(shard.data.to(self._optimizer.gradient_accumulation_dtype))

    def _publish(self) -> None:
        norms: dict[int, Tensor] = {}
        self._optimizer.norm_for_param_grads = norms
        for shard in self._held().values():
            self.note_written(shard)
        self._optimizer.local_overflow = not all(norm.isfinite() for norm in norms.values())

    def _clear(self) -> None:
        if self.state.is_deepspeeds or self._shards is not None:
            self._reset()

    def _reset(self) -> None:
        super()._reset()
        self._optimizer.reset_cpu_buffers()
        self._optimizer._offload_accumulated_param_ids.clear()
        for name in ("_offload_partition_only_param_ids", "_offload_unpublished_param_ids"):
            getattr(self._optimizer, name, set()).clear()
