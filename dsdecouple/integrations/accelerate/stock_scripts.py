"""Handles scripts written for stock, which leave the step to DeepSpeed or step the engine themselves."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from dsdecouple import arguments
from dsdecouple.integrations.accelerate.prepared import Prepared
from dsdecouple.state.registry import controller_of
from dsdecouple.state.values import Progress

_PATIENCE = 3  # Windows.


@contextmanager
def watching_for_a_step(models: Sequence[Prepared]) -> Iterator[None]:
    """Warn if several windows pass with no update. It wraps a backward after which stock would step."""
    controllers = {model: controller_of(model.front) for model in models if model.engines}
    waiting = {model: each.window.backwards for model, each in controllers.items() if not each.updates}
    yield
    for model, backwards in waiting.items():
        model.windows_without_step += controllers[model].window.backwards > backwards
        if model.windows_without_step > _PATIENCE:
            controllers[model].warn_once(
                f"{type(model.module).__name__} has had no update in {_PATIENCE} accumulation windows, "
                "because optimizer.step() was not called. Under dsdecouple's accelerate opt-in, "
                "accelerator.backward() does not step: call optimizer.step() and optimizer.zero_grad() as on "
                "DDP. Ignore this if the loop skips updates or counts its micro-batches itself."
            )


def has_stepped_itself(model: Prepared) -> bool:
    """Whether `engine.step()` has made this window's update, so that the gradient is gone."""
    controller = controller_of(model.front)
    return controller.progress is Progress.STEPPED and not controller.has_gradient()


def norm_of_own_step(models: Sequence[Prepared], parameters: object) -> Tensor | None:
    """The norm that `engine.step()` saw, if it has used up the gradient of just these parameters.

    The Trainer logs what its clip returns, and a subclass's `training_step` may have stepped by then.
    """
    for engine in (model.front for model in models if has_stepped_itself(model)):
        wanted = {tensor for tensor, _ in arguments.tensors("parameters", parameters) if tensor.requires_grad}
        norm = engine.get_global_grad_norm()
        if norm is not None and wanted == {param for param in engine.parameters() if param.requires_grad}:
            return torch.as_tensor(norm, dtype=torch.float32, device=engine.device)
    return None
