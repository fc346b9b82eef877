"""The Accelerator's methods that make, hold back and clip gradients."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

import dsdecouple
from dsdecouple.integrations.accelerate import engines, plain_backward, start, stock_scripts


def under_deepspeed(replacement: Callable[..., Any]) -> Callable[..., Any]:
    """A wrapper that leaves every other kind of run to stock."""

    def wrapper(wrapped: Callable[..., Any], accelerator: Any, args: Any, kwargs: Any) -> Any:
        if not engines.uses_deepspeed(accelerator):
            return wrapped(*args, **kwargs)
        start.adopt(accelerator)
        return replacement(accelerator, *args, **kwargs)

    return wrapper


def backward(accelerator: Any, loss: Tensor, *, scale_wrt_gas: bool = True, **kwargs: Any) -> None:
    if not accelerator._optimizers and any(record.has_lost_optimizer for record in _records(accelerator)):
        raise engines.refusal(
            "The DeepSpeed config names an optimizer, but the loop has none to step. Pass an "
            "accelerate.utils.DummyOptim to prepare() with the model, and call its step() and zero_grad()."
        )
    # The Accelerator's number and not the engines': a program may change it between windows.
    steps = accelerator.gradient_accumulation_steps if scale_wrt_gas else 1
    with stock_scripts.watching_for_a_step(_records(accelerator) if accelerator.sync_gradients else []):
        plain_backward.run(loss if steps == 1 else loss / steps, **kwargs)


def no_sync(wrapped: Callable[..., Any], accelerator: Any, args: Any, kwargs: Any) -> Any:
    if engines.uses_deepspeed(accelerator):
        start.adopt(accelerator)
    record = engines.find(args[0] if args else kwargs.get("model"))
    return wrapped(*args, **kwargs) if record is None else record.no_sync()


def clip_grad_norm_(
    accelerator: Any, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
) -> Tensor:
    listed = list(parameters) if isinstance(parameters, Iterator) else parameters
    stepped = stock_scripts.norm_of_own_step(_records(accelerator), listed) if norm_type == 2 else None
    return dsdecouple.clip_grad_norm_(listed, max_norm, norm_type) if stepped is None else stepped


def clip_grad_value_(accelerator: Any, parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    dsdecouple.clip_grad_value_(parameters, clip_value)


def unscale_gradients(accelerator: Any, optimizer: object = None) -> None:
    chosen = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    for each in accelerator._optimizers if optimizer is None else chosen:
        for record in getattr(each, "records", ()):
            record.engine.unscale_grads_()


def _records(accelerator: Any) -> list[engines.Prepared]:
    return [
        record for record in map(engines.find, accelerator._models) if record is not None and record.is_alive
    ]
