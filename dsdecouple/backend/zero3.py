"""ZeRO-3: each rank owns one run of each parameter."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import deepspeed.comm as dist
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import z3_leaf_parameter
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dsdecouple.backend.params import fill_missing_grads, full_shape, requires_grad_flipped
from dsdecouple.backend.partitioning import wait_for_prefetches
from dsdecouple.backend.persistent import Persistent
from dsdecouple.backend.zero import ZeroStore, offloaded_gradients
from dsdecouple.overrides import do_nothing, overridden, overridden_if_present, while_alive
from dsdecouple.requirements import require, require_in_code
from dsdecouple.shards import Master, Placement, Run, Shard, Shards, Slot, rebase_all


class Zero3Store(ZeroStore):
    """Each backward adds its reduced gradients to a buffer that outlives the window."""

    frees_gradient_in_step = True
    empties_groups = True
    reduces_zeros = False
    remedy_for_branches = (
        "On ZeRO-3, ranks may differ only inside a leaf module (set_z3_leaf_modules), and once "
        "engine.start_phases() has been called. DSDECOUPLE=1,lockstep names the module."
    )
    _restarts_after_boundary = False
    uses = """
        _DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition _fill_missing_grad_partitions>=0.20.2
        _get_norm_groups _get_param_partition_group _global_grad_norm _leaf_module_hooks
        _offload_boundary_param_ids _partition_all_parameters _prepare_fp32_grad_for_sub_group
        averaged_gradients check_overflow finalize_gradient_accumulation_boundary fp16_groups
        fp32_partitioned_groups_flat ipg_buckets independent_gradient_partition_epilogue leaf_parameters
        micro_step_id offloaded_states parameter_offload persistent_parameters
        reduce_and_partition_stream reduce_ready_partitions_and_remove_grads reset_cpu_buffers
        unscale_and_clip_grads _reassign_or_swap_out_partitioned_parameters invalidate_secondary_tensor
        sub_group_to_group_id
    """

    def __init__(self, engine: DeepSpeedEngine) -> None:
        optimizer = engine.optimizer
        require_in_code(type(optimizer).__module__, "ds_grad_is_ready")
        super().__init__(engine)
        self.masters, self.placements = [], []
        for position, indices in enumerate(self._index(optimizer.fp16_groups)):
            tensor, offset = optimizer.fp32_partitioned_groups_flat[position], 0
            group = optimizer._get_param_partition_group(self.params[indices[0]])
            master = Master(tensor, indices, optimizer.sub_group_to_group_id[position], group)
            for index in indices:
                param: Any = self.params[index]
                start = param.partition_numel() * dist.get_rank(group)
                numel = min(param.partition_numel(), param.ds_numel - start)
                if numel > 0:
                    master.slots.append(Slot(index, start, numel, offset))
                offset += param.partition_numel()
                self.placements.append(Placement(group))
            self.masters.append(master)
        self._ds_ids = [param.ds_id for param in self.params]  # type: ignore[attr-defined]
        self.bucketed_on_arrival = {
            at for at, param in enumerate(self.params) if not z3_leaf_parameter(param)
        }
        self._slots = [slot for master in self.masters for slot in master.slots]
        self._leaves: dict[object, list[int]] = {}
        self._due: set[int] = set()
        """Leaf modules' parameters whose gradient has come, or is known not to."""
        # Frozen ones may be quantized, and stay with stock's gather.
        trained = (param for param in optimizer.persistent_parameters if id(param) in self.index_of)
        self._persistent = Persistent(trained, engine.device)

    @property
    def has_several_groups(self) -> bool:
        return len(self.masters) > 1  # Sub-groups count too.

    def copied_weights(self) -> dict[int, Run]:
        weights = {}
        for master in self.masters:
            start = master.tensor.data_ptr()
            for slot in master.slots:
                partition = self.params[slot.index].ds_tensor  # type: ignore[attr-defined]
                is_the_master = partition.data_ptr() == start + slot.offset * partition.itemsize
                if partition.numel() and not is_the_master:
                    weights[slot.index] = Run(partition, 0, slot.numel)
        return weights

    def forget_weight_buffers(self) -> None:
        self._persistent.forget_buffers()

    def gate_leaf_hooks(self, gate: Callable[..., None]) -> None:
        handles, leaves = self.optimizer._leaf_module_hooks, self.optimizer.leaf_parameters.values()
        for handle, params in zip(handles, leaves, strict=True):
            hooks, indices = handle.hooks_dict_ref(), [self.index_of[id(param)] for param in params]
            if handle.id in hooks:  # Not if it was destroyed while the layer was off.
                self.cleanup.callback(_replace_hook, hooks, handle.id, hooks[handle.id])
                self._leaves[hooks[handle.id]] = indices
                hooks[handle.id] = partial(gate, hooks[handle.id])

    def watch(self) -> None:
        super().watch()
        if self.in_phases:
            self._remove_leaf_hooks()
        if self.optimizer.reduce_and_partition_stream is None:
            return
        leaf_params = [param for param in self.params if z3_leaf_parameter(param)]
        after = unserializable_hook(partial(while_alive(self, Zero3Store._after_accumulation), do_nothing))
        with requires_grad_flipped([param for param in leaf_params if not param.requires_grad]):
            for param in leaf_params:
                self.cleanup.callback(param.register_post_accumulate_grad_hook(after).remove)

    def start_phases(self) -> None:
        if not self.in_phases:
            self._remove_leaf_hooks()
        super().start_phases()

    def _remove_leaf_hooks(self) -> None:
        """Where such a hook fires depends on the branch, and it makes zeros for an unused output."""
        for handle in self.optimizer._leaf_module_hooks:
            if (hook := handle.hooks_dict_ref().pop(handle.id, None)) is not None:
                self.cleanup.callback(handle.hooks_dict_ref().__setitem__, handle.id, hook)

    def before_accumulation(self, index: int, grad: Tensor | None) -> None:
        if self.in_phases and index not in self.bucketed_on_arrival:
            if index in self.arrived and not self.engine.inside_no_sync_ctxt:
                self.restart_backward()
            self._due.add(index)
        super().before_accumulation(index, grad)
        if self.in_phases and grad is None and index in self.bucketed_on_arrival:
            fill_missing_grads([self.params[index]])  # Another rank may have one.
        if (stream := self._stream_holding(index)) is not None:
            get_accelerator().current_stream().wait_stream(stream)

    def restart_backward(self) -> None:
        due, self._due = self._due, set()  # In the middle of a leaf module, ranks differ in these.
        super().restart_backward()
        self._due = due

    def reduce_finished_leaves(self) -> None:
        if not self._due:
            return
        due, self._due = self._due, set()
        for indices in self._leaves.values():
            if not due.isdisjoint(indices):
                for index in (each for each in indices if each in due or each not in self.arrived):
                    if index in self.with_gradient:
                        fill_missing_grads([self.params[index]])
                        self.note_arrived(index)
                        self.optimizer.reduce_ready_partitions_and_remove_grads(self.params[index])

    def _after_accumulation(self, _stock: object, param: Tensor) -> None:
        if (stream := self._stream_holding(self.index_of[id(param)])) is not None:
            stream.wait_stream(get_accelerator().current_stream())

    def _stream_holding(self, index: int) -> Any:
        """A leaf module's gradient may be in the bucket already, which the reductions' stream works on."""
        is_early = index in self.arrived and index not in self.bucketed_on_arrival
        return self.optimizer.reduce_and_partition_stream if is_early else None

    def prepare_leaf(self, hook: object) -> bool:
        if self.in_phases:  # The forward came before the first phase call.
            return False
        indices = self._leaves[hook]
        params = [self.params[index] for index in indices]
        if any(param.shape != full_shape(param) for param in params):
            # With no gradient for its input, it fires before the module's backward, and would fail.
            fill_missing_grads(param for param in params if param.requires_grad)
            return False
        for index in indices:
            self._before_bucketing(index)
        return True

    def _note_reduced(self, index: int) -> None:
        self.reduction_checksum += hash((index, 0))  # ZeRO-3 sorts each bucket, so the order may differ.

    def open(self) -> None:
        if not self.is_open:
            super().open()
            # DeepSpeed 0.19 overwrites the buffer while this is 0, and only a forward advances it.
            self.optimizer.micro_step_id = int(bool(self._written))

    @contextmanager
    def applying(self, shards: Shards) -> Iterator[None]:
        def prepare(position: int) -> None:
            master = self.masters[position]
            own, run = master.shards_among(shards), self._run_of(master)
            if run is not None and run.dtype == master.tensor.dtype:
                rebase_all(own)
                master.tensor.grad = run
                return
            if run is not None and len(own) == len(master.slots) and len({each.factor for each in own}) == 1:
                own = [Shard(Slot(own[0].slot.index, 0, run.numel(), 0), run, own[0].factor)]  # One copy.
            [master.tensor.grad] = gradients_of({master: own})

        with (
            self._lean_step(),
            self._master_gradients() as gradients_of,
            overridden(self.optimizer, _prepare_fp32_grad_for_sub_group=prepare),
        ):
            yield

    @contextmanager
    def _lean_step(self) -> Iterator[None]:
        persistent, offload = self.optimizer.persistent_parameters, self.optimizer.parameter_offload
        with (
            overridden_if_present(self.optimizer, _fill_missing_grad_partitions=do_nothing),
            overridden(
                self.optimizer,
                check_overflow=do_nothing,
                _get_norm_groups=lambda: [torch.zeros((), device="cpu")],
                _partition_all_parameters=partial(
                    self._persistent.release_the_others, offload, self.foreign_params
                ),
                unscale_and_clip_grads=do_nothing,
                persistent_parameters=[param for param in persistent if id(param) not in self.index_of],
            ),
        ):
            yield
        self._persistent.gather()

    def write_weights(self) -> None:
        optimizer = self.optimizer
        wait_for_prefetches(list(self.engine.module.parameters()))
        self._persistent.release_the_others(optimizer.parameter_offload, self.foreign_params)
        for position in range(len(self.masters)):
            optimizer._reassign_or_swap_out_partitioned_parameters(position)
        optimizer.invalidate_secondary_tensor()
        if frozen := [param for param in optimizer.persistent_parameters if id(param) not in self.index_of]:
            frozen[0].all_gather(frozen)
        self._persistent.gather()

    def _run_of(self, master: Master) -> Tensor | None:
        """The part of the buffer that is laid out as this master tensor is, if there is one."""
        sums = [self._sum_of(index) for index in master.indices]
        first = sums[0]
        adjacent = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in itertools.pairwise(sums))
        if not adjacent or first.device != master.tensor.device:
            return None
        return first.as_strided((master.tensor.numel(),), (1,))

    @property
    def _written(self) -> set[int]:
        """The `ds_id`s whose part of the buffer belongs to this window."""
        written: set[int] = self.optimizer._offload_boundary_param_ids
        return written

    def _stock_has_gradient(self) -> bool:
        return bool(self._written) or super()._stock_has_gradient()

    def _sum_of(self, index: int) -> Tensor:
        sums = self.optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        padded: Tensor = sums[self._ds_ids[index]]
        return padded

    def _resume(self, held: Shards) -> None:
        self._written.clear()
        self._restore(held)
        self._written.update(self._ds_ids[index] for index in held)
        if held:
            self._zero_unwritten()

    def _restore(self, held: Shards) -> None:
        rebase_all(held.values(), self.inverse_scale)

    def _zero_unwritten(self) -> None:
        written = self._written
        if len(written) < len(self._slots):
            for slot in self._slots:
                if self._ds_ids[slot.index] not in written:
                    self._sum_of(slot.index).zero_()
                    written.add(self._ds_ids[slot.index])

    @contextmanager
    def _around_reduction(self, boundary: bool) -> Iterator[None]:
        stock = self.optimizer.independent_gradient_partition_epilogue

        def epilogue() -> None:  # No earlier: the end of coalesce_grad_reduction() buckets them itself.
            (self.reduce_finished_leaves if self.in_phases else self._bucket_stranded_leaf_gradients)()
            stock()

        with overridden(self.optimizer, independent_gradient_partition_epilogue=epilogue):
            yield
        self._zero_unwritten()

    def _bucket_stranded_leaf_gradients(self) -> None:
        """A leaf module reduces when its input gets a gradient, which may be too early or never."""
        optimizer = self.optimizer
        for params in optimizer.leaf_parameters.values():
            if all(param.grad is None for param in params):
                continue
            waiting = {param.ds_id for bucket in optimizer.ipg_buckets.values() for param in bucket.params}
            stranded = [param for param in params if param.ds_id not in waiting]
            if any(param.grad is not None for param in stranded):
                fill_missing_grads(stranded)  # Another rank may have used them.
                for param in stranded:
                    optimizer.reduce_ready_partitions_and_remove_grads(param)

    def _close_late(self, *, unfinished: bool) -> None:
        if unfinished:
            super()._close_late(unfinished=unfinished)
        else:
            self.optimizer.finalize_gradient_accumulation_boundary()

    def _take(self) -> Shards:
        return self._as_shards(self._reduced_tensors)

    def _reduced_tensors(self, master: Master) -> list[Tensor]:
        sums = (self._sum_of(slot.index) for slot in master.slots)
        return [
            padded if padded.numel() == slot.numel else padded[: slot.numel]
            for slot, padded in zip(master.slots, sums, strict=True)
        ]

    def _publish(self) -> None:
        self._written.update(self._ds_ids[slot.index] for slot in self._slots)
        for position, master in enumerate(self.masters):
            self.optimizer.averaged_gradients[position] = [self._sum_of(index) for index in master.indices]

    def forget(self) -> None:
        self._written.clear()
        self._due.clear()
        super().forget()

    def _clear(self) -> None:
        optimizer = self.optimizer
        for param in self.params:  # Its own zero_grad() fails on a CPU if there is one left.
            param.grad = None
        type(optimizer).zero_grad(optimizer, set_to_none=True)
        optimizer.reset_cpu_buffers()
        for bucket in optimizer.ipg_buckets.values():
            bucket.clear_params()


def _replace_hook(hooks: dict[int, Any], key: int, hook: Any) -> None:
    if key in hooks:
        hooks[key] = hook


class Zero3OffloadStore(Zero3Store):
    """With optimizer offload, the buffer is copied to the `.grad` of the master weights at a boundary."""

    uses = """
        _combined_grad_scale>=0.20.2 _constant_buffered_norm2
        _deferred_grad_scale>=0.20.2 _offload_copied_param_ids>=0.20.2 _offload_grad_set_param_ids>=0.20.2
        get_param_id norm_for_param_grads partial_offload subgroup_to_device
    """

    def __init__(self, engine: DeepSpeedEngine) -> None:
        if engine.optimizer.partial_offload != 1.0:
            require(engine.optimizer, "backup_optimizer")
        super().__init__(engine)

    @property
    def inner_optimizers(self) -> list[Any]:
        backup = getattr(self.optimizer, "backup_optimizer", None)
        return [self.inner_optimizer] if backup is None else [self.inner_optimizer, backup]

    def optimizer_of(self, master: Master) -> Any:
        """A partial offload steps the sub-groups that stay on the device with a torch optimizer."""
        is_offloaded = self.optimizer.subgroup_to_device[self.masters.index(master)] == "cpu"
        return self.inner_optimizer if is_offloaded else self.optimizer.backup_optimizer

    @contextmanager
    def applying(self, shards: Shards) -> Iterator[None]:
        self._align_backup()
        # CPUAdam can apply one factor as it reads the gradient. For other optimizers it takes a pass.
        factors = {shard.factor for shard in shards.values()}
        if len(factors) != 1 or 0.0 in factors:
            rebase_all(shards.values())
        divisor = 1.0 / next((shard.factor for shard in shards.values()), 1.0)

        def unscale(position: int, _norm: Tensor) -> None:
            rebase_all(self.masters[position].shards_among(shards))

        with (
            self._lean_step(),
            overridden(self.optimizer, unscale_and_clip_grads=unscale),
            overridden_if_present(
                self.optimizer,
                _combined_grad_scale=lambda _norm: divisor,
                _deferred_grad_scale={},  # The shards keep the factor, so DeepSpeed need not.
            ),
        ):
            yield

    def stepping_by(self, step: Callable[[], None]) -> AbstractContextManager[None]:
        self._align_backup()
        return super().stepping_by(step)

    def _align_backup(self) -> None:
        """DeepSpeed 0.19 makes it an AdamW in either mode, and never renews its first group's settings."""
        for backup in self.inner_optimizers[1:]:
            for given, own in zip(self.inner_optimizer.param_groups, backup.param_groups, strict=True):
                own.update({key: given[key] for key in ("lr", "betas", "eps", "weight_decay")})
                own["decoupled_weight_decay"] = bool(self.inner_optimizer.adam_w_mode)

    def gradients_of(self, masters: Sequence[Master], shards: Shards) -> list[Tensor]:
        return offloaded_gradients(masters, shards)

    def _restore(self, held: Shards) -> None:
        super()._restore(held)
        for index, shard in held.items():
            self._sum_of(index)[: shard.slot.numel].copy_(shard.data)

    def _resume(self, held: Shards) -> None:
        for name in ("_offload_copied_param_ids", "_offload_grad_set_param_ids"):
            getattr(self.optimizer, name, set()).clear()
        super()._resume(held)

    @contextmanager
    def _around_reduction(self, boundary: bool) -> Iterator[None]:
        with super()._around_reduction(boundary):
            yield
        # DeepSpeed 0.19 copies only what this backward has reached.
        copies_the_rest = hasattr(self.optimizer, "_offload_copied_param_ids")
        if boundary and not copies_the_rest and len(self.arrived) < len(self.params):
            self.optimizer.finalize_gradient_accumulation_boundary()

    def _take(self) -> Shards:
        get_accelerator().synchronize()  # The copies to the host don't block.
        return self._with_offload_norms(super()._take())

    def _reduced_tensors(self, master: Master) -> list[Tensor]:
        assert master.tensor.grad is not None
        return master.views_of(master.tensor.grad)

    def _publish(self) -> None:
        optimizer = self.optimizer
        self._written.update(self._ds_ids[slot.index] for slot in self._slots)
        if hasattr(optimizer, "_offload_copied_param_ids"):
            optimizer._offload_copied_param_ids.update(self._written)
        for shard in self._held().values():
            self.note_written(shard)

    def note_written(self, shard: Shard) -> None:
        param_id = self.optimizer.get_param_id(self.params[shard.slot.index])
        self.optimizer.norm_for_param_grads[param_id] = self.optimizer._constant_buffered_norm2(shard.data)
