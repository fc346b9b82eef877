"""Undoes the step with zero gradients that DeepSpeed takes as it makes a 16-bit ZeRO-0 engine.

A stock loop keeps that step. For the phases, the store undoes what it has done to the masters and their
state, and this undoes what it has done to the optimizer's counts.
"""

from typing import Any

from dsdecouple.backend.masters.zero0 import UNDO_COUNTS, weights_of
from dsdecouple.optimizers.counts import Snapshot
from dsdecouple.optimizers.groups import borrowed, nested
from dsdecouple.optimizers.kinds import SKIPS_DUMMY_STEP
from dsdecouple.overrides import Stock, intercept


def take(stock: Stock, wrapper: Any) -> None:
    optimizer = wrapper.optimizer
    if vars(optimizer).get(SKIPS_DUMMY_STEP):
        return
    before, states = Snapshot(optimizer), [(each, set(each.state)) for each in nested(optimizer)]

    def undo(changed: list[list[str]]) -> None:
        before.restore(changed)
        for each, keys in states:
            for key in set(each.state) - keys:
                each.state.pop(key, None)

    def step(original: Stock) -> None:
        try:
            with borrowed(weights_of(wrapper)):  # It may have lists of its own, with the model's parameters.
                original()
        except Exception:  # It cannot step yet, as a schedule-free one before train(). Stock fails here.
            undo(before.changed())
            wrapper.refresh_fp32_params()

    stop = intercept(optimizer, "step", step)
    try:
        stock()
    finally:
        stop()
    changed = before.changed()
    vars(wrapper)[UNDO_COUNTS] = lambda: undo(changed)
