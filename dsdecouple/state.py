"""All that the layer knows of one engine. It lives on the engine and dies with it."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from deepspeed import DeepSpeedEngine
from torch import Tensor

from dsdecouple.errors import PhaseOrderError, UnsupportedError
from dsdecouple.gradients import support
from dsdecouple.gradients.ledger import Ledger
from dsdecouple.gradients.partitioning import Partitioning
from dsdecouple.gradients.store import Store
from dsdecouple.gradients.weight_edits import WeightEdits
from dsdecouple.window import Window

INTERRUPTED = (
    "A backward through this engine was interrupted by an exception, so its gradient is incomplete. "
    "Call engine.zero_grad() on every rank first."
)


class EngineState:
    """`store` and `ledger` exist only if `has_store`."""

    store: Store
    ledger: Ledger

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self.engine = engine
        self.unsupported = support.unsupported_feature(engine)
        self.has_optimizer = support.has_optimizer(engine)
        self.has_store = self.has_optimizer and self.unsupported is None
        if self.has_store:
            self.store = support.store_for(engine)
            self.ledger = Ledger(self.store)
        self.partitioning = Partitioning.of(engine) if self.unsupported is None else None
        self.weight_edits = WeightEdits(self.store if self.has_store else None, self.partitioning)
        self.frozen_at_start = [param for param in engine.param_names if not param.requires_grad]
        self.trained: dict[int, Tensor] = {}
        """By `id`."""
        self.find_trained()
        self.rivals: weakref.WeakKeyDictionary[EngineState, str] = weakref.WeakKeyDictionary()
        """Engines that update a parameter of this one in a way that conflicts, with its name."""

        self.window = Window()
        self.phased = False
        """The engine has had a phase call."""
        self.has_seen_inputs = False
        """Some backward has had `inputs=`, so a window may be meant to stay without a gradient."""
        self.in_backward = False
        self.in_gathered_grads = False
        self.delegating = False
        """The layer is calling DeepSpeed, so that its own patches must pass through."""
        self.in_stock_step = False
        self.is_half_updated = False
        """An exception has stopped an update part of the way, and no checkpoint has been loaded since."""
        self.has_had_update = False
        self.framework_threshold: Callable[[], float] | None = None
        """Under an opt-in, what `step()` clips to where nobody has written a threshold in the config."""
        self.misses_default_clip = False
        """Without the opt-in, DeepSpeed would clip each update at its default threshold."""
        self.cleanup = ExitStack()
        self._warned: set[str] = set()

    def find_trained(self) -> None:
        if self.has_store:
            params = self.store.params
        else:
            params = [p for p in self.engine.param_names if self.has_optimizer and p.requires_grad]
        self.trained = {id(param): param for param in params}

    @property
    def driven(self) -> bool:
        """Whether the layer drives this engine's gradients. If not, it behaves as stock."""
        return self.has_store and not self.rivals

    @property
    def is_refused(self) -> bool:
        return self.unsupported is not None or bool(self.rivals)

    def require_driven(self, call: str) -> None:
        if self.unsupported is not None:
            raise UnsupportedError(f"{call} does not support {self.unsupported}")
        if not self.has_optimizer:
            raise UnsupportedError(
                f"{call} needs an engine with an optimizer. Give one to deepspeed.initialize()."
            )
        if self.rivals:
            raise UnsupportedError(
                f"{call} does not support a parameter that two engines both optimize, as they do "
                f"{next(iter(self.rivals.values()))}: each keeps a master copy of its own. Give it to one "
                "optimizer only, or call destroy() on the engine that is no longer used."
            )

    def require_idle(self, call: str) -> None:
        """Refuse a call that needs the gradient complete and at rest."""
        self.require_driven(call)
        if self.in_gathered_grads:
            raise PhaseOrderError(
                f"{call} cannot be called inside gathered_grads(). "
                "Use p.grad there, or leave the block first."
            )
        if self.in_backward:
            raise PhaseOrderError(f"{call} cannot be called during a backward. {INTERRUPTED}")

    def require_whole_update(self, call: str) -> None:
        """Refuse to train on from, or to save, what an interrupted update has left."""
        if self.is_half_updated:
            raise PhaseOrderError(
                f"{call} cannot go on, because an exception interrupted an update, and only a part of the "
                "weights and of the optimizer's state has moved. Load a checkpoint, with its optimizer "
                "states, on every rank."
            )

    def threshold_in_step(self) -> float:
        return (self.framework_threshold or self.store.threshold_in_stock_step)()

    def note_phase_call(self) -> None:
        self.phased = self.store.follows_pytorch = True
        self.store.start_as_pytorch()
        self.weight_edits.watch()

    @contextmanager
    def calling_deepspeed(self) -> Iterator[None]:
        before, self.delegating = self.delegating, True
        try:
            yield
        finally:
            self.delegating = before

    def name_of(self, param: Tensor) -> str:
        return str(self.engine.param_names.get(param, "a parameter outside the model"))

    def is_first(self, topic: str) -> bool:
        """True once for each topic."""
        first = topic not in self._warned
        self._warned.add(topic)
        return first

    def warn_once(self, message: str) -> None:
        if self.is_first(message):
            warnings.warn(message, stacklevel=2)
