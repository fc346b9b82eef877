"""Keeps the facts of an engine's last skipped update, and warns of those that are not routine."""

import warnings

from dsdecouple.errors import listing
from dsdecouple.gradients.ledger import Ledger
from dsdecouple.skipped import SkippedUpdate

_CALM = 100  # After this many applied updates in a row, the next skip is news again.
# A dynamic loss scale may take 20 updates to come down from its start, but a sound run stays above 256.
_MANY, _LOW_SCALE, _TOO_MANY = 8, 256.0, 32


class Skips:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.last: SkippedUpdate | None = None
        self._in_a_row = self._applied_in_a_row = 0
        self._recent = 0
        """Those that were not routine. The 1st, 2nd, 4th and so on warn."""

    def note_applied(self) -> None:
        self._in_a_row = 0
        self._applied_in_a_row += 1
        if self._applied_in_a_row == _CALM:
            self._recent = 0

    def note_skipped(self) -> None:
        """Before the step is counted and the loss scale lowered. All ranks call this."""
        store = self._ledger.store
        self._in_a_row += 1
        names = tuple(store.names_of(self._ledger.non_finite()))
        self.last = skip = SkippedUpdate(
            store.engine.global_steps + 1, names, self._in_a_row, store.loss_scale.value()
        )
        is_stuck = skip.in_a_row >= (_MANY if skip.loss_scale <= _LOW_SCALE else _TOO_MANY)
        if store.loss_scale.can_be_lowered and not is_stuck:
            return
        self._recent, self._applied_in_a_row = self._recent + 1, 0
        if self._recent.bit_count() == 1 and store.engine.global_rank == 0:
            warnings.warn(self._message(skip), stacklevel=2)

    def _message(self, skip: SkippedUpdate) -> str:
        store = self._ledger.store
        text = f"dsdecouple skipped the update of {type(store.engine.module).__name__} at step {skip.step}. "
        if skip.names:
            text += (
                f"The gradient was not finite, before any clip, in {len(skip.names)} of "
                f"{len(store.gradients.with_gradient)} tensors: {listing(skip.names)}. "
            )
        else:
            text += "Its own gradient was finite, but is stepped or clipped together with one that was not. "
        if skip.in_a_row > 1:
            text += f"Every update has been skipped since step {skip.step - skip.in_a_row + 1}"
            text += f", and the loss scale is at {skip.loss_scale:g}. " if store.loss_scale.active else ". "
        return f"{text}Further skips warn less and less often. engine.last_skipped_update() has the latest."
