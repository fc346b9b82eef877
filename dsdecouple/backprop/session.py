"""One run of autograd on behalf of `backward`, as the hooks that it fires see it."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from dsdecouple import registry
from dsdecouple.backprop import graph, lifecycle
from dsdecouple.backprop.targets import Targets, accumulation_steps
from dsdecouple.state import INTERRUPTED, EngineState

_KEY = "dsdecouple.session"


def current() -> "Session | None":
    """The session that this code runs for, also on autograd's device threads, but on no other."""
    session: Session | None = torch._C._get_obj_in_tls(_KEY)[0] if torch._C._is_key_in_tls(_KEY) else None
    return session


def _make_current(session: "Session | None") -> None:
    holder = [session]  # A new object, whose references no other thread can change.
    references = sys.getrefcount(holder)
    torch._C._stash_obj_in_tls(_KEY, holder)
    if sys.getrefcount(holder) == references:  # torch 2.10 takes no reference, but later drops one.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


class Session:
    """The loss is multiplied by `loss_scale / divisor`, and each engine gets what it expects of that."""

    def __init__(
        self,
        targets: Targets,
        *,
        loss_scale: float,
        divisor: int,
        own_divisors: bool,
        restricted: bool,
        retains_graph: bool,
        caller: EngineState | None = None,
    ) -> None:
        self.targets = targets
        self.loss_scale = loss_scale
        self.divisor = divisor
        self.restricted = restricted
        self.retains_graph = retains_graph
        self.caller = caller
        """The engine whose stock `backward` runs autograd, if any does."""
        self.factors: dict[EngineState, float] = {}
        """The engines that have joined, and what to multiply their gradients by."""
        self.until_autograd_ends = ExitStack()
        self._accumulates: dict[int, bool] = {}
        self._own_divisors = own_divisors
        self._passed_through: set[EngineState] = set()
        self._exit = ExitStack()

    def join(self, state: EngineState) -> float:
        factor = self.factors.get(state)
        if factor is None:
            if state.in_backward:  # A stock loop goes on after an exception, as it does in stock.
                lifecycle.recover(state)
                state.window.fault = INTERRUPTED
            self._exit.enter_context(_running_engine_backward(state))
            lifecycle.begin(state, self.targets.named.get(state))
            divisor = accumulation_steps(state) if self._own_divisors else self.divisor
            factor = self.factors[state] = (self.divisor / divisor) / (self.loss_scale * state.store.unit)
            if abs(factor - 1.0) < 1e-12:
                factor = self.factors[state] = 1.0
        return factor

    def is_accumulating(self, param: torch.Tensor) -> bool:
        """False inside a `torch.autograd.grad` that a custom backward makes, which fires hooks too."""
        task = graph.current_task()
        if task not in self._accumulates:
            self._accumulates[task] = not graph.is_restricted() or graph.accumulates_into(param)
        return self._accumulates[task]

    def pass_through(self, state: EngineState) -> None:
        """The backward has entered a ZeRO-3 engine's graph."""
        partitioning = state.partitioning
        if partitioning is not None and state not in self._passed_through:
            self._passed_through.add(state)
            if self.retains_graph:
                self._exit.callback(partitioning.restore_release_counts, partitioning.release_counts())

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._exit:
            try:
                for state in self.targets.named:
                    self.join(state)
                with self.until_autograd_ends, self._as_current():
                    yield
                # In the order of creation, which is the same on every rank.
                for state in registry.states():
                    if state in self.factors:
                        lifecycle.end(state)
                    if self.restricted or state not in self.factors:
                        self._release(state)
            except BaseException:
                for state in self.factors:
                    state.window.fault = INTERRUPTED
                    lifecycle.recover(state)
                for state in self._passed_through:
                    self._release(state)
                raise

    def _release(self, state: EngineState) -> None:
        if state.partitioning is not None and state in self._passed_through:
            state.partitioning.release_unused()

    @contextmanager
    def _as_current(self) -> Iterator[None]:
        outer = current()
        _make_current(self)
        try:
            yield
        finally:
            if outer is None and hasattr(torch._C, "_remove_obj_from_tls"):
                torch._C._remove_obj_from_tls(_KEY)
            else:
                _make_current(outer)


@contextmanager
def _running_engine_backward(state: EngineState) -> Iterator[None]:
    """Keep DeepSpeed's hooks from running the epilogue by themselves."""

    def count(change: int) -> None:
        with state.engine._running_engine_backward_lock:
            attributes = vars(state.engine)
            attributes["_running_engine_backward_count"] += change
            attributes["_running_engine_backward"] = attributes["_running_engine_backward_count"] > 0

    count(1)
    try:
        yield
    finally:
        count(-1)
