"""Hands gradients to ZeRO's buckets in one order on every rank, whatever order they arrive in.

The first backward is *negotiated*: the ranks tell each other what has arrived, and so learn the order.
Later ones follow that order without a word, and hand over zeros for a parameter that has not come. If it
comes after all, it is *late*, and waits for the next backward or for the next look at the gradient.

A collective that the model makes in its backward is a *pause*: all ranks come to it having handed over the
same gradients, or a reduction on one rank would meet it on another.
"""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol, TypeAlias

import deepspeed.comm as dist
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from dsdecouple.devices.transfers import upload
from dsdecouple.overrides import added

Entry: TypeAlias = tuple[int, int]
"""The position of an engine among those of a backward, and the index of one of its parameters."""
IsComing: TypeAlias = Callable[[Tensor], bool | None]
"""Whether the backward reaches a parameter, or None if its graph does not tell."""

# What may wait for a parameter that has not come, as a share of the gradient. At most a bucket does.
_BACKLOG = 1 / 32
NOWHERE = object()


class Buckets(Protocol):
    """One engine's gradient buckets, as a `Stream` uses them."""

    number: int
    params: Sequence[Tensor]
    sizes: Sequence[int]
    bucket_size: int
    group: ProcessGroup
    device: torch.device
    schedules: "dict[tuple[int, ...], Schedule]"
    stream: "Stream | None"
    unreduced: set[int]
    has_branches: bool

    def backward_order(self) -> list[int]: ...
    def held(self) -> Collection[int]: ...
    def hand_over(self, indices: Sequence[int]) -> None: ...
    def hold_local_gradients(self) -> None: ...
    def backward_ended(self, *, was_negotiated: bool, was_off: bool) -> None: ...
    def interrupting(self, leaf: object) -> AbstractContextManager[None]: ...
    def flush(self) -> None: ...


@dataclass
class Schedule:
    """The order of gradients and pauses that has been learned for one combination of engines."""

    order: list[Entry]
    pauses: list[int] = field(default_factory=list)
    """For each pause, how many entries of the order come before it."""
    negotiations_due: int = 1
    _surprises: int = 0
    # These are this rank's own. They decide when it hands a gradient over, never in which order.
    optional: set[Entry] = field(default_factory=set)
    """The parameters whose gradient has failed to come in some backward."""
    visible: set[Entry] = field(default_factory=set)
    """The parameters that the graph has shown, so no reentrant checkpoint is likely to hide them."""
    repeating: set[Entry] = field(default_factory=set)
    """The parameters whose gradient has come twice in a backward, as from two reentrant checkpoints."""

    def renegotiate(self) -> None:
        """Negotiate the order again, for longer each time, since the late branch may be a rare one."""
        self._surprises += 1
        self.negotiations_due = 2**self._surprises

    def learn(self, places: dict[Entry, int], pauses: Sequence[int]) -> None:
        """Adopt a negotiated order. A parameter that did not come stays behind the one before it."""
        keys, place = {}, -1
        for entry in self.order:
            keys[entry] = place = places.get(entry, place)
        self.order.sort(key=lambda entry: (keys[entry], entry not in places))
        self.pauses = [bisect.bisect(self.order, pause, key=keys.__getitem__) for pause in pauses]
        self.negotiations_due -= 1


def begin(engines: Sequence[Buckets], is_coming: IsComing) -> "Stream":
    """Start one stream for all engines of a backward, since their collectives share a process group."""
    key = tuple(engine.number for engine in engines)
    if key not in engines[0].schedules:
        order = [(at, index) for at, engine in enumerate(engines) for index in engine.backward_order()]
        schedule = Schedule(order)
        for engine in engines:
            engine.schedules[key] = schedule
    schedule = engines[0].schedules[key]
    return (_Negotiated if schedule.negotiations_due else _Fixed)(engines, schedule, is_coming)


class Stream(ABC):
    """Hands the gradients of one backward to the engines' buckets, in the same order on every rank."""

    def __init__(self, engines: Sequence[Buckets], schedule: Schedule, is_coming: IsComing) -> None:
        self._engines, self._schedule, self._is_coming = engines, schedule, is_coming
        self._position_of = {engine: at for at, engine in enumerate(engines)}
        self._queue = [entry for entry in schedule.order if entry[1] in engines[entry[0]].unreduced]
        share = _BACKLOG * sum(sum(engine.sizes) for engine in engines)
        self._limit = min(share, *(engine.bucket_size for engine in engines))
        self._arrived: set[Entry] = set()
        self._waiting: dict[Entry, None] = {}  # In order of arrival.
        self._backlog = 0
        self.paused_at: object = NOWHERE
        """The node of the latest pause, unless a gradient has come since."""
        self.is_reducing = False
        """Whether the collectives that are made now are the buckets' own."""
        self.cleanup = ExitStack()
        for engine in engines:
            engine.stream = self

    def takes(self, engine: Buckets, index: int) -> bool:
        """Claim this gradient's turn if it is next, and return whether the caller is to hand it over.

        This is all that a model without branches needs.
        """
        return False

    def arrived(self, engine: Buckets, index: int) -> None:
        """Record that the engine holds this gradient, and hand over whatever is now due."""
        entry = self._position_of[engine], index
        if entry in self._arrived:
            self._schedule.repeating.add(entry)
        self._arrived.add(entry)
        self._take(entry)

    def pause_at(self, node: object) -> None:
        """Bring all ranks to the same point in the order, before a collective of this node of the graph.

        None stands for a callback at the end. One pause serves an inner node until a gradient comes, since
        ranks can differ in their number of sends. Elsewhere each collective has its own, since ranks start
        DDP's buckets from different hooks.
        """
        is_inner = bool(getattr(node, "next_functions", ()))
        if self.is_reducing or (is_inner and node is self.paused_at):
            return
        self.paused_at = node
        with added(self, is_reducing=True), ExitStack() as stack:
            for engine in self._engines:
                stack.enter_context(engine.interrupting(getattr(node, "variable", None)))
            self._pause()

    def finish(self) -> None:
        self.cleanup.close()
        if self._engines[0].stream is self:
            self._schedule.optional.update(itertools.filterfalse(self._arrived.__contains__, self._queue))
            self._drain()
            if len(self._engines) > 1:  # Their epilogues need not run in the same order on every rank.
                for engine in self._engines:
                    engine.flush()

    def abandon(self) -> None:
        self.cleanup.close()
        for engine in self._engines:
            if engine.stream is self:
                engine.stream = None

    @abstractmethod
    def _pause(self) -> None: ...

    @abstractmethod
    def _take(self, entry: Entry) -> None: ...

    @abstractmethod
    def _drain(self) -> None: ...

    def _size(self, entry: Entry) -> int:
        return self._engines[entry[0]].sizes[entry[1]]

    def _is_in_graph(self, entry: Entry) -> bool | None:
        return self._is_coming(self._engines[entry[0]].params[entry[1]])

    def _wait(self, entry: Entry) -> None:
        self._backlog += 0 if entry in self._waiting else self._size(entry)
        self._waiting.pop(entry, None)
        self._waiting[entry] = None

    def _hand_over(self, entries: Sequence[Entry]) -> None:
        for at, own in itertools.groupby(entries, key=lambda entry: entry[0]):
            self._engines[at].hand_over([index for _, index in own])
        for entry in entries:
            if entry in self._waiting:
                del self._waiting[entry]
                self._backlog -= self._size(entry)


class _State(IntEnum):
    DONE, PAUSED, RUNNING = range(3)


class _Negotiated(Stream):
    """A stream in which the ranks agree on the order through collectives, and so learn it."""

    def __init__(self, engines: Sequence[Buckets], schedule: Schedule, is_coming: IsComing) -> None:
        super().__init__(engines, schedule, is_coming)
        self._places: dict[Entry, int] = {}
        self._pauses: list[int] = []
        self._count = itertools.count()
        for engine in engines:
            engine.hold_local_gradients()

    def _pause(self) -> None:
        while self._round(_State.PAUSED) is _State.RUNNING:
            pass
        self._pauses.append(next(self._count))

    def _take(self, entry: Entry) -> None:
        self._wait(entry)
        if self._backlog > self._limit:
            self._round(_State.RUNNING)

    def _drain(self) -> None:
        while self._round(_State.DONE) is not _State.DONE:
            pass
        self._schedule.learn(self._places, self._pauses)
        self._schedule.visible.update(filter(self._is_in_graph, self._arrived))
        for engine in self._engines:
            engine.backward_ended(was_negotiated=True, was_off=False)

    def _round(self, state: _State) -> _State:
        """Hand over what any rank has. Returns the state of the rank that is furthest from the end."""
        order, first = self._schedule.order, self._engines[0]
        turns = {entry: turn for turn, entry in enumerate(self._waiting, 2)}
        if state is _State.DONE:  # What is left from earlier backwards says nothing about the order.
            held = {(at, index): 1 for at, engine in enumerate(self._engines) for index in engine.held()}
            turns = held | turns
        message = upload([*(turns.get(entry, 0) for entry in order), state], torch.int32, first.device)
        dist.all_reduce(message, op=dist.ReduceOp.MAX, group=first.group)
        *agreed, slowest = message.tolist()
        due = sorted((turn, entry) for turn, entry in zip(agreed, order, strict=True) if turn)
        self._hand_over([entry for _, entry in due])
        self._places.update({entry: next(self._count) for turn, entry in due if turn > 1})
        return _State(slowest)


class _Fixed(Stream):
    """A stream that follows the learned order, with no collective of its own."""

    def __init__(self, engines: Sequence[Buckets], schedule: Schedule, is_coming: IsComing) -> None:
        super().__init__(engines, schedule, is_coming)
        self._next = 0
        self._ahead = set(self._queue)
        self._has_branches = any(engine.has_branches for engine in engines)
        order = schedule.order if schedule.pauses else ()
        queued = [0, *itertools.accumulate(entry in self._ahead for entry in order)]
        self._stops = [queued[pause] for pause in schedule.pauses]
        self._pauses = 0
        self._stop = self._next_stop()
        """How much of the queue may go before the next pause."""

    def _next_stop(self) -> int:
        return self._stops[self._pauses] if self._pauses < len(self._stops) else len(self._queue)

    def _pause(self) -> None:
        # At one that the schedule lacks, ranks that differ can agree on no place but the end of the queue.
        if self._pauses < len(self._stops) or self._has_branches:
            self._advance(self._stop)
        self._pauses += 1
        self._stop = self._next_stop()

    def takes(self, engine: Buckets, index: int) -> bool:
        entry = self._position_of[engine], index
        is_next = self._next < self._stop and self._queue[self._next] == entry
        if not is_next or self._waiting or entry in self._schedule.repeating:
            return False
        self._next += 1
        self._ahead.remove(entry)
        self._arrived.add(entry)
        return True

    def _take(self, entry: Entry) -> None:
        if entry not in self._ahead or entry in self._schedule.repeating:
            return
        self._wait(entry)
        while self._waiting and (end := self._end_of_gap()) is not None:
            self._advance(end + 1)

    def _end_of_gap(self) -> int | None:
        """Where the next waiting gradient is, if it is time to go on without those before it.

        That is when more memory is waiting for them than they would hold themselves if they came late.
        """
        spare = self._backlog - self._limit
        for position in range(self._next, self._stop):
            entry = self._queue[position]
            if entry in self._waiting:
                return position
            if spare > 0:
                spare -= self._risk(entry)
            if spare <= 0:
                break
        return None

    def _risk(self, entry: Entry) -> int:
        schedule, is_coming = self._schedule, self._is_in_graph(entry)
        if is_coming is False or (entry in schedule.repeating and entry in self._arrived):
            return 0
        is_unlikely = is_coming is None and (entry in schedule.optional or entry in schedule.visible)
        return 0 if is_unlikely else self._size(entry)

    def _advance(self, end: int) -> None:
        entries, self._next = self._queue[self._next : end], end
        self._ahead.difference_update(entries)
        self._hand_over(entries)

    def _drain(self) -> None:
        self._advance(len(self._queue))
        for engine in self._engines:
            engine.backward_ended(was_negotiated=False, was_off=self._pauses != len(self._stops))
