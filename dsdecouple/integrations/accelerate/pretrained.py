"""The patch on transformers' `save_pretrained()`, which scripts call on every rank, though one writes."""

import inspect
from typing import Any

from dsdecouple.activation.patches import method
from dsdecouple.backend.params import is_real
from dsdecouple.integrations.core import state_dicts
from dsdecouple.overrides import Stock


def _save_pretrained(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Have all ranks that call this make the same reads, so that the writer needs no barrier after it."""
    if not any(map(is_real, model.parameters())):
        return stock(*args, **kwargs)
    call = inspect.signature(stock).bind(*args, **kwargs)
    writes = call.arguments.get("is_main_process", True)
    if hasattr(model, "should_save_on_this_rank"):
        writes = model.should_save_on_this_rank(writes)
    if "state_dict" not in call.arguments:
        weights = state_dicts.on_host(model, keep=writes)
        call.arguments["state_dict"] = weights if writes else {}
    elif not writes and call.arguments["state_dict"] is None:  # The writer has its copy already.
        call.arguments["state_dict"] = {}
    return stock(*call.args, **call.kwargs)


PATCHES = [method("transformers.modeling_utils", "PreTrainedModel.save_pretrained", _save_pretrained)]
