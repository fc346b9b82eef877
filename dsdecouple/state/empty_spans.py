"""When each ZeRO-3 parameter of one element was empty. `backprop/scalars.py` finds losses that used one."""

import threading
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from operator import attrgetter

from torch import Tensor

from dsdecouple.backend.params import is_gathered

_SPANS_PAST_UPDATE = 256  # About one for each forward. Few graphs outlast an update.


class EmptySpans:
    """The spans in which each was empty, in the sequence numbers that autograd gives its nodes."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.spans: dict[int, list[range]] = {id(param): [] for param in params}
        """The times when each parameter was empty, by its `id`."""
        self._sampled: int | None = None
        self._thread: threading.Thread | None = None
        self._updates = 0
        self._is_comparable = True
        """All numbers are from one thread. Each has its own, and a node does not tell its thread."""

    def sample(self, params: Mapping[int, Tensor], updates: int, now: int) -> None:
        """Note that what is empty now has been so since the last sample."""
        if updates != self._updates:
            for spans in self.spans.values():
                spans[:] = spans[-_SPANS_PAST_UPDATE:] if self._is_comparable else []
            self._updates, self._is_comparable = updates, True
        start = self._sampled
        self._is_comparable &= self._thread in (None, threading.current_thread())
        self._sampled, self._thread = now, threading.current_thread()
        if self._is_comparable and start is not None and now > start:
            for key, spans in self.spans.items():
                if not is_gathered(params[key]):
                    first = spans.pop().start if spans and spans[-1].stop == start else start
                    spans.append(range(first, now))

    def was_empty(self, param: Tensor, time: int) -> bool:
        spans = self.spans[id(param)]
        begun = bisect_right(spans, time, key=attrgetter("start"))
        return self._is_comparable and begun > 0 and time in spans[begun - 1]
