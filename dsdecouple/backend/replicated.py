"""What the wrappers have in common that all-reduce a whole gradient onto every rank."""

from collections import defaultdict
from collections.abc import Iterable

import deepspeed.comm as dist
from deepspeed import DeepSpeedEngine
from deepspeed.moe.utils import is_moe_param
from torch import Tensor

from dsdecouple.shards import Placement, Shard, rebase_all


class ReplicaGroups:
    """The ranks that hold the same gradient of each parameter."""

    def __init__(self, engine: DeepSpeedEngine, params: list[Tensor]) -> None:
        groups = [
            engine.expert_data_parallel_group[param.group_name]  # type: ignore[attr-defined]
            if is_moe_param(param)
            else engine.seq_data_parallel_group
            for param in params
        ]
        # The replicas share the work of a norm: each parameter goes to the one with the least so far.
        loads = {group: [0] * dist.get_world_size(group) for group in set(groups)}
        self.placements = []
        for param, group in zip(params, groups, strict=True):
            load = loads[group]
            rank = load.index(min(load))
            load[rank] += param.numel()
            self.placements.append(Placement(None, counted=rank == dist.get_rank(group)))
        divisor = engine.seq_dp_world_size if getattr(engine, "gradient_average", True) else 1
        self._gains = [dist.get_world_size(group) / divisor for group in groups]

    def ready_for_another_reduction(self, shards: Iterable[Shard], inverse_scale: float) -> None:
        """Rescale reduced gradients so that reducing them again gives their values back.

        An average over the ranks that hold it does so anyway. An expert's gradient is summed over
        its own replicas but divided by all ranks.
        """
        by_gain = defaultdict(list)
        for shard in shards:
            by_gain[self._gains[shard.slot.index]].append(shard)
        for gain, alike in by_gain.items():
            rebase_all(alike, inverse_scale * gain)
