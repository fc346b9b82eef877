"""`DeepSpeedZeroOptimizer`: ZeRO-1 and ZeRO-2."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import deepspeed.comm as dist
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero import stage_1_and_2
from deepspeed.runtime.zero.stage_1_and_2 import INITIAL_MICRO_STEP_ID, get_norm_dtype
from torch import Tensor

from dsdecouple.backend.params import requires_grad_flipped
from dsdecouple.backend.zero import FlatGroupStore, offloaded_gradients
from dsdecouple.backend.zero12_buckets import OrderedBuckets
from dsdecouple.errors import PhaseOrderError
from dsdecouple.overrides import Stock, added, do_nothing, intercept, overridden, while_alive
from dsdecouple.requirements import is_before, require_in_code
from dsdecouple.shards import Master, Placement, Shard, Shards, Slot, rebase_all


class Zero12Store(FlatGroupStore):
    """Reduced gradients are in `averaged_gradients`.

    To go on accumulating after a reduction, the shards are set aside, DeepSpeed starts from nothing,
    and the two are added at the next collection.
    """

    frees_gradient_in_step = True
    uses = """
        _epilogue_ran_this_backward _get_preflattened_grad_partition _global_grad_norm _release_ipg_buffers
        _get_flat_partition_unpadded>=0.20.2 _update_model_bit16_weights get_flat_partition
        _fill_param_grad_accum_attribute gradient_accumulation_dtype process_gradients reduce_bucket_size
        reduce_independent_p_g_buckets_and_remove_grads reduce_ipg_grads
        overlapping_partition_gradients_reduce_epilogue
        all_grad_tensors averaged_gradients bit16_groups bit16_groups_flat
        check_grad_overflow extra_large_param_to_reduce get_gradient_for_reduction scaled_global_norm
        finalize_gradient_accumulation_boundary get_param_id grad_partition_insertion_offset grad_start_offset
        ipg_buckets master_weights_and_grads_dtype micro_step_id offloaded_states overlap_comm
        params_already_reduced params_in_partition partition_gradients partition_size previous_reduced_grads
        reduce_ready_partitions_and_remove_grads reset_cpu_buffers setup_buckets
        single_partition_of_fp32_groups unscale_and_clip_grads use_grad_accum_attribute
    """

    def __init__(self, engine: DeepSpeedEngine) -> None:
        optimizer = engine.optimizer
        require_in_code(
            type(optimizer).__module__,
            "_zero_padding>=0.19.7 all_gather_dp_groups ds_grad_is_ready flat_partition",
        )
        super().__init__(engine)
        self._set_aside: Shards = {}
        self._is_stage_2 = bool(optimizer.partition_gradients)
        self.masters, self.placements = [], []
        for position, indices in enumerate(self._index(optimizer.bit16_groups)):
            group = optimizer.real_dp_process_group[position]
            rank = dist.get_rank(group)
            master = Master(optimizer.single_partition_of_fp32_groups[position], indices, position, group)
            for param in optimizer.params_in_partition[position]:
                param_id = optimizer.get_param_id(param)
                start = int(optimizer.grad_start_offset[position][rank][param_id])
                offset = int(optimizer.grad_partition_insertion_offset[position][rank][param_id])
                numel = min(param.numel() - start, int(optimizer.partition_size[position]) - offset)
                master.slots.append(Slot(self.index_of[id(param)], start, numel, offset))
            self.masters.append(master)
            self.placements += [Placement(group)] * len(indices)
        if self._is_stage_2 or optimizer.overlap_comm:
            self.bucketed_on_arrival = range(len(self.params))

    def watch(self) -> None:
        super().watch()
        optimizer = self.optimizer
        if is_before("0.19.7") and not self._taken_for_muon():
            handler = while_alive(optimizer, _past_the_state)
            self.cleanup.callback(intercept(optimizer, "get_flat_partition", handler))
        if is_before("0.19.8"):
            self.cleanup.callback(intercept(optimizer, "buffered_reduce_fallback", _reduce_on_any_device))
        if self.in_phases:
            self._watch_phases()

    def start_phases(self) -> None:
        if self.in_phases:
            return
        if self._taken_for_muon() and self.has_gradient():
            raise PhaseOrderError(
                "ZeRO has taken this optimizer for its own Muon, because of its name and the parameters' "
                "use_muon, and has altered the gradient. Call engine.start_phases() before the first "
                "backward."
            )
        if self.engine.seq_dp_world_size > 1:
            self.buckets = OrderedBuckets(self)
            if self._deepspeed_owns and not (self._reduced or self._is_stage_2):
                self.buckets.unreduced = self.with_gradient - self.arrived
        self._watch_phases()
        super().start_phases()

    def _watch_phases(self) -> None:
        if tagged := self._taken_for_muon():
            for name in {"get_flat_partition", "_get_flat_partition_unpadded"}.intersection(
                dir(self.optimizer)
            ):
                self.cleanup.callback(intercept(self.optimizer, name, partial(_untagged, tagged)))
        if (buckets := self.buckets) is not None and self.bucketed_on_arrival:
            handler = while_alive(buckets, OrderedBuckets.after_accumulation)
            self.cleanup.callback(intercept(self.optimizer, "process_gradients", handler))

    def streaming_buckets(self) -> OrderedBuckets | None:
        buckets, engine = self.buckets, self.engine
        if buckets is None or buckets.stream is not None or not self.bucketed_on_arrival:
            return None
        reduces = self._is_stage_2 or engine.is_gradient_accumulation_boundary()
        return buckets if reduces and not engine.inside_no_sync_ctxt else None

    def before_accumulation(self, index: int, grad: Tensor | None) -> None:
        if self.buckets is None:
            if self.in_phases and self.engine.inside_no_sync_ctxt:
                self._tell_boundary(False)  # Or `overlap_comm` fills buckets that no epilogue empties.
            super().before_accumulation(index, grad)
        elif self.bucketed_on_arrival:
            self.buckets.before_accumulation(index)

    def flags(self) -> list[float]:
        return super().flags() + ([] if self.buckets is None else self.buckets.flags())

    def hear(self, flags: Sequence[float]) -> bool:
        late = set() if self.buckets is None else self.buckets.hear(flags[self._layout.size + 1 :])
        super().hear(flags)
        if late:
            self.open()
            self.expect(late)
            self.usage.decide(late)
            self.collect()
        return bool(late)

    def _taken_for_muon(self) -> list[Tensor]:
        """ZeRO goes by the optimizer's name and this attribute, and puts its own update in their gradient."""
        is_named_so = "muon" in type(self.inner_optimizer).__name__.lower()
        return [param for param in self.params if is_named_so and getattr(param, "use_muon", False)]

    def write_weights(self) -> None:
        with self._exchanging_weights(self.optimizer.bit16_groups_flat):
            self.optimizer.update_lp_params()
        for position in range(len(self.masters)):
            self.optimizer._update_model_bit16_weights(position)

    @contextmanager
    def reducing(self) -> Iterator[None]:
        with super().reducing():
            yield
        if self._set_aside and self._is_stage_2:
            # Adding at once keeps stock's order of summation, and its memory. It needs no collective.
            self.collect()

    def forget(self) -> None:
        self._set_aside = {}
        super().forget()

    def survives_stock_zero_grad(self, *, of_optimizer: bool) -> bool:
        if self._is_stage_2 or (self._reduced and not self._closed_late):
            return True
        return bool(self.optimizer.use_grad_accum_attribute) and not of_optimizer

    @contextmanager
    def applying(self, shards: Shards) -> Iterator[None]:
        optimizer = self.optimizer
        # Gradients in the masters' dtype move into the flat buffer, so that they are not held twice.
        adopt = all(shard.data.dtype == optimizer.master_weights_and_grads_dtype for shard in shards.values())
        kept = dict(optimizer.averaged_gradients)

        def flat_gradient(position: int) -> Tensor:
            master = self.masters[position]
            flat: Tensor | None = getattr(optimizer.averaged_gradients.get(position), "flat_partition", None)
            if flat is not None and adopt:
                rebase_all(master.shards_among(shards))
                return flat
            [flat] = gradients_of({master: master.shards_among(shards)})
            if adopt and flat.is_contiguous():  # A device's stand-in for it holds no memory.
                for shard in master.shards_among(shards):
                    shard.data, shard.factor = flat.narrow(0, shard.slot.offset, shard.slot.numel), 1.0
                kept[position] = _with_padding(master, flat)
            return flat

        with (
            self._lean_step(),
            self._master_gradients() as gradients_of,
            overridden(optimizer, _get_preflattened_grad_partition=flat_gradient),
        ):
            yield
        optimizer.averaged_gradients.update(kept)

    @contextmanager
    def _lean_step(self) -> Iterator[None]:
        with (
            overridden(
                self.optimizer,
                check_grad_overflow=False,
                scaled_global_norm=lambda: torch.zeros((), device="cpu"),
                unscale_and_clip_grads=do_nothing,
                reset_cpu_buffers=do_nothing,
            ),
            self._exchanging_weights(self.optimizer.bit16_groups_flat),
        ):
            yield

    def _resume(self, held: Shards) -> None:
        self._set_aside = held
        if self._shards is not None:
            self._reset()

    @contextmanager
    def _around_reduction(self, boundary: bool) -> Iterator[None]:
        optimizer = self.optimizer
        if not (boundary or self._is_stage_2):
            yield
            return
        optimizer.setup_buckets()  # DeepSpeed leaves this to the first gradient, and there may be none.
        if self.buckets is None:
            with nullcontext() if self._is_stage_2 else self._with_earlier_gradients():
                yield
            return
        self.buckets.finish()
        optimizer.setup_buckets()
        with overridden(optimizer, reduce_ready_partitions_and_remove_grads=do_nothing):
            yield

    def _with_earlier_gradients(self) -> AbstractContextManager[None]:
        """ZeRO-1 reduces the gradients that exist, and with `overlap_comm` only the last backward's."""
        optimizer = self.optimizer
        stock = optimizer.overlapping_partition_gradients_reduce_epilogue
        for _, index in self._unbucketed():
            self._note_reduced(index)

        def epilogue() -> None:  # No earlier: the end of coalesce_grad_reduction() buckets them itself.
            for position, index in self._unbucketed() if optimizer.overlap_comm else ():
                optimizer.reduce_ready_partitions_and_remove_grads(self.params[index], position)
            stock()

        return overridden(optimizer, overlapping_partition_gradients_reduce_epilogue=epilogue)

    def _unbucketed(self) -> Iterator[tuple[int, int]]:
        """The group and the index of each parameter with a gradient that no bucket has taken."""
        optimizer = self.optimizer
        waiting = {entry[2] for bucket in optimizer.ipg_buckets.values() for entry in bucket.params}
        for position, master in enumerate(self.masters):
            for index in master.indices:
                param = self.params[index]
                param_id = optimizer.get_param_id(param)
                taken = param_id in waiting or optimizer.params_already_reduced[param_id]
                if not taken and optimizer.get_gradient_for_reduction(param) is not None:
                    yield position, index

    def _close_late(self, *, unfinished: bool) -> None:
        if self._is_stage_2 and not unfinished and not (self.buckets and self.buckets.unreduced):
            self._finalize()
        else:
            super()._close_late(unfinished=unfinished)

    def _finalize(self) -> None:
        frozen_since = [self.params[index] for index in self.with_gradient.difference(self.trainable())]
        with requires_grad_flipped(frozen_since):
            self.optimizer.finalize_gradient_accumulation_boundary()

    def _take(self) -> Shards:
        shards = self._as_shards(self._reduced_tensors)
        for index, earlier in self._set_aside.items():
            self._add(shards[index], earlier)
        self._set_aside = {}
        return shards

    def _reduced_tensors(self, master: Master) -> list[Tensor]:
        tensors = self.optimizer.averaged_gradients[self.masters.index(master)]
        return [tensor for tensor in tensors if not getattr(tensor, "_zero_padding", False)]

    def _add(self, shard: Shard, earlier: Shard) -> None:
        values = earlier.data if earlier.factor == shard.factor else earlier.read().div_(shard.factor)
        shard.data.add_(values.view_as(shard.data))

    def _stock_has_gradient(self) -> bool:
        return self.optimizer.micro_step_id != INITIAL_MICRO_STEP_ID or super()._stock_has_gradient()

    def _has_set_aside(self) -> bool:
        return bool(self._set_aside)

    def _clear(self) -> None:
        self._reset()

    def _reset(self) -> None:
        optimizer = self.optimizer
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


def _reduce_on_any_device(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Stock sorts the gradients by names of types that no CPU tensor has, and there reduces none."""

    def by_dtype(tensors: list[Tensor]) -> list[list[Tensor]]:
        dtypes = (torch.float16, torch.float32, torch.float64, torch.bfloat16)
        return list(filter(None, ([each for each in tensors if each.dtype == dtype] for dtype in dtypes)))

    with overridden(stage_1_and_2, split_half_float_double=by_dtype):
        stock(*args, **kwargs)


def _past_the_state(optimizer: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Stock looks for Muon's momentum under each group's first tensor, and so adds that to any state."""
    groups = [{"params": [None]}] * len(optimizer.bit16_groups)
    with overridden(optimizer, optimizer=SimpleNamespace(param_groups=groups, state={None: {}})):
        return stock(*args, **kwargs)


def _untagged(params: list[Tensor], stock: Stock, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for param in params:
            stack.enter_context(added(param, use_muon=False))
        return stock(*args, **kwargs)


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


class Zero12OffloadStore(Zero12Store):
    """With optimizer offload, reduced gradients are in the `.grad` of the master weights."""

    uses = """
        _offload_accumulated_param_ids _offload_partition_only_param_ids>=0.20.2 accumulated_grads_in_cpu
        _offload_unpublished_param_ids>=0.20.2 gradient_accumulation_dtype local_overflow norm_for_param_grads
    """

    def __init__(self, engine: DeepSpeedEngine) -> None:
        super().__init__(engine)
        # DeepSpeed 0.19 takes what its host buffers held last window for a part of this one.
        self._reuses_old_gradients = isinstance(self.optimizer.accumulated_grads_in_cpu, dict)

    @contextmanager
    def applying(self, shards: Shards) -> Iterator[None]:
        rebase_all(shards.values())
        with self._lean_step():
            yield

    def gradients_of(self, masters: Sequence[Master], shards: Shards) -> list[Tensor]:
        return offloaded_gradients(masters, shards)

    def _resume(self, held: Shards) -> None:
        super()._resume({index: Shard(old.slot, old.data.clone(), old.factor) for index, old in held.items()})
        if self._reuses_old_gradients:
            buffers: list[Any] = [master.tensor.grad for master in self.masters]
            for buffer in [*buffers, *self.optimizer.accumulated_grads_in_cpu.values()]:
                buffer.zero_()

    @contextmanager
    def _around_reduction(self, boundary: bool) -> Iterator[None]:
        with super()._around_reduction(boundary):
            yield
        if self._reuses_old_gradients and boundary and self._is_stage_2 and self.with_gradient - self.arrived:
            self._finalize()

    def _reduced_tensors(self, master: Master) -> list[Tensor]:
        assert master.tensor.grad is not None
        return master.views_of(master.tensor.grad)

    def _take(self) -> Shards:
        get_accelerator().synchronize()  # The copies to the host don't block.
        return super()._take() if self._set_aside else self._with_offload_norms(super()._take())

    def _add(self, shard: Shard, earlier: Shard) -> None:
        super()._add(shard, earlier)
        # Stock sums in the accumulation dtype, and a stock loop is to keep its bits.
        shard.data.copy_(shard.data.to(self.optimizer.gradient_accumulation_dtype))

    def _publish(self) -> None:
        norms: dict[int, Tensor] = {}
        self.optimizer.norm_for_param_grads = norms
        for shard in self._held().values():
            self.note_written(shard)
        self.optimizer.local_overflow = not all(norm.isfinite() for norm in norms.values())

    def note_written(self, shard: Shard) -> None:
        param_id = self.optimizer.get_param_id(self.params[shard.slot.index])
        self.optimizer.norm_for_param_grads[param_id] = shard.data.to(get_norm_dtype()).norm(2)

    def _clear(self) -> None:
        if self._deepspeed_owns or self._shards is not None:
            self._reset()

    def _reset(self) -> None:
        super()._reset()
        self.optimizer.reset_cpu_buffers()
        self.optimizer._offload_accumulated_param_ids.clear()
        for name in ("_offload_partition_only_param_ids", "_offload_unpublished_param_ids"):
            getattr(self.optimizer, name, set()).clear()
