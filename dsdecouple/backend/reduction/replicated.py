"""The reductions that give every rank the whole gradient: ZeRO-0's, and `BF16_Optimizer`'s."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import deepspeed.comm as dist
from deepspeed.moe.utils import is_moe_param
from torch import Tensor

from dsdecouple.backend import parallelism
from dsdecouple.backend.masters.base import MasterWeights
from dsdecouple.backend.params import native_grads
from dsdecouple.backend.reduction.base import Reduction, ZeroReduction
from dsdecouple.backend.wrapper import Wrapper
from dsdecouple.shards import Placement, Shard, rebase_all


class AllReduce(Reduction):
    """An all-reduce of whole gradients, at the end of a window's last backward."""

    def lay_out(self) -> None:
        params = self._wrapper.params
        self.replica_groups = [parallelism.replicas_of(self._engine, param) for param in params]
        """For each parameter, the ranks that hold the same gradient of it."""
        self._gains = [parallelism.second_reduction_factor(self._engine, param) for param in params]
        super().lay_out()

    def ready_for_another(self, shards: Iterable[Shard]) -> None:
        """Rescale reduced gradients so that reducing them again gives their values back."""
        by_gain = defaultdict(list)
        for shard in shards:
            by_gain[self._gains[shard.slot.index]].append(shard)
        for gain, alike in by_gain.items():
            rebase_all(alike, self.buffer.inverse_scale * gain)

    def mark_unfrozen(self, flags: Sequence[float]) -> set[int]:
        """Stop leaving out the dormant parameters that some rank has a gradient of, and return those."""
        unfrozen = self.dormant.difference(self._flags.unset(self.dormant, flags))
        self.dormant -= unfrozen
        return unfrozen

    def _place(self) -> list[Placement]:
        # The replicas share the work of a norm: each parameter goes to the one with the least so far.
        loads = {group: [0] * dist.get_world_size(group) for group in set(self.replica_groups)}
        placements = []
        for param, group in zip(self._wrapper.params, self.replica_groups, strict=True):
            load = loads[group]
            rank = load.index(min(load))
            load[rank] += param.numel()
            is_counted = rank == dist.get_rank(group) and parallelism.is_counted(self._engine, param)
            placements.append(Placement(None, is_counted))
        return placements


class BF16Reduction(AllReduce, ZeroReduction):
    """`BF16_Optimizer`'s all-reduce of its fp32 sums."""


class DotGradReduction(AllReduce):
    """ZeRO-0's all-reduce of `.grad`, which the loop can also assign or clear itself."""

    def __init__(self, wrapper: Wrapper, masters: MasterWeights) -> None:
        super().__init__(wrapper, masters)
        self._made_up: dict[int, Tensor | None] = {}
        """The zeros in `.grad` where this rank had nothing, until the ranks have compared."""
        if self._engine.seq_dp_world_size > 1:
            frozen = set(range(len(wrapper.params))).difference(wrapper.trainable())
            self.dormant = {index for index in frozen if not is_moe_param(wrapper.params[index])}

    def usage_flags(self) -> list[float]:
        self.look_at_grads()
        return super().usage_flags()

    @native_grads
    def look_at_grads(self) -> None:
        """Bring the usage in line with what the loop has done to `.grad`."""
        usage, params = self.usage, self._wrapper.params
        for index in usage.in_doubt:
            if (grad := params[index].grad) is None:
                usage.reached.discard(index)
            elif grad is not self._made_up.get(index):
                usage.reached.add(index)
        usage.reached -= self.dormant - usage.in_doubt
        usage.reached.update(at for at in self.dormant - usage.in_doubt if params[at].grad is not None)

    @native_grads
    def note_made_up(self) -> None:
        """Remember the zeros that are now in `.grad` where this rank has had no gradient."""
        params = self._wrapper.params
        self._made_up = {index: params[index].grad for index in self.usage.in_doubt - self.usage.reached}

    def forget_made_up(self) -> None:
        self._made_up = {}
