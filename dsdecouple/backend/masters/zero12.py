"""ZeRO-1 and ZeRO-2: each rank owns one run of each flattened parameter group."""

from abc import abstractmethod
from collections.abc import Sequence

import deepspeed.comm as dist
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.utils import all_gather_dp_groups
from torch import Tensor

from dsdecouple.backend.frozen_groups import shown_groups
from dsdecouple.backend.masters.base import MasterWeights
from dsdecouple.backend.params import unwatched
from dsdecouple.devices import device_of
from dsdecouple.shards import Master, Slot


class _FlatGroupMasters(MasterWeights):
    """One master for each group, whose weights are views of a flat tensor that every rank has whole."""

    uses = """
        _hp_optimizer_states_linked _lazy_init_hp_params_optimizer_state allgather_bucket_size clip_grad
        nccl_start_alignment_factor real_dp_process_group
    """

    @abstractmethod
    def _flat_weights(self) -> tuple[list[Tensor], list[list[Tensor]]]:
        """Each group's flat weights, and each rank's partition of them."""

    def write_back(self, batch: Sequence[Master]) -> None:
        for master in batch:
            self._own_partition(master).copy_(master.tensor.data)

    @torch.no_grad()
    def all_gather(self) -> None:
        optimizer, (flats, partitions) = self._optimizer, self._flat_weights()
        groups = optimizer.real_dp_process_group
        if exchange := device_of(flats[0]).weight_exchange(sum(flat.nbytes for flat in flats), groups):
            exchange(partitions, groups)
        else:
            alignment = optimizer.nccl_start_alignment_factor
            all_gather_dp_groups(flats, partitions, groups, alignment, optimizer.allgather_bucket_size)

    def relink_moments(self) -> None:
        self._optimizer._hp_optimizer_states_linked = False  # DeepSpeed's accessors look for them only once.
        self._optimizer._lazy_init_hp_params_optimizer_state()

    def _own_partition(self, master: Master) -> Tensor:
        rank = dist.get_rank(master.sharded_over)
        partition: Tensor = self._flat_weights()[1][self.position_of[master]][rank]
        return partition.data


class Zero12Masters(_FlatGroupMasters):
    """The master weights of `DeepSpeedZeroOptimizer`."""

    are_stepped_apart = True
    uses = """
        _global_grad_norm _update_model_bit16_weights bit16_groups bit16_groups_flat get_param_id
        grad_partition_insertion_offset grad_start_offset offloaded_states parallel_partitioned_bit16_groups
        params_in_partition partition_size single_partition_of_fp32_groups
    """

    def grouped_params(self) -> Sequence[Sequence[Tensor]]:
        return list(self._optimizer.bit16_groups)

    def _find(self, groups: list[list[int]]) -> list[Master]:
        optimizer, masters, shown = self._optimizer, [], shown_groups(self._optimizer)
        for position, indices in enumerate(groups):
            group = optimizer.real_dp_process_group[position]
            rank = dist.get_rank(group)
            tensor = optimizer.single_partition_of_fp32_groups[position]
            master = Master(tensor, indices, shown[position], group)
            for param in optimizer.params_in_partition[position]:
                param_id = optimizer.get_param_id(param)
                start = int(optimizer.grad_start_offset[position][rank][param_id])
                offset = int(optimizer.grad_partition_insertion_offset[position][rank][param_id])
                numel = min(param.numel() - start, int(optimizer.partition_size[position]) - offset)
                master.slots.append(Slot(self._wrapper.index_of[id(param)], start, numel, offset))
            masters.append(master)
        return masters

    def _flat_weights(self) -> tuple[list[Tensor], list[list[Tensor]]]:
        return self._optimizer.bit16_groups_flat, self._optimizer.parallel_partitioned_bit16_groups

    def all_gather(self) -> None:
        super().all_gather()
        with unwatched():
            for position in range(len(self)):  # The loop may have given a parameter new `.data`.
                self._optimizer._update_model_bit16_weights(position)


class Zero12OffloadMasters(Zero12Masters):
    """ZeRO-1's and ZeRO-2's master weights with optimizer offload, which are on the host."""

    uses = "param_buffer_of_bit16_for_cpu_offload_groups"

    def write_back(self, batch: Sequence[Master]) -> None:
        for master in batch:
            partition, values = self._own_partition(master), master.tensor.data
            if partition.device != values.device:  # Cast into pinned memory, so that the host need not wait.
                staging = self._optimizer.param_buffer_of_bit16_for_cpu_offload_groups
                values = staging[self.position_of[master]].data.copy_(values)
            partition.copy_(values, non_blocking=True)

    def write_weights(self) -> None:
        # A copy may still be reading the pinned memory. An update has waited for its norm instead.
        get_accelerator().synchronize()
        super().write_weights()


class BF16Masters(_FlatGroupMasters):
    """The master weights of `BF16_Optimizer`: ZeRO-1 in bf16 with fp32 accumulation."""

    uses = """
        _update_storage_to_flattened_tensor bf16_groups bf16_groups_flat bf16_partitioned_groups
        fp32_groups_flat_partition
    """

    def grouped_params(self) -> Sequence[Sequence[Tensor]]:
        return list(self._optimizer.bf16_groups)

    def _find(self, groups: list[list[int]]) -> list[Master]:
        optimizer, params, masters = self._optimizer, self._wrapper.params, []
        for position, indices in enumerate(groups):
            group = optimizer.real_dp_process_group[position]
            tensor = optimizer.fp32_groups_flat_partition[position]
            master = Master(tensor, indices, shown_groups(optimizer)[position], group)
            size = master.tensor.numel()
            offset = -size * dist.get_rank(group)
            for index in indices:
                first, last = max(offset, 0), min(offset + params[index].numel(), size)
                if first < last:
                    master.slots.append(Slot(index, first - offset, last - first, first))
                offset += params[index].numel()
            masters.append(master)
        return masters

    def _flat_weights(self) -> tuple[list[Tensor], list[list[Tensor]]]:
        return self._optimizer.bf16_groups_flat, self._optimizer.bf16_partitioned_groups

    def reattach_weights(self) -> None:
        # The other wrappers do this in their step.
        for params, flat in zip(self._optimizer.bf16_groups, self._optimizer.bf16_groups_flat, strict=True):
            with unwatched():
                self._optimizer._update_storage_to_flattened_tensor(params, flat)
