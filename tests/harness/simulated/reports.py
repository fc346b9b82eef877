"""Takes what `native/` reports to the race check and to the counts."""

import torch

from tests.harness.simulated import counts, stock_races
from tests.harness.simulated.sites import Site
from tests.harness.simulated.streams import HOST, Access, Timeline

timeline = Timeline()
races = []  # Since the test began.
_library = torch.library.Library("simulated", "FRAGMENT")


def _reported(schema):
    def register(function):
        _library.define(function.__name__ + schema)
        _library.impl(function.__name__, function, "CPU")
        return function

    return register


@_reported("(str operation, int stream, int[] accesses) -> ()")
def launched(operation, stream, accesses):
    site = Site()
    counts.note("collectives" if operation.startswith("c10d::") else "operations", operation, site)
    _check(stream, operation, accesses, site)


@_reported("(int[] accesses) -> ()")
def host_accessed(accesses):
    _check(HOST, "pinned memory", accesses, Site())


@_reported("(int block, int life, int stream) -> ()")
def stream_recorded(block, life, stream):
    timeline.spare(block, life, stream)


@_reported("(int stream) -> int")
def event_recorded(stream):
    return timeline.record_event(stream)


@_reported("(int stream, int event) -> ()")
def stream_waited(stream, event):
    timeline.wait_for_event(stream, event)


@_reported("(int event) -> bool")
def event_queried(event):
    return timeline.is_done(event)


@_reported("(int event) -> ()")
def event_synchronized(event):
    counts.note("syncs", "an event", Site())
    timeline.wait_for_event(HOST, event)


@_reported("(int stream) -> ()")
def stream_synchronized(stream):
    counts.note("syncs", "a stream", Site())
    timeline.wait_for_stream(HOST, stream)


@_reported("() -> ()")
def device_synchronized():
    counts.note("syncs", "the device", Site())
    timeline.finish()


def _check(stream, operation, numbers, site):
    width = len(Access._fields)
    accesses = [Access(*numbers[start : start + width]) for start in range(0, len(numbers), width)]
    for race in timeline.launch(stream, operation, accesses, site):
        if name := stock_races.name_of(race):
            for active in counts.active:
                active.stock_races.add(name)
        else:
            races.append(race)
            for active in counts.active:
                active.unordered.append(race)
