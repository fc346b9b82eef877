"""What a use of `.grad` asks of the other ranks, which serve it while they wait in a call of their own."""

import zlib
from collections.abc import Collection, Sequence
from typing import Any

import deepspeed.comm as dist
import torch
from torch import Tensor

from dsdecouple.devices.transfers import upload
from dsdecouple.errors import RankMismatchError
from dsdecouple.gradients.ledger import Ledger, Selection
from dsdecouple.rendezvous import Call, Purpose, Turn


class Requests:
    """The requests about one engine's gradient. Each is made by a method, and served by a private one."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._store, self._agreement = ledger, ledger.store, ledger.agreement
        self.key = f"gradient {self._agreement.number}"

    def reduce(self, what: str) -> None:
        """Finish the reduction, and learn which parameters the ranks have used."""
        self._ask("reduce", f"reads {what}", turn=Turn.EARLY)

    def await_reads(self, what: str) -> None:
        """Wait until the others have read what they will of the gradient, which an edit would change."""
        if not self._agreement.allows_edits:
            self._ask("await_reads", f"edits {what}", turn=Turn.LATE)

    def allow_edits(self, what: str) -> None:
        """Do that, and have the shards complete."""
        if not (self._agreement.allows_edits and self._ledger.is_complete):
            self._ask("allow_edits", f"edits {what}", turn=Turn.LATE)

    def make_room(self, index: int, what: str) -> None:
        """Get ready for an assignment to a gradient that need not exist."""
        if not self._store.gradients.has_room_for(index):
            self._ask("make_room", f"assigns {what}", turn=Turn.LATE)
        self.allow_edits(what)

    def read(self, index: int, what: str) -> Tensor:
        whole: Tensor | None = self._ask("read", f"reads {what}", [index])
        if whole is None:
            raise not_shared(what)
        return whole

    def norm(self, selection: Selection, order: float, what: str) -> float:
        indices = None if selection is None else sorted(selection)
        return float(self._ask("norm", f"reads {what}", indices, order))

    def sum(self, index: int, what: str) -> Tensor:
        total: Tensor = self._ask("sum", f"reads {what}", [index])
        return total

    # As a `Servant`.

    def stamp(self, service: str, arguments: Sequence[Any]) -> int:
        if not arguments:
            return 0
        agreement, gradients = self._agreement, self._store.gradients
        indices = gradients.with_gradient if arguments[0] is None else arguments[0]
        if gradients.is_reduced:
            self._ledger.store_edits(arguments[0])
        stamp = agreement.stamp(gradients.with_gradient.intersection(indices), agreement.rendezvous)
        return zlib.crc32(
            repr((stamp, agreement.origin, gradients.is_reduced, self._ledger.history)).encode()
        )

    @torch.no_grad()
    def serve(self, call: Call) -> Any:
        if call.arguments and not call.is_of_all:
            self._agreement.note_lone_read()
        with self._agreement.together(), torch.inference_mode(False):
            return getattr(self, f"_{call.service}")(*call.arguments)

    def _ask(self, service: str, what: str, *arguments: Any, turn: Turn = Turn.USUAL) -> Any:
        call = Call(service, list(arguments), 0, stamps_agree=True, is_of_all=True)
        if self._agreement.must_meet:
            call = self._agreement.rendezvous.ask(service, self, what, *arguments, turn=turn)
        if not call.stamps_agree:
            raise not_shared(what.partition(" ")[2])
        return self.serve(call)

    def _reduce(self) -> None:
        self._ledger.settle()

    def _await_reads(self) -> None:
        self._agreement.allow_edits()

    def _allow_edits(self) -> None:
        # A rank that has run ahead with its edits could no longer tell the others what it has used.
        if not self._store.gradients.is_reduced or self._agreement.has_unposted_usage:
            self._ledger.settle()
        self._ledger.complete()
        self._agreement.allow_edits()

    def _make_room(self) -> None:
        """Make it for all, since each time takes a reduction."""
        gradients = self._store.gradients
        self._ledger.settle()
        self._allow_edits()
        missing = set(range(len(self._store.params))) - gradients.with_gradient
        gradients.ensure_gradients(missing)
        gradients.drop(missing)

    def _read(self, indices: Collection[int]) -> Tensor | None:
        [index], agreement = indices, self._agreement
        self._ledger.settle()
        if (replicas := agreement.replicas_of(index)) is not agreement.rendezvous:
            stamp = agreement.stamp(self._store.gradients.with_gradient.intersection(indices), replicas)
            if len(replicas.wait(Purpose("a read of a split .grad"), stamp)) > 1:
                return None
        return self._ledger.gather(indices).get(index)

    def _norm(self, indices: Selection, order: float) -> float:
        return self._ledger.norm(order, indices)

    def _sum(self, indices: Collection[int]) -> Tensor:
        [index], store = indices, self._store
        self._ledger.settle()
        total = upload(0.0, torch.float32, store.engine.device)
        if (shard := store.gradients.collect().get(index)) is not None:
            total += shard.data.sum(dtype=torch.float32).to(total.device) * shard.factor
        dist.all_reduce(total, group=store.reduction.placements[index].sharded_over)
        return total


def not_shared(what: str) -> RankMismatchError:
    return RankMismatchError(
        f"Rank {dist.get_rank()} reads {what}, which other ranks have edited differently or dropped. Make "
        "each edit on every rank, with the same values and one seed. If one rank reads alone, have the "
        "others wait in a barrier right after it, or let it take a .clone() earlier."
    )
