"""What the opt-in keeps about each engine that Accelerate has made."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from dsdecouple import activation
from dsdecouple.errors import UnsupportedError
from dsdecouple.overrides import intercept

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

WITHOUT_THE_OPT_IN = (
    "To run as stock Accelerate does, leave the accelerate opt-in out: unset DSDECOUPLE or set "
    "DSDECOUPLE=engine, and do not name it in dsdecouple.enable()."
)

_ATTRIBUTE = "_dsdecouple_accelerate"
_records: weakref.WeakSet[Prepared] = weakref.WeakSet()


class Prepared:
    """Lives on its engine."""

    def __init__(self, engine: DeepSpeedEngine, threshold: float | None) -> None:
        self.engine = engine
        self.threshold = threshold
        """The clipping threshold that was written in the config."""
        self.trains = engine.basic_optimizer is not None
        self.has_lost_optimizer = False
        """The config names an optimizer, but no `DummyOptim` stands for it."""
        self.phased = False
        self._no_sync_depth = 0
        vars(engine)[_ATTRIBUTE] = self
        _records.add(self)
        intercept(engine, "no_sync", self._engine_no_sync)

    def start_phases(self, *, fresh: bool = False) -> None:
        """Make a phase call that changes nothing, after which every `zero_grad()` and `step()` is real."""
        if self.phased or not self.trains:
            return
        try:
            if fresh:
                self.engine.optimizer_step()
            else:  # It may hold a gradient from before the opt-in was switched on.
                self.engine.clip_grad_norm_(math.inf)
        except UnsupportedError as error:
            cause = str(error).partition("() ")[2].partition(" Turn that off")[0]
            raise refusal(f"The accelerate opt-in {cause}") from error
        self.phased = True

    def announce_backward(self, *, synchronizes: bool) -> None:
        """Decide only when ranks communicate: whatever needs the gradient reduces it first."""
        self.start_phases()
        if self.trains and self.engine.managed_gradient_accumulation():
            self.engine.set_gradient_accumulation_boundary(synchronizes and not self._no_sync_depth)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """The engine's own refuses ZeRO-2 and 3, nesting, and any look at the gradient."""
        self._no_sync_depth += 1
        try:
            yield
        finally:
            self._no_sync_depth -= 1

    def _engine_no_sync(
        self, original: Callable[[], AbstractContextManager[None]]
    ) -> AbstractContextManager[None]:
        return self.no_sync() if is_on() else original()


def is_on() -> bool:
    return activation.is_enabled("accelerate")


def uses_deepspeed(accelerator: Any) -> bool:
    return bool(accelerator.distributed_type == "DEEPSPEED")


def is_engine(model: object) -> bool:
    deepspeed = sys.modules.get("deepspeed")
    return deepspeed is not None and isinstance(model, deepspeed.DeepSpeedEngine)


def is_destroyed(engine: DeepSpeedEngine) -> bool:
    return bool(vars(engine).get("_destroyed"))


def find(model: object) -> Prepared | None:
    # Not getattr: an engine forwards unknown attributes to its module.
    record: Prepared | None = vars(model).get(_ATTRIBUTE) if is_engine(model) else None
    return record


def alive() -> list[Prepared]:
    """Of every Accelerator, in no particular order."""
    return [
        record for record in _records if find(record.engine) is record and not is_destroyed(record.engine)
    ]


def refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"{reason} {WITHOUT_THE_OPT_IN}")
