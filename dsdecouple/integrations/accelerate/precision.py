"""Accelerate's `mixed_precision`, as on DDP: autocast around the forward, and outputs in fp32."""

from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

import torch
from accelerate.state import AcceleratorState
from accelerate.utils import convert_outputs_to_fp32
from torch import nn

from dsdecouple.activation.patches import Getter, Wrap, method
from dsdecouple.backend.precision import SECTIONS, autocast_dtype, follow_switch
from dsdecouple.engine.precision import as_on_ddp
from dsdecouple.overrides import Stock


def _dtype_of(state: Any) -> torch.dtype | None:
    """What the forward autocasts to under DeepSpeed. In fp8, Accelerate has its own way."""
    if state.distributed_type != "DEEPSPEED" or state._mixed_precision == "fp8":
        return None
    return autocast_dtype(state.deepspeed_plugin.deepspeed_config)


def is_mixed(accelerator: Any) -> bool:
    return _dtype_of(accelerator.state) is not None


def making_engine(accelerator: Any, module: nn.Module, trained: Any = ()) -> AbstractContextManager[None]:
    return as_on_ddp(module, trained) if is_mixed(accelerator) else nullcontext()


def wrap_forward(accelerator: Any, module: nn.Module) -> None:
    """Wrap it in the way that `unwrap_model(keep_fp32_wrapper=False)` undoes."""
    if (dtype := _dtype_of(accelerator.state)) is None or "_original_forward" in vars(module):
        return
    forward = module.forward
    function = getattr(forward, "__func__", forward)
    wrapped = convert_outputs_to_fp32(_autocast(dtype, accelerator.autocast_handler)(function))
    vars(module).update(
        _original_forward=forward, forward=wrapped if function is forward else MethodType(wrapped, module)
    )


def _autocast(dtype: torch.dtype, handler: Any) -> torch.autocast:
    return torch.autocast(AcceleratorState().device.type, dtype, **(handler.to_kwargs() if handler else {}))


def _context(stock: Stock, _instance: None, native_amp: bool = False, autocast_kwargs: Any = None) -> Any:
    dtype = _dtype_of(AcceleratorState())
    return stock(native_amp, autocast_kwargs) if dtype is None else _autocast(dtype, autocast_kwargs)


def _set_mixed_precision(stock: Stock, plugin: Any, mixed_precision: str) -> None:
    follow_switch(plugin.deepspeed_config, SECTIONS.get(mixed_precision))
    stock(mixed_precision)


def _mixed_precision(stock_value: str, state: Any) -> str:
    return next((name for name, dtype in SECTIONS.items() if dtype == _dtype_of(state)), stock_value)


PATCHES = [
    method("accelerate.accelerator", "get_mixed_precision_context_manager", _context),
    method("accelerate.utils.dataclasses", "DeepSpeedPlugin.set_mixed_precision", _set_mixed_precision),
    Wrap("accelerate.state", "AcceleratorState.mixed_precision", _mixed_precision, Getter),
]
