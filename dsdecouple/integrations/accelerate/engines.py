"""What the opt-in keeps about each engine that Accelerate has made."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import TYPE_CHECKING, Any

from dsdecouple import activation
from dsdecouple.errors import UnsupportedError
from dsdecouple.integrations import common, unowned, whole_weights
from dsdecouple.integrations.accelerate import stock_scripts, training_arguments
from dsdecouple.integrations.accelerate.replicas import Replicas, trained_by
from dsdecouple.overrides import intercept

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

WITHOUT_THE_OPT_IN = (
    "To run as stock Accelerate does, leave the accelerate opt-in out: unset DSDECOUPLE or set "
    "DSDECOUPLE=engine, and do not name it in dsdecouple.enable()."
)

_ATTRIBUTE = "_dsdecouple_accelerate"
_numbers = count()
_records: weakref.WeakSet[Prepared] = weakref.WeakSet()


class Prepared:
    """Lives on its engine."""

    def __init__(self, accelerator: Any, engine: DeepSpeedEngine, threshold: float | None) -> None:
        self.engine = engine
        self.threshold = threshold
        """The clipping threshold that was written in the config."""
        self.trains = engine.basic_optimizer is not None
        self.has_lost_optimizer = False
        """The config names an optimizer, but no `DummyOptim` stands for it."""
        self.source: Any = None
        """The torch optimizer that the program passed, which keeps the groups that DeepSpeed drops."""
        self.replicas = Replicas(accelerator, engine, syncs=self._syncs, is_on=is_on)
        self.number = next(_numbers)
        self.training_arguments = training_arguments.of(accelerator)
        self.trainer_fills_clipping = training_arguments.has_filled_clipping(accelerator)
        self.windows_without_step = 0
        self.phased = False
        self._gradient_state = accelerator.gradient_state
        self._no_sync_depth = 0
        vars(engine)[_ATTRIBUTE] = self
        _records.add(self)
        whole_weights.refuse_placeholders(engine)
        intercept(engine, "no_sync", self._engine_no_sync)
        intercept(engine, "train", self._set_mode)
        intercept(engine, "eval", self._set_mode)
        if self.trains and engine.zero_optimization_partition_weights():
            intercept(engine, "save_checkpoint", self._save_checkpoint)
            intercept(engine, "load_checkpoint", self._load_checkpoint)

    @property
    def is_alive(self) -> bool:
        return find(self.engine) is self and not is_destroyed(self.engine)

    def start_phases(self, *, fresh: bool = False) -> None:
        """Make a phase call that changes nothing, after which every `zero_grad()` and `step()` is real."""
        if self.phased or not self.trains:
            return
        try:
            if fresh:
                common.start_phases(self.engine)
            else:  # It may hold a gradient from before the opt-in was switched on.
                self.engine.clip_grad_norm_(math.inf)
        except UnsupportedError as error:
            cause = str(error).partition("() ")[2].partition(" Turn that off")[0]
            raise refusal(f"The accelerate opt-in {cause}") from error
        stock_scripts.settle_clipping(self)
        self.phased, self.windows_without_step = True, 0

    def announce_backward(self) -> None:
        """Decide only when ranks communicate: whatever needs the gradient reduces it first."""
        self.start_phases()
        if self.trains and self.engine.managed_gradient_accumulation():
            self.engine.set_gradient_accumulation_boundary(self._syncs())

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """The engine's own refuses ZeRO-2 and 3, nesting, and any look at the gradient."""
        self._no_sync_depth += 1
        try:
            yield
        finally:
            self._no_sync_depth -= 1

    def _syncs(self) -> bool:
        state = self._gradient_state
        return not self._no_sync_depth and bool(
            state.sync_gradients or state.plugin_kwargs.get("sync_each_batch")
        )

    def _set_mode(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The engine's `train()` and `eval()` return None, and leave its `training` as it is."""
        result = original(*args, **kwargs)
        if not is_on():
            return result
        self.engine.training = self.engine.module.training
        return self.engine

    def _save_checkpoint(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not is_on():
            return original(*args, **kwargs)
        excludes_frozen = bool(kwargs.get("exclude_frozen_parameters"))
        with unowned.saving(self.engine, trained_by(self.engine), excludes_frozen=excludes_frozen):
            return original(*args, **kwargs)

    def _load_checkpoint(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        path, loaded = original(*args, **kwargs)
        if is_on() and loaded is not None:
            unowned.restore(self.engine, trained_by(self.engine), loaded)
        return path, loaded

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
    """Of every Accelerator, in the order of their creation."""
    records = sorted(_records, key=lambda record: record.number)
    return [record for record in records if record.is_alive]


def refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"{reason} {WITHOUT_THE_OPT_IN}")
