"""The patches on how transformers makes and saves a model."""

import importlib
import inspect
import os
from contextlib import nullcontext
from typing import Any

from dsdecouple.activation.patches import Getter, Wrap, methods
from dsdecouple.backend.params import full_shape, is_real, native_grads
from dsdecouple.backend.precision import autocast_dtype, given_dtype_of
from dsdecouple.checkpoints import checks
from dsdecouple.engine.precision import as_on_ddp
from dsdecouple.integrations.core import state_dicts
from dsdecouple.overrides import Stock
from dsdecouple.state import registry


def _save_pretrained(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Have all ranks that call this make the same reads, so that the writer needs no barrier after it."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    writes = call.arguments.get("is_main_process", True)
    if hasattr(model, "should_save_on_this_rank"):
        writes = model.should_save_on_this_rank(writes)
    if writes or "state_dict" not in call.arguments:
        _require_whole(model, call.arguments.get("state_dict"))
    if not any(map(is_real, model.parameters())):
        with native_grads:  # A file has the weights as they are stored.
            return stock(*args, **kwargs)
    if "state_dict" not in call.arguments:
        weights = state_dicts.on_host(model, keep=writes)
        call.arguments["state_dict"] = weights if writes else {}
    elif not writes and call.arguments["state_dict"] is None:  # The writer has its copy already.
        call.arguments["state_dict"] = {}
    return stock(*call.args, **call.kwargs)


def _require_whole(model: Any, given: Any) -> None:
    """Refuse unless the `given` state dict has gathered whatever an engine has split."""
    as_it_is = {
        param
        for name, param in model.named_parameters()
        if given is None or getattr(given.get(name), "shape", None) == full_shape(param)
    }
    for controller in (each for each in registry.controllers() if not each.is_refused):
        checks.require_whole_weights(controller.engine, "save_pretrained()", as_it_is.__contains__)


def _in_own_dtype(stock: Stock, _cls: type, *args: Any, **kwargs: Any) -> Any:
    """Have ZeRO-3 partition a model in the dtype that it is loaded in, if a framework is to set it up."""
    deepspeed = importlib.import_module("transformers.integrations.deepspeed")
    if not deepspeed.is_deepspeed_zero3_enabled() or autocast_dtype(deepspeed.deepspeed_config()) is None:
        return stock(*args, **kwargs)
    is_trainers = isinstance(deepspeed._hf_deepspeed_config_weak_ref(), deepspeed.HfTrainerDeepSpeedConfig)
    is_accelerates = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
    with as_on_ddp() if is_trainers or is_accelerates else nullcontext():
        return stock(*args, **kwargs)


PATCHES = [
    *methods(
        "transformers.modeling_utils",
        "PreTrainedModel",
        save_pretrained=_save_pretrained,
        get_init_context=_in_own_dtype,
        _from_config=_in_own_dtype,
    ),
    Wrap("transformers.modeling_utils", "ModuleUtilsMixin.dtype", given_dtype_of, Getter),
]
