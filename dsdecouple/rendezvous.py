"""Where ranks tell each other what they have come for, so that some can serve what only others ask for.

A collective pairs with whatever the other ranks happen to call, and cannot be taken back. So the ranks first
meet in torch.distributed's key-value store, from which one that waits in vain can withdraw.
"""

import contextlib
import json
import os
import threading
import weakref
import zlib
from collections import defaultdict
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from dsdecouple.errors import RankMismatchError, UnsupportedError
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
_WITHDRAWN = "withdrawn"
_KEYS = ("records", "count", "outcome")


class Call(NamedTuple):
    """A request that all ranks have heard, and now carry out together."""

    service: str
    first_rank: int
    """The lowest rank in the group that has asked for it."""
    stamps_agree: bool


class Servant(Protocol):
    """An object that each rank has under the same `key`."""

    key: str

    def stamp(self) -> int:
        """A checksum of its state, on which the ranks have to agree."""

    def serve(self, call: Call) -> None:
        """Take part in what another rank has asked for."""


class Rendezvous:
    """The meetings of one set of ranks."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks
        self.servants: weakref.WeakValueDictionary[str, Servant] = weakref.WeakValueDictionary()
        self._thread = threading.current_thread()
        self._own = ranks.index(dist.get_rank())
        # A launcher's store outlives a process group, and a restart of the job.
        run = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}.{_known.generation}"
        name = f"dsdecouple/{run}/{zlib.crc32(repr(ranks).encode())}"
        # A connection of its own, since a wait would block torch's other threads.
        self._store: Any = dist.distributed_c10d.PrefixStore(name, _default_store().clone())
        self._may_be_asked = False
        self._round = self._latest = 0
        self._spent = range(0)
        """The rounds that every rank has left, and whose keys are still in the store."""

    @property
    def is_in_its_thread(self) -> bool:
        """Whether this is the thread that trains: the one that has last waited here."""
        return self._thread is threading.current_thread() or not self._thread.is_alive()

    def offer(self, servant: Servant) -> None:
        self.servants[servant.key], self._may_be_asked = servant, True

    def end(self) -> None:
        """Serve requests until every rank has come to its end, or none has asked for a while."""
        if not self._may_be_asked or len(self.ranks) == 1:
            return
        self._may_be_asked, left = False, [f"left/{rank}" for rank in range(len(self.ranks))]
        with contextlib.suppress(RuntimeError):  # The others may be busy for hours, or gone with the store.
            try:
                if not self._store.check(["ended"]):
                    self.wait(timeout=PATIENCE)
            finally:
                self._store.multi_set(["ended", left[self._own]], ["", ""])
            if self._own == 0:  # Its process may be the store's server.
                self._store.wait(left, _MOMENT)

    def wait(self, report: Any = None, timeout: timedelta | None = None) -> list[Any]:
        """Serve requests until every rank waits. Returns the different reports that they have brought."""
        self._thread = threading.current_thread()
        while True:
            records = self._meet_all({"report": report}, timeout)
            requests = [record for record, _ in records if "request" in record]
            if not requests:
                return [record["report"] for record, _ in records]
            self._serve_first(records, None)

    def ask(self, service: str, servant: Servant, what: str) -> Call:
        """Wait until the other ranks are ready to serve this request. `what` names it for an error."""
        if not self.is_in_its_thread and torch._C._current_graph_task_id() == -1:
            raise UnsupportedError(
                f"A background thread {what}, of which each rank holds a part, and its collectives would "
                "cross those of the training loop. Give the thread a copy.deepcopy() of the state dict."
            )
        own = {"request": [service, servant.key], "stamp": servant.stamp()}
        while True:
            if not (records := self._meet(own, PATIENCE)):
                raise RankMismatchError(
                    f"Rank {dist.get_rank()} {what}, of which each rank holds a part, and the others have "
                    f"not come within {PATIENCE.seconds} s. Make this call on every rank, or have the others "
                    "wait right after it in a barrier, such as accelerator.wait_for_everyone()."
                )
            if (call := self._serve_first(records, own["request"])) is not None:
                return call

    def _serve_first(self, records: list[tuple[Any, int]], own: object) -> Call | None:
        """Serve the lowest rank's request. If that is this rank's `own`, return it instead."""
        request, rank = next((record["request"], rank) for record, rank in records if "request" in record)
        service, key = request
        servant, is_unanimous = self.servants.get(key), len(records) == 1
        stamps_agree = is_unanimous or len(self._meet_all(None if servant is None else servant.stamp())) == 1
        call = Call(service, rank, stamps_agree)
        if request == own:
            return call
        if servant is not None and stamps_agree:
            servant.serve(call)
        return None

    def _meet_all(self, record: Any, timeout: timedelta | None = None) -> list[tuple[Any, int]]:
        timeout = timeout or _timeout_of(None)
        if not (records := self._meet(record, timeout)):
            raise RankMismatchError(
                f"Rank {dist.get_rank()} has waited {timeout} in a barrier, a norm or an update, and some "
                "rank has not come. Every rank has to make these calls."
            )
        return records

    def _meet(self, record: Any, patience: timedelta) -> list[tuple[Any, int]]:
        """The ranks' different records, each with its lowest rank. Nothing, if `patience` has run out."""
        if len(self.ranks) == 1:
            return [(record, 0)]
        while True:
            number, self._round = self._round, self._round + 1
            outcome, has_timed_out = self._attend(number, record, patience)
            if outcome != _WITHDRAWN:
                self._spent, self._latest = range(self._latest, number), number
                return [(json.loads(text), rank) for text, rank in json.loads(outcome).items()]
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
    lowest = {record: min(ranks) for record, ranks in ranks_by_record.items()}
    return json.dumps(dict(sorted(lowest.items(), key=lambda item: item[1])))


def _default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


class _Known:
    """Every `Rendezvous` of the present world. None is ever dropped, since ranks would differ in when."""

    def __init__(self) -> None:
        self.generation = 0
        self._world: weakref.ref[Any] | None = None
        self._by_ranks: dict[tuple[int, ...], Rendezvous] = {}

    def by_ranks(self) -> dict[tuple[int, ...], Rendezvous]:
        if self._by_ranks and (self._world is None or self._world() is not dist.group.WORLD):
            self._by_ranks, self.generation = {}, self.generation + 1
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


def within(group: Any = None) -> list[Rendezvous]:
    """Those whose ranks are all in this process group, by default the world."""
    known = list(_known.by_ranks().values())
    if group is None or not known:
        return known
    ranks = set(_ranks_of(group))
    return [each for each in known if ranks.issuperset(each.ranks)]


def serve_others(group: Any = None, timeout: timedelta | None = None) -> None:
    """Serve requests until all ranks of the group have come here. Call it ahead of their collective."""
    for each in within(group):
        if each.is_in_its_thread:  # Another's barriers come in no fixed order.
            each.wait(timeout=timeout or _timeout_of(group))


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
