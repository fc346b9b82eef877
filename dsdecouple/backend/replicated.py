"""What the wrappers have in common that all-reduce a whole gradient onto every rank."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import deepspeed.comm as dist
from deepspeed import DeepSpeedEngine
from torch import Tensor

from dsdecouple.backend import experts
from dsdecouple.backend.params import fill_missing_grads
from dsdecouple.backend.store import Store
from dsdecouple.devices.transfers import upload
from dsdecouple.overrides import overridden
from dsdecouple.requirements import uses
from dsdecouple.shards import Placement, Shard, rebase_all

uses("engine", "_reduce_non_expert_gradients communication_data_type")


@contextmanager
def comparing_usage(store: Store) -> Iterator[None]:
    """Around an all-reduce of the gradient, in which the flags travel as one more tensor."""
    engine, usage = store.engine, store.usage
    # They could change a stock loop's order of summation.
    if not (store.in_phases and (usage.in_doubt or store.dormant)):
        yield
        return
    stock, own, message = engine._reduce_non_expert_gradients, store.flags(), []

    def reduce(grads: list[Tensor], elements_per_buffer: int) -> None:
        dtype = grads[0].dtype if grads else engine.communication_data_type
        message.append(upload(own, dtype, engine.device))
        stock([*message, *grads], elements_per_buffer)
        if store.dormant and (woken := store.wake(message[0].tolist())):
            fill_missing_grads(store.params[index] for index in woken)
            stock([store.params[index].grad for index in woken], elements_per_buffer)

    with overridden(engine, _reduce_non_expert_gradients=reduce):
        yield
    if message:
        must_wait = usage.lacks_any(usage.in_doubt) or store.has_frozen
        store.hear(message[0].tolist() if must_wait else own)
        store.drop_unused()


class ReplicaGroups:
    """The ranks that hold the same gradient of each parameter."""

    def __init__(self, engine: DeepSpeedEngine, params: list[Tensor]) -> None:
        self.groups = groups = [experts.replicas_of(engine, param) for param in params]
        # The replicas share the work of a norm: each parameter goes to the one with the least so far.
        loads = {group: [0] * dist.get_world_size(group) for group in set(groups)}
        self.placements = []
        for param, group in zip(params, groups, strict=True):
            load = loads[group]
            rank = load.index(min(load))
            load[rank] += param.numel()
            self.placements.append(Placement(None, counted=rank == dist.get_rank(group)))
        self._gains = [experts.gain_of(engine, param) for param in params]

    def ready_for_another_reduction(self, shards: Iterable[Shard], inverse_scale: float) -> None:
        """Rescale reduced gradients so that reducing them again gives their values back."""
        by_gain = defaultdict(list)
        for shard in shards:
            by_gain[self._gains[shard.slot.index]].append(shard)
        for gain, alike in by_gain.items():
            rebase_all(alike, inverse_scale * gain)
