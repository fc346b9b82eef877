"""The Accelerator's methods for gradients: backward, `no_sync`, clipping and unscaling."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

import dsdecouple
from dsdecouple.integrations.accelerate import stock_scripts
from dsdecouple.integrations.accelerate.prepared import Prepared, models_of
from dsdecouple.integrations.core import backward as core
from dsdecouple.overrides import Stock


def backward(_: Stock, accelerator: Any, loss: Tensor, *, scale_wrt_gas: bool = True, **kwargs: Any) -> None:
    models = models_of(accelerator)
    if not accelerator._optimizers and any(model.has_lost_optimizer for model in models):
        raise Prepared.refusal(
            "The DeepSpeed config names an optimizer, but the loop has none to step. Pass an "
            "accelerate.utils.DummyOptim to prepare() with the model, and call its step() and zero_grad()."
        )
    # The Accelerator's number and not the engines': a program may change it between windows.
    steps = accelerator.gradient_accumulation_steps if scale_wrt_gas else 1
    with stock_scripts.watching_for_a_step(models if accelerator.sync_gradients else []):
        core.backward(Prepared, loss if steps == 1 else loss / steps, **kwargs)


def no_sync(stock: Any, _accelerator: Any, model: Any) -> Any:
    prepared = Prepared.find(model)
    return stock(model) if prepared is None else prepared.no_sync()


def join_uneven_inputs(stock: Any, accelerator: Any, joinables: Any, even_batches: bool | None = None) -> Any:
    if accelerator.num_processes > 1 and not (accelerator.even_batches and even_batches in (None, True)):
        raise Prepared.refusal(
            "join_uneven_inputs() does nothing under DeepSpeed, and a rank with more batches than another "
            "would hang. Give every rank as many: leave even_batches=True, or pass drop_last=True to the "
            "DataLoader and take this block out."
        )
    return stock(joinables, even_batches)


def clip_grad_norm_(
    _stock: Any, accelerator: Any, parameters: Any, max_norm: float, norm_type: float = 2
) -> Tensor:
    listed = list(parameters) if isinstance(parameters, Iterator) else parameters
    stepped = stock_scripts.norm_of_own_step(models_of(accelerator), listed) if norm_type == 2 else None
    return dsdecouple.clip_grad_norm_(listed, max_norm, norm_type) if stepped is None else stepped


def clip_grad_value_(_stock: Any, _accelerator: Any, parameters: Any, clip_value: float) -> None:
    dsdecouple.clip_grad_value_(parameters, clip_value)


def unscale_gradients(_stock: Any, accelerator: Any, optimizer: object = None) -> None:
    chosen = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    for each in accelerator._optimizers if optimizer is None else chosen:
        for engine in getattr(each, "engines", ()):
            engine.unscale_grads_()
