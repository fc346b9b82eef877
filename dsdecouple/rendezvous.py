"""Where ranks tell each other what they have come for, so that some can serve what only others ask for.

A collective pairs with whatever the other ranks happen to call, and cannot be taken back. So the ranks first
meet in torch.distributed's key-value store, from which one that waits in vain can withdraw.
"""

import contextlib
import itertools
import json
import os
import threading
import time
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from dsdecouple.errors import RankMismatchError, UnsupportedError, listing
from dsdecouple.requirements import uses

uses(
    "torch",
    """
    distributed.ProcessGroup._device_types distributed.ProcessGroup._get_backend distributed.Store.clone
    distributed.distributed_c10d._get_default_store distributed.distributed_c10d._world.pg_map
    """,
)

PATIENCE = timedelta(minutes=3)
"""How long a request waits. It is less than NCCL's timeout, which would end the job without a cause."""
_MOMENT = timedelta(seconds=10)
BARRIER, ZERO_GRAD = "a barrier", "zero_grad()"
_WITHDRAWN = "withdrawn"
_KEYS = ("records", "count", "outcome")
_POLL = 0.001  # Seconds.

_Records = list[tuple[Any, list[int]]]
"""The different records of a round, each with its ranks. If all agree, only the first is named."""


class Turn(IntEnum):
    """Which request is served first, where ranks bring different ones."""

    EARLY, USUAL, LATE = range(3)


class Purpose(NamedTuple):
    """What a rank waits for. Ranks that wait for different things all raise."""

    call: str
    engine: int = 0
    """The number of the engine that it is a call of, if any."""


class Call(NamedTuple):
    """A request that all ranks have heard, and now carry out together."""

    service: str
    arguments: list[Any]
    first_rank: int
    """The lowest rank in the group that has asked for it."""
    stamps_agree: bool
    is_of_all: bool
    """Every rank has asked for it."""


class Servant(Protocol):
    """An object that each rank has under the same `key`."""

    key: str

    def stamp(self, service: str, arguments: Sequence[Any]) -> int:
        """A checksum of the state on which the ranks have to agree for this request."""

    def serve(self, call: Call) -> object:
        """Take part in what another rank has asked for."""


class Rendezvous:
    """The meetings of one set of ranks."""

    def __init__(self, ranks: tuple[int, ...], channel: str = "") -> None:
        self.ranks = ranks
        self.servants: weakref.WeakValueDictionary[str, Servant] = weakref.WeakValueDictionary()
        self._thread = threading.current_thread()
        self._own = ranks.index(dist.get_rank())
        # A launcher's store outlives a process group, and a restart of the job.
        run = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}.{_known.generation}"
        name = f"dsdecouple/{run}/{zlib.crc32(repr(ranks).encode())}{channel}"
        # A connection of its own, since a wait would block torch's other threads.
        self._store: Any = dist.distributed_c10d.PrefixStore(name, _default_store().clone())
        self.engine_numbers = itertools.count(1)
        self.updates_due: set[int] = set()
        """The engines in whose update some rank may be waiting. Not on them, since they may linger."""
        self.unapplied: set[int] = set()
        """The engines whose `zero_grad()` would skip an update."""
        self._may_be_asked = False
        self._round = self._latest = 0
        self._spent = range(0)
        """The rounds that every rank has left, and whose keys are still in the store."""

    @property
    def is_in_its_thread(self) -> bool:
        """Whether this is the thread that trains: the one that has last waited here."""
        return self._thread is threading.current_thread() or not self._thread.is_alive()

    def offer(self, servant: Servant) -> None:
        self.servants[servant.key] = servant

    def serve_at_the_end(self) -> None:
        self._may_be_asked = True

    def end(self) -> None:
        """Serve requests until every rank has come to its end, or none has asked for a while."""
        if not self._may_be_asked or len(self.ranks) == 1:
            return
        self._may_be_asked, left = False, [f"left/{rank}" for rank in range(len(self.ranks))]
        with contextlib.suppress(RuntimeError):  # The others may be busy for hours, or gone with the store.
            try:
                if not self._store.check(["ended"]):
                    self.wait(Purpose("the end of the script"), timeout=PATIENCE)
            finally:
                self._store.multi_set(["ended", left[self._own]], ["", ""])
            if self._own == 0:  # Its process may be the store's server.
                self._store.wait(left, _MOMENT)

    def wait(
        self,
        purpose: Purpose,
        report: Any = None,
        timeout: timedelta | None = None,
        is_needed: Callable[[], bool] = lambda: True,
    ) -> list[Any]:
        """Serve requests until every rank waits. Returns the different reports that they have brought.

        It ends early once a request has done the work that `is_needed`, since that rank will not come.
        """
        if torch._C._current_graph_task_id() == -1:
            self._thread = threading.current_thread()
        while is_needed():
            records = self._meet_all({"purpose": purpose, "report": report}, purpose.call, timeout)
            if any("request" in record for record, _ in records):
                self._serve_first(records, None)
                continue
            purposes = {Purpose(*record["purpose"]) for record, _ in records}
            if len(purposes) > 1 and sorted(each.call for each in purposes) != [BARRIER, ZERO_GRAD]:
                raise self._came_for_different_calls(records)
            zeroed = {each.engine for each in purposes if each.call == ZERO_GRAD}
            self.unapplied -= zeroed
            if len(purposes) == 1:
                self.updates_due -= zeroed
            if len(purposes) == 1 or purpose.call == ZERO_GRAD:  # The others may drop theirs later.
                return [record["report"] for record, _ in records]
        return []

    def ask(
        self, service: str, servant: Servant, what: str, *arguments: Any, turn: Turn = Turn.USUAL
    ) -> Call:
        """Wait until the other ranks are ready to serve this request. `what` names it for an error."""
        if not self.is_in_its_thread and torch._C._current_graph_task_id() == -1:
            raise UnsupportedError(
                f"A background thread {what}, of which each rank holds a part, and its collectives would "
                "cross those of the training loop. Give the thread a copy.deepcopy() of it."
            )
        request = [service, servant.key, *arguments]
        own = {"request": request, "turn": turn, "stamp": servant.stamp(service, arguments)}
        while True:
            if not (records := self._meet(own, PATIENCE)):
                raise _alone(what)
            if (call := self._serve_first(records, request)) is not None:
                return call

    def post(self, topic: str, message: Any) -> None:
        """Leave a message for the other ranks, without waiting."""
        self._store.append(topic, f"{json.dumps(message)}\n")

    def messages(self, topic: str, what: str) -> Iterator[Any]:
        """What each rank has posted under a topic, as it comes. This rank has posted there."""
        seen, deadline = 0, time.monotonic() + PATIENCE.total_seconds()
        while True:
            lines = self._store.get(topic).splitlines()
            yield from map(json.loads, lines[seen:])
            if (seen := len(lines)) == len(self.ranks):
                return
            if time.monotonic() > deadline:
                raise _alone(what)
            time.sleep(_POLL)

    def erase(self, topic: str) -> None:
        """Delete the messages of a topic that no rank will read again."""
        if self._own == 0:
            self._store.delete_key(topic)

    def _serve_first(self, records: _Records, own: object) -> Call | None:
        """Serve the request whose turn it is. If that is this rank's `own`, return it instead."""
        _, rank, request = min(
            (record["turn"], ranks[0], record["request"]) for record, ranks in records if "request" in record
        )
        service, key, *arguments = request
        servant, stamps_agree = self.servants.get(key), len(records) == 1
        if not stamps_agree:
            stamp = None if servant is None else servant.stamp(service, arguments)
            stamps_agree = len(self._meet_all(stamp, "a read")) == 1
        is_of_all = all(record.get("request") == request for record, _ in records)
        call = Call(service, arguments, rank, stamps_agree, is_of_all)
        if request == own:
            return call
        if servant is not None and stamps_agree:
            servant.serve(call)
        return None

    def _came_for_different_calls(self, records: _Records) -> RankMismatchError:
        by_purpose = defaultdict[Purpose, list[int]](list)
        for record, ranks in records:
            by_purpose[Purpose(*record["purpose"])] += [self.ranks[at] for at in ranks]
        are_several_engines = len({each.engine for each in by_purpose} - {0}) > 1
        parts = [
            f"rank{'s' * (len(ranks) > 1)} {listing([*map(str, sorted(ranks))])} to {each.call}"
            + (f" of engine {each.engine}" if are_several_engines and each.engine else "")
            for each, ranks in by_purpose.items()
        ]
        return RankMismatchError(
            f"The ranks have come to different calls: {'; '.join(parts)}. No weight has moved. Every rank "
            "has to make the same norms, clips and updates. To skip an update, decide by what is the same on "
            "every rank, such as the clip's norm, or all-reduce a flag first. A NaN needs no such check, "
            "since the update skips a gradient that is not finite."
        )

    def _meet_all(self, record: Any, call: str, timeout: timedelta | None = None) -> _Records:
        timeout = timeout or _timeout_of(None)
        if not (records := self._meet(record, timeout)):
            raise RankMismatchError(
                f"Rank {dist.get_rank()} has waited {timeout} in {call}, and some rank has not come. Every "
                "rank has to make the same barriers, norms, clips and updates."
            )
        return records

    def _meet(self, record: Any, patience: timedelta) -> _Records:
        """The ranks' different records. Nothing, if `patience` has run out."""
        if len(self.ranks) == 1:
            return [(json.loads(json.dumps(record)), [0])]
        while True:
            number, self._round = self._round, self._round + 1
            outcome, has_timed_out = self._attend(number, record, patience)
            if outcome != _WITHDRAWN:
                self._spent, self._latest = range(self._latest, number), number
                return [(json.loads(text), ranks) for text, ranks in json.loads(outcome).items()]
            if has_timed_out:
                return []

    def _attend(self, number: int, record: Any, patience: timedelta) -> tuple[str, bool]:
        """One round's outcome, which the last rank to arrive or the first to give up decides."""
        store, proposal, has_timed_out = self._store, _WITHDRAWN, False
        records, count, outcome = (f"{number}/{name}" for name in _KEYS)
        store.append(records, f"{self._own} {json.dumps(record)}\n")
        arrived = store.add(count, 1)
        if arrived == len(self.ranks):
            proposal = _summary(store.compare_set(records, "", ""))  # A get() takes two round trips.
        else:
            for key in (f"{spent}/{name}" for spent in self._spent for name in _KEYS if arrived == 1):
                store.delete_key(key)
            try:
                store.wait([outcome], patience)
            except RuntimeError:  # Each kind of store has its own for a timeout.
                has_timed_out = True
        return store.compare_set(outcome, "", proposal).decode(), has_timed_out


def _summary(lines: bytes) -> str:
    ranks_by_record = defaultdict(list)
    for line in lines.decode().splitlines():
        rank, _, record = line.partition(" ")
        ranks_by_record[record].append(int(rank))
    named = 1 if len(ranks_by_record) == 1 else None
    listed = {record: sorted(ranks)[:named] for record, ranks in ranks_by_record.items()}
    return json.dumps(dict(sorted(listed.items(), key=lambda item: item[1])))


def _alone(what: str) -> RankMismatchError:
    return RankMismatchError(
        f"Rank {dist.get_rank()} {what}, of which each rank holds a part, and the others have not come "
        f"within {PATIENCE.seconds} s. Make this call on every rank, or have the others wait right after it "
        "in a barrier, such as accelerator.wait_for_everyone()."
    )


def _default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


class _Known:
    """Every `Rendezvous` of the present world. None is ever dropped, since ranks would differ in when."""

    def __init__(self) -> None:
        self.generation = 0
        self._world: weakref.ref[Any] | None = None
        self._by_ranks: dict[tuple[int, ...], Rendezvous] = {}
        self.side_channels: dict[str, Rendezvous] = {}

    def by_ranks(self) -> dict[tuple[int, ...], Rendezvous]:
        is_in_use = self._by_ranks or self.side_channels
        if is_in_use and (self._world is None or self._world() is not dist.group.WORLD):
            self._by_ranks, self.side_channels, self.generation = {}, {}, self.generation + 1
        if not self._by_ranks and dist.is_initialized():
            self._world = weakref.ref(dist.group.WORLD)
        return self._by_ranks


_known = _Known()


def of_group(group: Any) -> Rendezvous:
    """The rendezvous of a process group. From its first call, which all its ranks make, barriers attend."""
    ranks, known = _ranks_of(group), _known.by_ranks()
    if ranks not in known:
        known[ranks] = Rendezvous(ranks)
    return known[ranks]


def side_channel(name: str) -> Rendezvous:
    """A rendezvous of all ranks that no barrier attends, and in which nothing is served."""
    _known.by_ranks()
    if name not in _known.side_channels:
        _known.side_channels[name] = Rendezvous(_ranks_of(None), name)
    return _known.side_channels[name]


def within(group: Any = None) -> list[Rendezvous]:
    """Those whose ranks are all in this process group, by default the world. Requests go to the first."""
    known = sorted(_known.by_ranks().values(), key=lambda each: -len(each.ranks))
    if group is None or not known:
        return known
    ranks = set(_ranks_of(group))
    return [each for each in known if ranks.issuperset(each.ranks)]


def serve_others(call: str, group: Any = None, timeout: timedelta | None = None) -> None:
    """Serve requests until all ranks of the group have come to this call, ahead of its collective."""
    for each in within(group):
        if each.is_in_its_thread:  # Another's barriers come in no fixed order.
            each.wait(Purpose(call), timeout=timeout or _timeout_of(group))


def is_alive(group: Any) -> bool:
    return group in dist.distributed_c10d._world.pg_map


def _timeout_of(group: Any) -> timedelta:
    """How long a collective of this process group would wait."""
    group = group or dist.group.WORLD
    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    timeouts: list[timedelta] = [
        each._timeout for each in options if each is not None
    ]  # Not all backends say.
    return max(timeouts, default=_default_store().timeout)


def _ranks_of(group: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
