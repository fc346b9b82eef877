"""The gradient norm logger for the Hugging Face Trainer."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import Trainer, TrainerCallback

from dsdecouple.callbacks import _norms
from dsdecouple.errors import UnsupportedError
from dsdecouple.overrides import Stock, intercept

__all__ = ["GradNormLogger"]


class GradNormLogger(_norms.NormLogger, TrainerCallback):
    """Logs gradient norms from before the clip: `Trainer(..., callbacks=[GradNormLogger()])`."""

    _stop_watching: Callable[[], None] | None = None
    _pending: Callable[[], None] | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.on_train_end()  # Of a run that has raised.
        trainer = _calling_trainer()
        if trainer.is_fsdp_enabled:
            raise _norms.sharded_otherwise()
        if trainer.is_deepspeed_enabled:
            _norms.require_opt_in("accelerate")
        # The Trainer has no event between its last backward and its clip.
        self._stop_watching = intercept(trainer, "training_step", partial(self._training_step, trainer))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        """Log the measured norms. The Trainer has counted the update now, so they go beside its loss."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._stop_watching is not None:
            self._stop_watching()
        self._stop_watching = self._pending = None

    def _training_step(self, trainer: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        loss = stock(*args, **kwargs)
        if trainer.accelerator.sync_gradients and (trainer.state.global_step + 1) % self.every == 0:
            norms = _norms.measure(
                trainer.model.named_parameters(), _engines(trainer), trainer.accelerator.scaler
            )
            self._pending = partial(_log, trainer, self._metrics(norms))
        return loss


def _calling_trainer() -> Any:
    """Find the Trainer on the call stack. It passes neither itself nor its loggers to a callback."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
        frame = frame.f_back
    raise UnsupportedError("This GradNormLogger runs only in transformers.Trainer and its subclasses.")


def _engines(trainer: Any) -> list[Any]:
    if not trainer.is_deepspeed_enabled:
        return []
    from dsdecouple.integrations.accelerate.prepared import models_of

    return [
        engine
        for model in models_of(trainer.accelerator)
        if model.front is trainer.model_wrapped
        for engine in model.engines
    ]


def _log(trainer: Any, metrics: dict[str, float]) -> None:
    should_log = trainer.control.should_log  # Any log clears it, and the loss is yet to be logged.
    Trainer.log(trainer, metrics)  # A subclass's, such as TRL's, would flush its own running means.
    trainer.control.should_log = should_log
