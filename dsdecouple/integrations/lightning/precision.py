"""Lightning's `"bf16-mixed"` and `"16-mixed"`, as on DDP: the steps run under autocast."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from dsdecouple.activation.patches import Patch, Shadow, method
from dsdecouple.backend.precision import AUTOCAST, SECTIONS, autocast_dtype, follow_switch
from dsdecouple.engine.precision import as_on_ddp

_MIXED = {"16-mixed": "fp16", "bf16-mixed": "bf16"}


def patches(package: str, *, is_fabric: bool) -> list[Patch]:
    def forward_context(plugin: Any) -> AbstractContextManager[Any]:
        if (dtype := _dtype_of(plugin)) is None:
            return nullcontext()
        from deepspeed import get_accelerator

        # A step of the Trainer may update the weights that autocast would have cached.
        return torch.autocast(get_accelerator().device_name(), dtype, cache_enabled=is_fabric)

    plugins, strategies = f"{package}.plugins.precision.deepspeed", f"{package}.strategies.deepspeed"
    sharding = "module_sharded_context" if is_fabric else "model_sharded_context"
    return [
        Shadow(plugins, "DeepSpeedPrecision.forward_context", forward_context),
        method(strategies, "DeepSpeedStrategy._format_config", _format_config),
        method(strategies, f"DeepSpeedStrategy.{sharding}", _sharded_context),
        # Fabric casts the arguments of a forward on DDP too.
        *([] if is_fabric else [method(plugins, "DeepSpeedPrecision.convert_input", _convert_input)]),
    ]


def making_engines(strategy: Any, module: nn.Module | None = None) -> AbstractContextManager[None]:
    return nullcontext() if _dtype_of(_plugin_of(strategy)) is None else as_on_ddp(module)


def _plugin_of(strategy: Any) -> Any:
    return getattr(strategy, "precision_plugin", None) or strategy.precision


def _dtype_of(plugin: Any) -> torch.dtype | None:
    return SECTIONS.get(_MIXED.get(plugin.precision, ""))


def _format_config(stock: Any, strategy: Any) -> None:
    plugin, config = _plugin_of(strategy), strategy.config
    if config is not None and (dtype := _dtype_of(plugin)) is not None:
        follow_switch(config, dtype)
        if autocast_dtype(config) not in (None, dtype):
            raise ValueError(
                f"precision={plugin.precision!r} does not fit the DeepSpeed config, which enables "
                f"{autocast_dtype(config)}. Make them the same, or take that out of the config."
            )
        if autocast_dtype(config) is None and _MIXED[plugin.precision] in config:  # It asks for fp32 weights.
            config[AUTOCAST] = {"enabled": True}
            follow_switch(config, dtype)
    stock()


@contextmanager
def _sharded_context(stock: Any, strategy: Any) -> Iterator[None]:
    with ExitStack() as stack:
        with making_engines(strategy):  # Not for the script's own code within.
            stack.enter_context(stock())
        yield


def _convert_input(stock: Any, plugin: Any, data: Any) -> Any:
    return stock(data) if plugin.precision.endswith("16-true") else data
