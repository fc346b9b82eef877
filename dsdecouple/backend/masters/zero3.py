"""ZeRO-3: each rank owns one run of each parameter, and has a master for each sub-group of them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import deepspeed.comm as dist
import torch
from torch import Tensor

from dsdecouple.backend.masters.base import MasterWeights
from dsdecouple.backend.masters.persistent import Persistent
from dsdecouple.backend.prefetches import wait_for_prefetches
from dsdecouple.backend.wrapper import Wrapper
from dsdecouple.requirements import is_before, require
from dsdecouple.shards import Master, Run, Shard, Slot, Step


class Zero3Masters(MasterWeights):
    """The master weights of `DeepSpeedZeroOptimizer_Stage3`."""

    are_stepped_apart = empties_groups = True
    uses = """
        _get_param_partition_group _global_grad_norm _reassign_or_swap_out_partitioned_parameters clip_grad
        fp16_groups fp32_partitioned_groups_flat invalidate_secondary_tensor offloaded_states
        parameter_offload persistent_parameters sub_group_to_group_id
    """

    def __init__(self, wrapper: Wrapper) -> None:
        super().__init__(wrapper)
        self._persistent = Persistent(wrapper)

    def grouped_params(self) -> Sequence[Sequence[Tensor]]:
        return list(self._optimizer.fp16_groups)

    def _find(self, groups: list[list[int]]) -> list[Master]:
        optimizer, masters = self._optimizer, []
        params: list[Any] = self._wrapper.params
        for position, indices in enumerate(groups):
            tensor, offset = optimizer.fp32_partitioned_groups_flat[position], 0
            group = optimizer._get_param_partition_group(params[indices[0]])
            master = Master(tensor, indices, optimizer.sub_group_to_group_id[position], group)
            for index in indices:
                size = params[index].partition_numel()
                start = size * dist.get_rank(group)
                if (numel := min(size, params[index].ds_numel - start)) > 0:
                    master.slots.append(Slot(index, start, numel, offset))
                offset += size
            masters.append(master)
        return masters

    @property
    def has_several_groups(self) -> bool:
        return len(self) > 1  # Sub-groups count too.

    def batches(self, limit: int) -> Iterator[list[Master]]:
        wait_for_prefetches(self._wrapper.engine.param_names)  # They read the partitions.
        return super().batches(limit)

    def write_back(self, batch: Sequence[Master]) -> None:
        for master in batch:
            self._optimizer._reassign_or_swap_out_partitioned_parameters(self.position_of[master])

    def all_gather(self) -> None:
        self._persistent.release_the_others()
        self._optimizer.invalidate_secondary_tensor()
        self._persistent.gather()

    def copied_weights(self) -> dict[int, Run]:
        weights = {}
        for master in self:
            start = master.tensor.data_ptr()
            for slot in master.slots:
                partition = self._wrapper.params[slot.index].ds_tensor  # type: ignore[attr-defined]
                is_the_master = partition.data_ptr() == start + slot.offset * partition.itemsize
                if partition.numel() and not is_the_master:
                    weights[slot.index] = Run(partition, 0, slot.numel)
        return weights

    def forget_weight_buffers(self) -> None:
        self._persistent.forget_buffers()


class Zero3OffloadMasters(Zero3Masters):
    """ZeRO-3's master weights on the host. A partial offload leaves some on the device."""

    uses = """
        _can_copy_back_from_cpu_adam>=0.20.2 _cpu_adam_step_and_copy_back>=0.20.2
        _grad_scale_for_cpu_adam>=0.20.2 _optimizer_step partial_offload subgroup_to_device
    """

    def __init__(self, wrapper: Wrapper) -> None:
        super().__init__(wrapper)
        if self._optimizer.partial_offload != 1.0:
            require(self._optimizer, "backup_optimizer")
        self._has_fused_step = not is_before("0.20.2")
        self._written_back: set[Master] = set()
        """Those that CPUAdam has written back itself in this update."""

    def optimizer_of(self, master: Master) -> Any:
        is_offloaded = self._optimizer.subgroup_to_device[self.position_of[master]] == "cpu"
        return self._wrapper.inner_optimizer if is_offloaded else self._optimizer.backup_optimizer

    def batches(self, limit: int) -> Iterator[list[Master]]:
        self._written_back.clear()
        self._align_backup()
        return super().batches(limit)

    def fused_step(self, master: Master, shards: Sequence[Shard]) -> Step | None:
        factors, any_norm = {shard.factor for shard in shards}, torch.zeros((), device="cpu")
        if not self._has_fused_step or len(factors) != 1:
            return None
        if self._optimizer._grad_scale_for_cpu_adam(self.position_of[master], any_norm) is None:
            return None
        return partial(self._step_cpu_adam, master, factors.pop())

    def write_back(self, batch: Sequence[Master]) -> None:
        super().write_back([master for master in batch if master not in self._written_back])

    def _step_cpu_adam(self, master: Master, factor: float) -> None:
        optimizer, position = self._optimizer, self.position_of[master]
        if optimizer._can_copy_back_from_cpu_adam(position):
            optimizer._cpu_adam_step_and_copy_back(position, factor)
            self._written_back.add(master)
        else:
            optimizer._optimizer_step(position, grad_scale=factor)

    def _align_backup(self) -> None:
        """Give the device's optimizer the host's settings, and its kind of weight decay."""
        inner, *backups = self._wrapper.inner_optimizers
        for backup in backups:
            for given, own in zip(inner.param_groups, backup.param_groups, strict=True):
                own.update({key: given[key] for key in ("lr", "betas", "eps", "weight_decay")})
                own["decoupled_weight_decay"] = bool(inner.adam_w_mode)  # 0.19 makes an AdamW in either mode.
