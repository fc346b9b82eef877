"""Finds two uses of the same memory, one of them a write, that nothing puts in order.

Every launch takes the next number. A *clock* says, for each stream, up to which number its work is known to
be done. Each stream has a clock, and so have each event and the host. Waiting merges one into another.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple

from tests.harness.simulated.sites import Site

HOST = None  # In place of a stream.


class Access(NamedTuple):
    block: int
    life: int  # Goes up when the block is freed and handed out again.
    start: int
    end: int
    writes: int


class Use(NamedTuple):
    access: Access
    stream: int | None
    number: int
    operation: str
    site: Site

    def __str__(self):
        who = "the host" if self.stream is HOST else f"stream {self.stream}"
        return f"{who} {'writes' if self.access.writes else 'reads'} in {self.operation} at {self.site}"


class Race(NamedTuple):
    earlier: Use
    later: Use

    def __str__(self):
        is_reuse = self.earlier.access.life != self.later.access.life
        return f"{self.earlier}\n  {'the memory is freed and reused' if is_reuse else 'then'}\n{self.later}"


class Timeline:
    def __init__(self):
        self._numbers = itertools.count(1)
        self._clocks = defaultdict(dict)  # By stream.
        self._events = {}
        self._uses = defaultdict(dict)  # By block and then by stream, oldest first.
        self._spared = set()  # The (block, life, stream) of each `record_stream`.

    def launch(self, stream, operation, accesses, site):
        """Returns the races that it runs into."""
        number = next(self._numbers)
        clock = self._clock(stream)
        if stream is not HOST:
            clock[stream] = number
        races = []
        for access in accesses:
            use = Use(access, stream, number, operation, site)
            races += [Race(earlier, use) for earlier in self._conflicts(access, clock)]
            if stream is not HOST:  # The host is done before it launches anything else.
                self._uses[access.block].setdefault(stream, []).append(use)
        return races

    def record_event(self, stream):
        event = next(self._numbers)
        self._events[event] = dict(self._clock(stream))
        return event

    def wait_for_event(self, stream, event):
        _merge(self._clocks[stream], self._events.get(event, {}))

    def wait_for_stream(self, stream, other):
        _merge(self._clocks[stream], self._clocks[other])

    def is_done(self, event):
        """Only once the host has waited for it: the device is as slow as it may be."""
        known = self._clocks[HOST]
        return all(known.get(stream, 0) >= number for stream, number in self._events.get(event, {}).items())

    def spare(self, block, life, stream):
        """The allocator will not hand the block out again before this stream is done with it."""
        self._spared.add((block, life, stream))

    def finish(self):
        """All work is done, so none of it can race with what comes later."""
        for record in (self._clocks, self._events, self._uses, self._spared):
            record.clear()

    def _clock(self, stream):
        """Whatever is queued now comes after all that the host has waited for."""
        self.wait_for_stream(stream, HOST)
        return self._clocks[stream]

    def _conflicts(self, access, clock):
        """The latest from each stream."""
        for stream, uses in self._uses[access.block].items():
            for use in reversed(uses):
                if use.number <= clock.get(stream, 0):
                    break
                other = use.access
                overlaps = other.start < access.end and access.start < other.end
                is_spared = other.life != access.life and (other.block, other.life, stream) in self._spared
                if overlaps and (other.writes or access.writes) and not is_spared:
                    yield use
                    break


def _merge(clock, other):
    for stream, number in other.items():
        if number > clock.get(stream, 0):
            clock[stream] = number
