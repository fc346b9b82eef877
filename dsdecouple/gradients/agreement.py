"""What the ranks tell each other about one engine's gradient, without a collective.

That is the call which each has come to, its edits of `.grad`, and the parameters that it has left unused.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager

from dsdecouple import rendezvous
from dsdecouple.backend.parallelism import all_ranks, has_split_params, holders_of
from dsdecouple.backend.store import Store
from dsdecouple.errors import RankMismatchError, listing
from dsdecouple.overrides import added
from dsdecouple.rendezvous import Purpose, Rendezvous
from dsdecouple.weights.stamps import Fact, Stamps

_ORIGIN = "origin"  # In place of a parameter's index.


class Agreement:
    """One engine's meetings. Until `start()`, they only serve the other ranks' reads of weights."""

    rendezvous: Rendezvous

    def __init__(self, store: Store) -> None:
        self._store = store
        self.number = 0
        """The engine's, which is the same on every rank, from `start()` on."""
        self.meetings = 0
        self.allows_edits = False
        """No rank is still reading the gradient as it was at the last meeting or backward."""
        self.are_together = False
        self._reductions = 0
        self._topics: list[str] = []
        """Those under which this rank has posted, and that are still in the store."""
        self._replicas: dict[int, Rendezvous] = {}
        """For each expert or slice that only some ranks have, those ranks."""
        self.forget()

    def start(self) -> None:
        """All ranks call this."""
        if self.number:
            return
        engine = self._store.engine
        self.rendezvous = rendezvous.of_group(all_ranks(engine))
        self.number = next(self.rendezvous.engine_numbers)
        self.find_replicas()

    def find_replicas(self) -> None:
        engine, self._replicas = self._store.engine, {}
        for index, param in enumerate(self._store.params) if has_split_params(engine) else ():
            if (replicas := rendezvous.of_group(holders_of(engine, param))) is not self.rendezvous:
                self._replicas[index] = replicas

    def forget(self) -> None:
        """Forget the gradient, which has been dropped."""
        self._stamps = defaultdict[Rendezvous, Stamps](Stamps)
        self._torn: list[str] = []
        """The parameters of which the ranks have been found to hold parts of different gradients."""
        self._was_applied, self._sums = False, 0
        self._has_posted = self._has_lone_reads = False

    # Calls.

    def meet(self, call: str) -> None:
        """Wait for all ranks, and raise unless they make this call too, and have made the same edits."""
        if self.are_together:
            return
        if not self.number:
            rendezvous.serve_others(call)
            return
        purpose = Purpose(call, self.number)
        keys = self._stamps[self.rendezvous].compare(self.rendezvous, purpose, {_ORIGIN: [self.origin]})
        self._have_met()
        if self._replicas:
            for each in dict.fromkeys(self._replicas.values()):
                keys |= self._stamps[each].compare(each, purpose, {})
            keys.update(*self.rendezvous.wait(purpose, sorted(keys)))
        if keys:
            everything = range(len(self._store.params))
            self._torn = self._store.names_of(everything if _ORIGIN in keys else [*map(int, keys)])
        self.require_intact()

    def meet_if(self, call: str, is_needed: Callable[[], bool]) -> bool:
        """Wait for all ranks ahead of a collective that a read may spare them. Returns whether it is due."""
        if self.must_meet:
            self.rendezvous.wait(Purpose(call, self.number), is_needed=is_needed)
        elif not self.are_together and is_needed():
            rendezvous.serve_others(call)
        return is_needed()

    def on_any_rank(self, condition: bool) -> bool:
        return any(self.rendezvous.wait(Purpose("an edit of the gradient", self.number), condition))

    def together(self) -> AbstractContextManager[None]:
        """A block that all ranks are known to run, and in which they need not meet."""
        return added(self, are_together=True)

    @property
    def must_meet(self) -> bool:
        return bool(self.number) and not self.are_together

    def backward_coming(self) -> None:
        """Meet any rank that has gone to an update instead, and that would miss the backward's reduction."""
        if self.must_meet and self.rendezvous.updates_due:
            self.rendezvous.wait(Purpose("a further backward"))
            self.rendezvous.updates_due.clear()
            self._have_met()

    def backward_began(self) -> None:
        self.allows_edits = self._has_posted = False
        if self.number:
            self.rendezvous.unapplied.discard(self.number)

    def note_shared(self) -> None:
        """Note that all ranks have looked at the gradient, and may decide on an update by it."""
        if self.number and not self._was_applied:
            self.rendezvous.unapplied.add(self.number)

    def reduced(self) -> None:
        """Note that an update may come next, and post the usage for a rank that looks at `.grad` first."""
        if not self.number:
            return
        self.rendezvous.updates_due.add(self.number)
        self.rendezvous.unapplied.add(self.number)
        usage, self._reductions = self._store.reduction.usage, self._reductions + 1
        if usage.in_doubt and not (self._has_posted or self._replicas):
            self._has_posted = True
            self._topics.append(f"unused/{self.number}/{self._reductions}")
            self._unused: set[int] | None = None
            self.rendezvous.post(self._topics[-1], sorted(usage.in_doubt - usage.reached))

    def zero_grad_coming(self, *, is_interrupted: bool) -> None:
        """Meet any rank that has gone to an update instead."""
        if self.must_meet and (is_interrupted or self.number in self.rendezvous.unapplied):
            # After an exception on this rank alone, the others are stuck in the backward.
            timeout = rendezvous.PATIENCE if is_interrupted else None
            self.rendezvous.wait(Purpose(rendezvous.ZERO_GRAD, self.number), timeout=timeout)

    def updated(self, *, had_gradient: bool) -> None:
        self._was_applied, self.allows_edits = had_gradient, True
        if self.number:
            self.rendezvous.updates_due.discard(self.number)
            self.rendezvous.unapplied.discard(self.number)

    def allow_edits(self) -> None:
        self.allows_edits = not self._has_lone_reads

    def note_lone_read(self) -> None:
        """Have each edit of this gradient wait, since more such reads may come between them."""
        self._has_lone_reads = True

    # Edits and usage.

    @property
    def origin(self) -> str:
        """What has gone into the gradient since `zero_grad()`, which some ranks may have left out."""
        return repr((self._was_applied, self._sums))

    def note_summed(self) -> None:
        self._sums += 1

    def replicas_of(self, index: int) -> Rendezvous:
        return self._replicas.get(index, self.rendezvous)

    def stamps_of(self, index: int) -> Stamps:
        """Where this parameter's edits are noted, under `str(index)`."""
        return self._stamps[self.replicas_of(index)]

    def stamp(self, indices: Collection[int], among: Rendezvous) -> int:
        """A checksum of the edits of those of these parameters that just these ranks have in common."""
        return self._stamps[among].stamp(
            *(str(at) for at in sorted(indices) if self.replicas_of(at) is among)
        )

    def note_replaced(self, index: int, fact: Fact) -> None:
        if self.number:
            self.stamps_of(index).forget(str(index))
            self.stamps_of(index).note(str(index), [fact])

    def require_intact(self) -> None:
        if self._torn:
            by_hand = " A norm summed by hand has only this rank's experts or slices: use clip_grad_norm_()."
            raise RankMismatchError(
                f"The .grad of {listing(self._torn)} differs between ranks, and under ZeRO each applies only "
                "a part. Edit or clear .grad in the same way on every rank, with one seed for any noise, and "
                "all-reduce a tensor before you assign it. To go on, call zero_grad() on every rank."
                f"{by_hand if self._replicas else ''}"
            )

    @property
    def has_unposted_usage(self) -> bool:
        """Whether it takes a collective to learn which of the parameters in doubt some rank has used."""
        return bool(self._store.reduction.usage.in_doubt) and not self._has_posted

    def unused(self) -> Collection[int] | None:
        """The parameters in doubt that no rank has used, or None if the ranks have not posted that."""
        if not self._has_posted:
            return None
        if self._unused is None:
            unused = set(range(len(self._store.params)))
            for own in self.rendezvous.messages(self._topics[-1], "reads a .grad"):
                if not (unused := unused.intersection(own)):
                    break
            self._unused = unused
        return self._unused

    def _have_met(self) -> None:
        self.meetings, self.allows_edits = self.meetings + 1, False
        while len(self._topics) > 1:
            self.rendezvous.erase(self._topics.pop(0))
