"""An optimizer that needs whole tensors, one at a time. Each one's owner rank alone holds its state."""

from collections.abc import Callable, Collection, Container, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import torch.distributed as dist

from dsdecouple.errors import DecoupleError
from dsdecouple.optimizers import hooks, trust_ratios
from dsdecouple.optimizers.counts import OneStep
from dsdecouple.optimizers.groups import borrowed, lend_each, take_back
from dsdecouple.optimizers.kinds import Source
from dsdecouple.optimizers.owners import Owners
from dsdecouple.optimizers.view import Record, master_views
from dsdecouple.optimizers.whole import Holders, WholeView, broadcast
from dsdecouple.overrides import overridden
from dsdecouple.shards import Master, Shards


class _Result(IntEnum):
    """What calls of a method have returned. The highest stands for all."""

    NOTHING, ITSELF, OTHER = range(3)


class PerTensorView(WholeView):
    """A view in which each rank steps the tensors that it owns, a bucket at a time."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._owners = Owners(self.store)

    def call(self, name: str, work: Callable[[], Any]) -> tuple[bool, Any]:
        def watched() -> Any:
            with self._refusing_gradients(name):
                return work()

        with self.calling():
            result = self._on_owners(name, watched, {}, ())
        if result is _Result.OTHER:  # It is raised once the model has the weights.
            return True, self._needs_more(f"{name}() returns something for each bucket of tensors", "global")
        return True, self.optimizer if result is _Result.ITSELF else None

    def restore(self, record: Record) -> None:
        index_of = self._indices_by_name()
        if not all(self._holds(index_of[name]) for states in record["states"] for name in states):
            raise DecoupleError(
                "The checkpoint's optimizer has its parameters in another order, or in other groups. Resume "
                "as it was saved, or pass load_optimizer_states=False."
            )
        self.restore_by_name([record])

    @contextmanager
    def gather_states(self, indices: Collection[int]) -> Iterator[None]:
        store, wanted = self.store, set(indices)
        guests = [store.params[index] for index in indices if not self._holds(index)]
        with overridden(self, is_in_call=True):
            for round_ in self._owners.rounds:
                for rank, bucket in enumerate(round_.buckets):
                    if chosen := [index for index in bucket if index in wanted]:
                        self._share_states(chosen, rank, round_.group, to_all=True)
            try:
                yield
            finally:
                for each in self._stateful():
                    for param in guests:
                        each.state.pop(param, None)

    def _holders(self) -> Holders:
        return [
            (round_.group, rank, [self.store.params[index] for index in bucket])
            for round_ in self._owners.rounds
            for rank, bucket in enumerate(round_.buckets)
        ]

    def _take_over(self, earlier: Holders) -> None:
        owners = {param: rank for _, rank, params in self._holders() for param in params}
        for group, rank, params in earlier:
            if moved := [param for param in params if owners.get(param, rank) != rank]:
                self._share_states(
                    [self.store.index_of[id(each)] for each in moved], rank, group, to_all=False
                )
            for each in self._stateful() if dist.get_rank(group) == rank else ():
                for param in moved:
                    each.state.pop(param, None)

    def _share_states(
        self, indices: list[int], owner: int, group: dist.ProcessGroup, *, to_all: bool
    ) -> None:
        """Send an owner's states to all ranks, or to the one that is to hold each."""
        params, stateful = self.store.params, self._stateful()
        own = [
            {index: each.state[params[index]] for index in indices if params[index] in each.state}
            for each in stateful
        ]
        for each, states in zip(
            stateful, broadcast(own, owner, self.store.engine.device, group), strict=True
        ):
            wanted = (at for at in states if self._holds(at) != to_all)
            each.state.update((params[at], self._placed(states[at], at)) for at in wanted)

    def step(self, batch: Sequence[Master]) -> None:
        gradients = self.store.gradients
        with hooks.silenced(self.optimizer), trust_ratios.collecting(self.store, self.groups):
            self._on_owners("step", self.optimizer.step, gradients.aligned(), gradients.with_gradient)

    def _on_owners(self, name: str, work: Callable[[], Any], shards: Shards, used: Container[int]) -> _Result:
        params, weights = self.store.params, master_views(self.store)
        one, result, failure = OneStep(self.optimizer), _Result.NOTHING, None
        with borrowed(params):
            for round_ in self._owners.rounds:
                own = [params[index] for index in round_.own]
                lend_each(own, self._owners.fetch(round_, weights, shards, used))
                if own and failure is None:
                    self.groups.use_only_params(own)
                    try:
                        if (returned := one.call(work)) is not None:
                            result = max(
                                result, _Result.ITSELF if returned is self.optimizer else _Result.OTHER
                            )
                    except Exception as error:  # The other ranks would wait for this one's buckets.
                        failure = error
                self._owners.send_back(round_, [take_back(param) for param in own], weights)
        reports: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(
            reports,
            (failure and f"{type(failure).__name__}: {failure}", one.report, one.is_consistent, result),
        )
        if failure is not None:
            raise failure
        for rank, (cause, report, is_consistent, _) in enumerate(reports):
            if cause:
                raise DecoupleError(
                    f"{type(self.optimizer).__name__}.{name}() has failed on rank {rank}. {cause}"
                )
            one.merge_report(report)
            one.is_consistent &= is_consistent
        one.finish()
        if not one.is_consistent and self.choice.source is Source.PROBED:
            raise self._needs_more(
                f"{name}() has begun to set values that depend on several tensors", "global"
            )
        return _Result(max(theirs for *_, theirs in reports))

    def _holds(self, index: int) -> bool:
        return self._owners.owns(index)

    def _is_partial(self, key: object) -> bool:
        return id(key) in self.store.index_of
