"""DeepSpeed's settings and casts for mixed precision. Importing this does not import DeepSpeed."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from dsdecouple.overrides import overridden
from dsdecouple.requirements import uses

uses("engine", "_cast_module_mixed_precision")

SECTIONS = {"fp16": torch.float16, "bf16": torch.bfloat16}
AUTOCAST = "torch_autocast"


def autocast_dtype(config: Mapping[str, Any]) -> torch.dtype | None:
    """The 16-bit dtype in which a config has the forward run, if it names one."""
    section = config.get(AUTOCAST, {})
    if section.get("enabled") is True and section.get("dtype", "auto") != "auto":
        from deepspeed.runtime.config import DtypeEnum

        dtype: torch.dtype = DtypeEnum(section["dtype"]).value
        return dtype
    enabled = (dtype for key, dtype in SECTIONS.items() if config.get(key, {}).get("enabled") is True)
    return next(enabled, None)


def follow_switch(config: dict[str, Any], dtype: torch.dtype | None) -> None:
    """Complete a config's `torch_autocast` from a framework's own switch, which asks for `dtype`.

    The weights and the communication stay in fp32, as on DDP, unless the config says otherwise.
    """
    section = config.get(AUTOCAST, {})
    if section.get("enabled") == "auto":
        section["enabled"] = dtype is not None
    if section.get("dtype", "auto") == "auto":
        section.pop("dtype", None)
        section.update({"dtype": str(dtype).removeprefix("torch.")} if dtype else {})
    if not section.get("enabled"):
        return
    if dtype not in (None, autocast_dtype(config)):
        raise ValueError(
            f'The script asks for mixed precision in {dtype}, and "{AUTOCAST}" in the DeepSpeed config for '
            f'{section["dtype"]}. Make them the same, or take its "dtype" out.'
        )
    section.setdefault("lower_precision_safe_modules", [])
    for key in SECTIONS:
        if config.setdefault(key, {}).get("enabled", "auto") == "auto":
            config[key]["enabled"] = False


def weights_dtype(engine: Any) -> torch.dtype:
    """The dtype that the engine's config gives the weights."""
    return (
        torch.float16
        if engine.fp16_enabled()
        else torch.bfloat16
        if engine.bfloat16_enabled()
        else torch.float32
    )


def given_dtype_of(stored: torch.dtype, module: torch.nn.Module) -> torch.dtype:
    """A model's dtype as the script gave it, where a library takes that from the first parameter."""
    first = next((param for param in module.parameters() if param.is_floating_point()), None)
    return getattr(first, "given_dtype", stored) if first is not None and first.dtype == stored else stored


def without_cast(engine: Any) -> AbstractContextManager[None]:
    """Keep DeepSpeed's set-up from casting parameters, other than those that a model lists for fp32."""
    cast = partial(engine._cast_module_mixed_precision, None)
    return overridden(engine, _cast_module_mixed_precision=lambda _dtype, *others: cast(*others))


def keep_dtypes(init: Any) -> bool:
    """Have a `zero.Init` leave the dtypes of new tensors alone. False where its buffers have one dtype."""
    from deepspeed.runtime.zero import DeepSpeedTensorOverride

    if init.param_swapper or init.quantized_weights or init.quantized_nontrainable_weights:
        return False
    init.tensor_overrides = [
        each for each in init.tensor_overrides if each is not DeepSpeedTensorOverride.dtype
    ]
    return True
