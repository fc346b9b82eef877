"""Scripts that were written for stock, and leave the step or the clip to DeepSpeed, or step the engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

    from dsdecouple.integrations.accelerate.engines import Prepared
    from dsdecouple.state import EngineState

_PATIENCE = 3  # Windows.


def settle_clipping(record: Prepared) -> None:
    """Keep DeepSpeed's default threshold out of `engine.step()` too, and warn where nothing replaces it."""
    if "gradient_clipping" in record.engine.config:
        return
    state, arguments = _state_of(record.engine), record.training_arguments
    state.framework_threshold = lambda: 0.0 if arguments is None else float(arguments.max_grad_norm)
    state.misses_default_clip = not record.trainer_fills_clipping


@contextmanager
def watching_for_a_step(records: Sequence[Prepared]) -> Iterator[None]:
    """Around a backward after which stock would have stepped."""
    states = {record: _state_of(record.engine) for record in records if record.trains}
    waiting = {record: state.window.backwards for record, state in states.items() if not state.has_had_update}
    yield
    for record, backwards in waiting.items():
        record.windows_without_step += states[record].window.backwards > backwards
        if record.windows_without_step > _PATIENCE:
            states[record].warn_once(
                f"{type(record.engine.module).__name__} has had no update in {_PATIENCE} accumulation "
                "windows, because optimizer.step() was not called. Under dsdecouple's accelerate opt-in, "
                "accelerator.backward() does not step: call optimizer.step() and optimizer.zero_grad() as on "
                "DDP. Ignore this if the loop skips updates or counts its micro-batches itself."
            )


def has_stepped_itself(record: Prepared) -> bool:
    """Whether `engine.step()` has made this window's update, so that the gradient is gone."""
    state = _state_of(record.engine)
    return record.trains and state.window.used_up_by_step and not state.store.has_gradient()


def norm_of_own_step(records: Sequence[Prepared], parameters: object) -> Tensor | None:
    """The norm that `engine.step()` saw, if it has used up the gradient of just these parameters.

    The Trainer logs what its clip returns, and a subclass's `training_step` may have stepped by then.
    """
    from dsdecouple import arguments

    stepped = [record.engine for record in records if has_stepped_itself(record)]
    if not stepped:
        return None
    wanted = {tensor for tensor, _ in arguments.tensors("parameters", parameters) if tensor.requires_grad}
    for engine in stepped:
        norm = engine.get_global_grad_norm()
        if norm is not None and wanted == {param for param in engine.parameters() if param.requires_grad}:
            return torch.as_tensor(norm, dtype=torch.float32, device=engine.device)
    return None


def _state_of(engine: DeepSpeedEngine) -> EngineState:
    from dsdecouple import registry

    return registry.state_of(engine)
