"""The `grads` opt-in: when `.grad` is the gradient, and for how long ZeRO-3's weights are whole with it.

The gradient is in `.grad` from the end of a window's last backward until the next one begins. That includes
the time after `zero_grad()` and before the first backward, so that the loop can assign gradients of its own.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, Protocol

from dsdecouple import activation
from dsdecouple.backend.engine import Backend
from dsdecouple.backend.params import full_shape, is_gathered
from dsdecouple.backend.partitioning import Partitioning
from dsdecouple.backend.store import Store
from dsdecouple.gradients.dot_grads import DotGrads, GatheredDotGrads, ReplicatedDotGrads
from dsdecouple.gradients.ledger import Ledger
from dsdecouple.optimizers.view import View
from dsdecouple.weights.edits import WeightEdits

_log = logging.getLogger("dsdecouple")


class Owner(Protocol):
    """What `WholeGrads` needs of the controller that has it."""

    engine: Any
    backend: Backend
    store: Store
    ledger: Ledger
    partitioning: Partitioning | None
    weight_edits: WeightEdits
    view: View | None

    @property
    def is_supported(self) -> bool: ...
    def is_first(self, topic: str) -> bool: ...
    def open_view(self) -> None: ...
    def track_weight_edits(self) -> None: ...


class WholeGrads:
    """Moves one engine's gradient between its store and whole tensors in `.grad`."""

    def __init__(self, controller: Owner) -> None:
        self._controller = controller
        self.is_in_dot_grad = False
        self.is_set_aside = False
        """It is in the store only for the length of one of the engine's own calls."""
        self._hold: ExitStack | None = None
        self._awaits_reload = False

    @property
    def is_on(self) -> bool:
        return activation.is_enabled("grads") and self._controller.is_supported

    @cached_property
    def _grads(self) -> DotGrads:
        ledger = self._controller.ledger
        return (ReplicatedDotGrads if ledger.store.gradients.uses_dot_grad else GatheredDotGrads)(ledger)

    def start(self) -> None:
        if self.is_on and all(param.grad is None for param in self._controller.store.params):
            self._to_dot_grad()

    def backward_may_come(self) -> None:
        if self.is_in_dot_grad:
            self._grads.narrow()

    def backward_passed_by(self) -> None:
        if self.is_in_dot_grad:
            self._grads.to_dot_grad()

    def backward_ended(self) -> None:
        backend = self._controller.backend
        if self.is_on and backend.is_at_boundary() and backend.reduces_in_backward:
            self.window_ended()

    def window_ended(self) -> None:
        """Gather the gradient into `.grad`. All ranks call this."""
        controller = self._controller
        if not self.is_on or self.is_in_dot_grad:
            return
        self._grads.fetch()
        controller.track_weight_edits()
        if (
            controller.partitioning is not None
            and self._hold is None
            and controller.store.gradients.has_gradient()
        ):
            hold = ExitStack()
            hold.enter_context(controller.weight_edits.holding(controller.store.params))
            self._hold = hold
        controller.store.masters.undo_dummy_step()
        controller.open_view()
        self._to_dot_grad()
        if controller.is_first("grads") and controller.engine.global_rank == 0:
            self._log_price()

    def to_store(self) -> None:
        """Give the store its gradient back, with the loop's edits. All ranks call this."""
        self._awaits_reload = False
        if self.is_in_dot_grad:
            self._grads.require_usable()
            self._to_store()
            self._grads.write_back()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Give the store its gradient for a block that leaves that as it is. All ranks call this."""
        if not self.is_in_dot_grad:
            yield
            return
        self.to_store()
        self.is_set_aside = True
        try:
            yield
        finally:
            self.is_set_aside = False
            self._to_dot_grad()

    @contextmanager
    def brought_back(self) -> Iterator[None]:
        """Put the gradient in `.grad` for the loop's own code, within `set_aside()`."""
        self._to_dot_grad()
        yield
        self.to_store()

    @contextmanager
    def in_accessor(self, indices: Collection[int] | None, *, writes: bool) -> Iterator[None]:
        """Renew the shards for one of DeepSpeed's accessors. A rank may read its own alone."""
        if not self.is_in_dot_grad:
            yield
            return
        self._to_store()
        try:
            self._grads.write_back(indices)
            yield
            if writes:
                self._grads.fetch(indices)
        finally:
            self._to_dot_grad()

    @contextmanager
    def discarding(self, *, set_to_none: bool) -> Iterator[None]:
        """Follow the gradient buffer's `discard()`, which runs within."""
        if not self.is_on:
            yield
            return
        was_in_dot_grad = self.is_in_dot_grad
        self.release_weights()
        if was_in_dot_grad:
            self._to_store()
            if not set_to_none:
                self._grads.write_back()  # Which parameters have a gradient is for the loop to say.
        yield
        self._grads.discarded(set_to_none=set_to_none)
        if was_in_dot_grad or set_to_none:
            self._to_dot_grad()

    def states_will_move(self) -> None:
        """Drop what is whole before `offload_states()` or `reload_states()`, as it would stay behind."""
        if self.is_in_dot_grad:
            self.to_store()
            self._grads.discarded(set_to_none=True)
            self._awaits_reload = True
        self.release_weights()

    def states_moved(self) -> None:
        if self._awaits_reload and not self._controller.store.offloaded():
            self._awaits_reload = False
            self.window_ended()

    def release_weights(self) -> None:
        hold, self._hold = self._hold, None
        if hold is not None:
            hold.close()

    def close(self) -> None:
        self.release_weights()
        if self.is_in_dot_grad:
            self._to_store()

    def _to_dot_grad(self) -> None:
        self._grads.to_dot_grad()
        self.is_in_dot_grad = True
        if (view := self._controller.view) is not None:
            view.offer_parameters(True)

    def _to_store(self) -> None:
        self._grads.to_store()
        self.is_in_dot_grad = False
        if (view := self._controller.view) is not None:
            view.offer_parameters(False)

    def _log_price(self) -> None:
        controller = self._controller
        store, is_partitioned = controller.store, controller.partitioning is not None
        is_fp32 = not store.gradients.uses_dot_grad or store.loss_scale.active
        sizes = [(full_shape(param).numel(), param) for param in store.params]
        grads = sum(numel * (4 if is_fp32 else param.itemsize) for numel, param in sizes)
        weights = sum(
            numel * param.itemsize for numel, param in sizes if is_partitioned and is_gathered(param)
        )
        _log.warning(
            f"dsdecouple: for {type(controller.engine.module).__name__}, the grads opt-in keeps "
            f"{grads + weights} bytes ({(grads + weights) / 1e9:.2f} GB) on each rank: {grads} of whole "
            f"gradients until zero_grad(), and {weights} of whole weights until the update."
        )
