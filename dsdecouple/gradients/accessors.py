"""Keeps DeepSpeed's `safe_get_*_grad` and `safe_set_*_grad` in step with the layer.

They go on working in stock's units, that is with the loss scale in. Users import them by name, so
it is the methods that they call on each parameter or on the optimizer that are intercepted.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from dsdecouple.gradients.ledger import Ledger
from dsdecouple.gradients.zero3 import Zero3Store
from dsdecouple.overrides import intercept

LedgerAtRest = Callable[[], Ledger | None]
"""Gives the ledger, unless stock is to handle the call."""


def watch_accessors(ledger: Ledger, at_rest: LedgerAtRest, cleanup: ExitStack) -> None:
    store = ledger.store
    if isinstance(store, Zero3Store):
        handlers: dict[str, Callable[..., Any]] = {
            "get_fp32_grad_for_param": _read,
            "get_local_fp32_grad_for_param": _read,
            "get_fp32_grad_partitions": _read,
            "set_fp32_grad_for_param": _write_whole,
            "set_local_grad_for_param": _write_local,
            "update_fp32_grad_for_param_vectorized": _update,
        }
        for name, handler in handlers.items():
            cleanup.callback(intercept(store.optimizer, name, functools.partial(handler, at_rest)))
    elif not store.exposed:
        on_params = cleanup.enter_context(ExitStack())
        _watch_params(store.params, at_rest, on_params)

        def relink(original: Callable[[], None]) -> None:  # Loading a checkpoint replaces the methods.
            on_params.close()
            original()
            _watch_params(store.params, at_rest, on_params)

        cleanup.callback(intercept(store.optimizer, "_link_all_hp_params", relink))


def _watch_params(params: list[Tensor], at_rest: LedgerAtRest, cleanup: ExitStack) -> None:
    for param in params:

        def write(original: Callable[[Tensor], None], value: Tensor, param: Tensor = param) -> None:
            _write_whole(at_rest, lambda whole, _param: original(whole), value, param)

        cleanup.callback(intercept(param, "get_full_hp_grad", functools.partial(_read, at_rest)))
        cleanup.callback(intercept(param, "set_full_hp_grad", write))


def _read(at_rest: LedgerAtRest, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    ledger = at_rest()
    if ledger is not None and ledger.store.has_gradient():
        ledger.store.show()
    return original(*args, **kwargs)


def _write_whole(at_rest: LedgerAtRest, original: Callable[..., None], value: Tensor, param: Tensor) -> None:
    _write(at_rest, original, value, param, whole=True)


def _write_local(at_rest: LedgerAtRest, original: Callable[..., None], value: Tensor, param: Tensor) -> None:
    _write(at_rest, original, value, param, whole=False)


@torch.no_grad()
def _write(
    at_rest: LedgerAtRest, original: Callable[..., None], value: Tensor, param: Any, *, whole: bool
) -> None:
    ledger = at_rest()
    index = None if ledger is None else ledger.store.index_of.get(id(param))
    if ledger is None or index is None:
        original(value, param)
        return
    numel = getattr(param, "ds_numel", param.numel()) if whole else param.partition_numel()
    if value.numel() != numel:
        raise ValueError(f"value has {value.numel()} elements, but the gradient to be set has {numel}.")
    shard = ledger.store.give([index]).get(index)
    if shard is not None:
        values = shard.slice_of(value) if whole else value.reshape(-1)[: shard.slot.numel]
        shard.data.copy_(values.view(shard.data.shape))
        shard.factor, shard.data_norm = ledger.store.unit, None
        ledger.store.note_written(shard)
    ledger.note_edit()


def _update(
    at_rest: LedgerAtRest,
    original: Callable[..., None],
    update_func: Callable[[Tensor, Tensor], Tensor],
    param_list: list[Any],
) -> None:
    if at_rest() is None:
        original(update_func, param_list)
        return
    for param in param_list:
        if param.requires_grad:
            optimizer = param._z3_optimizer
            updated = update_func(optimizer.get_fp32_grad_for_param(param), param)
            optimizer.set_fp32_grad_for_param(updated, param)
