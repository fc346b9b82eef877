"""Gives each tensor an owner rank, and moves whole tensors to their owners and back, a bucket at a time."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from dsdecouple.backend.params import full_shape
from dsdecouple.backend.store import Store
from dsdecouple.buckets import in_buckets
from dsdecouple.requirements import uses
from dsdecouple.shards import Master, Shards, multiply

uses("torch", "_foreach_copy_")

_BUCKET = 1 << 23  # Elements that an owner gets at once, unless one tensor has more.


class Round(NamedTuple):
    """One exchange of whole tensors: a bucket of parameter indices for each rank of a group."""

    group: ProcessGroup
    buckets: list[list[int]]

    @property
    def own(self) -> list[int]:
        return self.buckets[dist.get_rank(self.group)]


class Owners:
    """Which rank owns each whole tensor, and the rounds that move them. All ranks make this together."""

    def __init__(self, store: Store) -> None:
        self._device, self._like = store.engine.device, store.masters[0].tensor
        self._shapes = [full_shape(param) for param in store.params]
        self._held = {slot.index: slot.numel for master in store.masters for slot in master.slots}
        self._pieces: dict[int, list[int]] = {}
        """For each tensor that this rank owns, how much of it each rank holds."""
        self.rounds: list[Round] = []
        by_group = defaultdict(list)
        for master in store.masters:
            by_group[master.sharded_over].append(master)
        for group, masters in by_group.items():
            assert group is not None
            owned = self._assign_owners(group, masters)
            buckets = [
                list(in_buckets(indices, lambda at: self._shapes[at].numel(), _BUCKET)) for indices in owned
            ]
            for number in range(max(map(len, buckets))):
                self.rounds.append(
                    Round(group, [own[number] if number < len(own) else [] for own in buckets])
                )

    def owns(self, index: int) -> bool:
        return index in self._pieces

    def fetch(
        self, round_: Round, weights: Mapping[int, Tensor], shards: Shards, used: Container[int]
    ) -> list[tuple[Tensor, Tensor | None]]:
        """Gather the whole weight and gradient of each tensor in this rank's bucket."""
        sources, factors, sizes = [], [], []
        for bucket in round_.buckets:
            held = [index for index in bucket if self._held.get(index)]
            for index in held:
                sources += [weights[index], shards[index].data] if index in used else [weights[index]]
                factors += [1.0, shards[index].factor] if index in used else [1.0]
            sizes.append(sum(self._held[index] * (1 + (index in used)) for index in held))
        wanted = [index for index in round_.own for _ in range(1 + (index in used))]
        by_rank = [[self._pieces[index][rank] for index in wanted] for rank in range(len(sizes))]
        received = self._exchange(round_, self._packed(sources, factors), sizes, list(map(sum, by_rank)))
        pieces = received.split([size for own in by_rank for size in own])
        wholes = (torch.cat(pieces[at :: len(wanted)]).view(self._shapes[i]) for at, i in enumerate(wanted))
        return [(next(wholes), next(wholes) if index in used else None) for index in round_.own]

    def send_back(self, round_: Round, wholes: Sequence[Tensor], weights: Mapping[int, Tensor]) -> None:
        cut = [whole.reshape(-1).split(self._pieces[i]) for i, whole in zip(round_.own, wholes, strict=True)]
        sizes = [sum(len(pieces[rank]) for pieces in cut) for rank in range(len(round_.buckets))]
        sources = [pieces[rank] for rank in range(len(sizes)) for pieces in cut]
        expected = [sum(self._held.get(index, 0) for index in bucket) for bucket in round_.buckets]
        received = self._exchange(round_, self._packed(sources, [1.0] * len(sources)), sizes, expected)
        if targets := [weights[i] for bucket in round_.buckets for i in bucket if self._held.get(i)]:
            torch._foreach_copy_(targets, received.split([target.numel() for target in targets]))

    def _packed(self, sources: Sequence[Tensor], factors: Sequence[float]) -> Tensor:
        sizes = [source.numel() for source in sources]
        flat, by_dtype, by_factor = self._like.new_empty(sum(sizes)), defaultdict(list), defaultdict(list)
        for part, source, factor in zip(flat.split(sizes) if sizes else (), sources, factors, strict=True):
            if source.numel():
                by_dtype[source.dtype].append((part, source.reshape(-1)))
                by_factor[factor].append(part)
        for pairs in by_dtype.values():
            torch._foreach_copy_(*zip(*pairs, strict=True))
        multiply(by_factor)
        return flat

    def _exchange(self, round_: Round, sent: Tensor, sizes: list[int], expected: list[int]) -> Tensor:
        if len(sizes) == 1:
            return sent
        received = sent.new_empty(sum(expected), device=self._device)
        dist.all_to_all_single(received, sent.to(self._device), expected, sizes, group=round_.group)
        return received.to(sent.device)

    def _assign_owners(self, group: ProcessGroup, masters: Sequence[Master]) -> list[list[int]]:
        """Assign the owners, and return each rank's tensors, by group and the largest first.

        An owner holds a part, so below ZeRO-3 little has to move. Each parameter group is balanced by itself,
        since groups differ in the work that an element takes.
        """
        group_of = {index: master.group for master in masters for index in master.indices}
        ranks = dist.get_world_size(group)
        held = torch.tensor([self._held.get(index, 0) for index in group_of], device=self._device)
        table = held.new_empty(ranks * len(held))
        dist.all_gather_into_tensor(table, held, group=group)
        pieces = dict(zip(group_of, table.view(ranks, -1).T.tolist(), strict=True))
        holders = {index: [rank for rank, size in enumerate(own) if size] for index, own in pieces.items()}
        owned: list[list[int]] = [[] for _ in range(ranks)]
        loads, totals = defaultdict[int, list[int]](lambda: [0] * ranks), [0] * ranks
        for index in sorted(
            pieces, key=lambda index: (len(holders[index]) > 1, -self._shapes[index].numel())
        ):
            load = loads[group_of[index]]
            owner = min((load[rank], totals[rank], rank) for rank in holders[index] or [0])[2]
            load[owner] += self._shapes[index].numel()
            totals[owner] += self._shapes[index].numel()
            owned[owner].append(index)
        self._pieces.update((index, pieces[index]) for index in owned[dist.get_rank(group)])
        return [
            sorted(own, key=lambda index: (group_of[index], -self._shapes[index].numel())) for own in owned
        ]
