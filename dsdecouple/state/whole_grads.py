"""The `grads` opt-in, which gathers the whole gradient at the end of a window, and ZeRO-3's weights too."""

import logging
from contextlib import ExitStack
from typing import Any, Protocol

from dsdecouple import activation
from dsdecouple.backend.engine import Backend
from dsdecouple.backend.params import full_shape, is_gathered
from dsdecouple.backend.partitioning import Partitioning
from dsdecouple.backend.store import Store
from dsdecouple.gradients.gathering import gather_gradients
from dsdecouple.gradients.ledger import Ledger
from dsdecouple.state.dot_grads import DotGrads
from dsdecouple.weights.edits import WeightEdits

_log = logging.getLogger("dsdecouple")


class Owner(Protocol):
    """What `WholeGrads` needs of the controller that has it."""

    engine: Any
    backend: Backend
    store: Store
    ledger: Ledger
    dot_grads: DotGrads
    partitioning: Partitioning | None
    weight_edits: WeightEdits

    @property
    def is_supported(self) -> bool: ...
    def is_first(self, topic: str) -> bool: ...
    def open_view(self) -> None: ...
    def track_weight_edits(self) -> None: ...


class WholeGrads:
    """Gathers one engine's gradient and weights, and lets go of the weights."""

    def __init__(self, controller: Owner) -> None:
        self._controller = controller
        self._hold: ExitStack | None = None
        self._awaits_reload = False

    @property
    def is_on(self) -> bool:
        return activation.is_enabled("grads") and self._controller.is_supported

    @property
    def has_gathered(self) -> bool:
        """Whether every `.grad` is plain, as from a window's last backward until the next one."""
        return self.is_on and self._controller.dot_grads.is_shown

    def start(self) -> None:
        """Let the loop assign gradients of its own to an engine that has none. All ranks call this."""
        if self.is_on and not self._controller.store.gradients.has_gradient():
            self._controller.dot_grads.show_wholes()

    def window_ended(self) -> None:
        """Gather the gradient into `.grad`. All ranks call this."""
        controller = self._controller
        if not self.is_on or self.has_gathered:
            return
        store, dot_grads = controller.store, controller.dot_grads
        controller.ledger.norm(2.0)  # This finds what is not finite, before the loop's own clip spreads it.
        store.gradients.drop_unused()
        dot_grads.start()
        if not dot_grads.is_native:
            self._gather()
        controller.track_weight_edits()
        if controller.partitioning is not None and self._hold is None and store.gradients.has_gradient():
            hold = ExitStack()
            hold.enter_context(controller.weight_edits.holding(store.params))
            self._hold = hold
        store.masters.undo_dummy_step()
        controller.open_view()
        dot_grads.show_wholes()
        if controller.is_first("grads") and controller.engine.global_rank == 0:
            self._log_price()

    def states_will_move(self) -> None:
        """Drop what is whole before `offload_states()` or `reload_states()`, as it would stay behind."""
        self._awaits_reload |= self.has_gathered
        self._controller.dot_grads.drop_wholes()
        self.release_weights()

    def states_moved(self) -> None:
        if self._awaits_reload and not self._controller.store.offloaded():
            self._awaits_reload = False
            self.window_ended()

    def release_weights(self) -> None:
        hold, self._hold = self._hold, None
        if hold is not None:
            hold.close()

    def _gather(self) -> None:
        store = self._controller.store
        for index, whole in gather_gradients(store, store.gradients.collect(), store.gradients.with_gradient):
            self._controller.dot_grads.put_whole(index, whole)

    def _log_price(self) -> None:
        controller = self._controller
        store, is_partitioned = controller.store, controller.partitioning is not None
        sizes = [(full_shape(param).numel(), param) for param in store.params]
        grads = sum(
            numel * (param.itemsize if controller.dot_grads.is_native else 4) for numel, param in sizes
        )
        weights = sum(
            numel * param.itemsize for numel, param in sizes if is_partitioned and is_gathered(param)
        )
        _log.warning(
            f"dsdecouple: for {type(controller.engine.module).__name__}, the grads opt-in keeps "
            f"{grads + weights} bytes ({(grads + weights) / 1e9:.2f} GB) on each rank: {grads} of whole "
            f"gradients until zero_grad(), and {weights} of whole weights until the update."
        )
