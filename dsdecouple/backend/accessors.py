"""Keeps DeepSpeed's `safe_get_*_grad` and `safe_set_*_grad` in step with the layer.

They go on working in stock's units, that is with the loss scale in. Users import them by name, so
it is the methods that they call on each parameter or on the optimizer that are intercepted.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from dsdecouple.backend.params import full_shape
from dsdecouple.backend.store import Store
from dsdecouple.overrides import Stock, intercept, while_alive
from dsdecouple.requirements import require, require_in_code


class Listener(Protocol):
    """What the accessors need of an engine's controller."""

    store: Store

    def is_at_rest(self) -> bool:
        """Whether the layer is between calls. If not, stock handles the accessor."""

    def in_accessor(
        self, indices: Collection[int] | None, *, writes: bool
    ) -> AbstractContextManager[None]: ...


def watch_accessors(listener: Listener, cleanup: ExitStack) -> None:
    store, read = listener.store, while_alive(listener, _read)
    write = while_alive(listener, _write)
    if store.engine.zero_optimization_partition_weights():
        handlers: dict[str, Callable[..., Any]] = {
            "get_fp32_grad_for_param": read,
            "get_local_fp32_grad_for_param": read,
            "get_fp32_grad_partitions": read,
            "set_fp32_grad_for_param": write,
            "set_local_grad_for_param": partial(write, is_local=True),
            "update_fp32_grad_for_param_vectorized": while_alive(listener, _update),
        }
        require(store.optimizer, " ".join(handlers))
        require(store.params[0], "_z3_optimizer")
        for name, handler in handlers.items():
            cleanup.callback(intercept(store.optimizer, name, handler))
    elif not store.gradients.uses_dot_grad:
        require(store.optimizer, "_link_all_hp_params")
        require_in_code(
            "deepspeed.utils.mixed_precision_linkage", "_hp_mapping get_full_hp_grad set_full_hp_grad"
        )
        params, on_params = store.params, cleanup.enter_context(ExitStack())

        def read_of(param: Tensor, stock: Callable[[], Any]) -> Any:
            return read(lambda _param: stock(), param)

        def write_to(param: Tensor, stock: Callable[[Tensor], None], value: Tensor) -> None:
            write(lambda full, _param: stock(full), value, param)

        def watch_params() -> None:
            for param in params:
                on_params.callback(intercept(param, "get_full_hp_grad", partial(read_of, param)))
                on_params.callback(intercept(param, "set_full_hp_grad", partial(write_to, param)))

        def relink(stock: Stock) -> None:  # Loading a checkpoint replaces the methods.
            on_params.close()
            stock()
            watch_params()

        watch_params()
        cleanup.callback(intercept(store.optimizer, "_link_all_hp_params", relink))


def _read(listener: Listener, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    if not listener.is_at_rest():
        return stock(*args, **kwargs)
    store = listener.store
    indices = [store.index_of[id(each)] for each in args if id(each) in store.index_of]
    with listener.in_accessor(indices or None, writes=False):
        if store.gradients.has_gradient():
            store.gradients.fold_factors()
        with store.gradients.reading(*args[:1]) if args else nullcontext():
            return stock(*args, **kwargs)


@torch.no_grad()
def _write(listener: Listener, stock: Any, value: Tensor, param: Any, *, is_local: bool = False) -> None:
    store = listener.store
    index = store.index_of.get(id(param))
    if index is None or not listener.is_at_rest():
        stock(value, param)
        return
    numel = param.partition_numel() if is_local else full_shape(param).numel()
    if value.numel() != numel:
        raise ValueError(f"value has {value.numel()} elements, but the gradient to be set has {numel}.")
    with listener.in_accessor([index], writes=True):
        shard = store.gradients.ensure_gradients([index]).get(index)
        if shard is not None:
            values = value.reshape(-1)[: shard.slot.numel] if is_local else shard.slice_of(value)
            shard.data.copy_(values.view(shard.data.shape))
            shard.factor, shard.data_norm = store.gradients.inverse_scale, None
            store.gradients.note_written(shard)


def _update(listener: Listener, stock: Any, update_func: Any, param_list: list[Any]) -> None:
    if not listener.is_at_rest():
        stock(update_func, param_list)
        return
    for param in param_list:
        if param.requires_grad:
            optimizer = param._z3_optimizer  # The list may span engines.
            updated = update_func(optimizer.get_fp32_grad_for_param(param), param)
            optimizer.set_fp32_grad_for_param(updated, param)
