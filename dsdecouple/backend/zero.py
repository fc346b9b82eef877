"""What the wrappers of ZeRO 1 to 3 have in common."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from dsdecouple.backend.store import Store
from dsdecouple.devices import device_of
from dsdecouple.overrides import overridden
from dsdecouple.shards import Master, Shards, rebase_all


class ZeroStore(Store):
    uses = "clip_grad set_gradient_accumulation_boundary"

    def _tell_boundary(self, boundary: bool) -> None:
        self.optimizer.set_gradient_accumulation_boundary(boundary)

    def _with_offload_norms(self, shards: Shards) -> Shards:
        """DeepSpeed takes each shard's norm before it copies it to the host, which saves a pass there."""
        for index, shard in shards.items():
            param_id = self.optimizer.get_param_id(self.params[index])
            shard.data_norm = self.optimizer.norm_for_param_grads.get(param_id)
        return shards


def offloaded_gradients(masters: Sequence[Master], shards: Shards) -> list[Tensor]:
    """With optimizer offload, the shards are views of the masters' `.grad`."""
    rebase_all(shard for master in masters for shard in master.shards_among(shards))
    return [master.tensor.grad for master in masters if master.tensor.grad is not None]


class FlatGroupStore(ZeroStore):
    """ZeRO-1 and ZeRO-2: each rank owns one run of each flattened parameter group."""

    uses = """
        _hp_optimizer_states_linked _lazy_init_hp_params_optimizer_state real_dp_process_group
        update_lp_params
    """

    def relink_moments(self) -> None:
        self.optimizer._hp_optimizer_states_linked = False  # DeepSpeed's accessors look for them only once.
        self.optimizer._lazy_init_hp_params_optimizer_state()

    def _exchanging_weights(self, flat_groups: Sequence[Tensor]) -> AbstractContextManager[None]:
        """Around the wrapper's step, which ends in an all-gather of these."""
        size = sum(flat.nbytes for flat in flat_groups)
        exchange = device_of(flat_groups[0]).weight_exchange(size, self.optimizer.real_dp_process_group)
        if exchange is None:
            return nullcontext()

        def all_gather(partitioned_param_groups: Any, dp_process_group: Any, **_unused: object) -> None:
            exchange(partitioned_param_groups, dp_process_group)

        return overridden(sys.modules[type(self.optimizer).__module__], all_gather_dp_groups=all_gather)
