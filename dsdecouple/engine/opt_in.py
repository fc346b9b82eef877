"""The `phases` opt-in: an engine that no framework sets up is driven from its start.

Importing this does not import DeepSpeed.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from dsdecouple import activation
from dsdecouple.errors import UnsupportedError

if TYPE_CHECKING:
    from dsdecouple.state.controller import Controller

_NAME = "phases"
_log = logging.getLogger("dsdecouple")
_is_frameworks = ContextVar("is_frameworks", default=False)


@contextmanager
def left_to_framework() -> Iterator[None]:
    """Pass over the engines that are made within, which a framework's opt-in starts."""
    token = _is_frameworks.set(True)
    try:
        yield
    finally:
        _is_frameworks.reset(token)


def start_if_due(controller: Controller) -> None:
    """Drive a new engine, or at a backward one that is older than the opt-in. All ranks call this."""
    if not activation.is_enabled(_NAME) or _is_frameworks.get() or controller.backend.mode.is_driven:
        return
    if controller.window.had_backward or controller.fault is not None or not controller.is_first(_NAME):
        return
    try:
        if controller.is_refused:
            assert controller.refusal is not None
            raise UnsupportedError(controller.refusal.message("It", "Turn that off to get PyTorch's result."))
        if not controller.is_supported:
            controller.track_weight_edits()
            return
        controller.start_driving()
    except UnsupportedError as error:
        controller.warn_once(
            f"The {_NAME} opt-in leaves this engine's loop as it is in stock DeepSpeed. {error}"
        )
        return
    engine, threshold = controller.engine, controller.store.threshold_in_stock_step()
    source = "the config's threshold" if controller.backend.stated_threshold() else "DeepSpeed's default"
    log_start(
        _NAME,
        engine,
        clipping=f"the loop's own call, or else {source} of {threshold:g}"
        if threshold > 0
        else "only the loop's own call clips",
        loss=f"engine.backward() divides it by {engine.gradient_accumulation_steps()}",
        scheduler="the loop steps it"
        if engine.lr_scheduler is None
        else "the engine steps it, once per update",
    )


def log_start(opt_in: str, engine: Any, *, clipping: str, loss: str, scheduler: str) -> None:
    """Say on rank 0 which threshold applies, who divides the loss and who steps the scheduler."""
    if engine.global_rank == 0:
        line = "dsdecouple (%s) drives %s. Clipping: %s. Loss: %s. Scheduler: %s."
        _log.warning(line, opt_in, type(engine.module).__name__, clipping, loss, scheduler)
