"""The patch on transformers' `save_pretrained()`, which scripts call on every rank, though one writes."""

import inspect
from typing import Any

from dsdecouple.activation.patches import method
from dsdecouple.backend.params import is_real
from dsdecouple.overrides import Stock


def _save_pretrained(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Give a rank that does not write no weights. It would read some, while the writer may have its own."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    writes = call.arguments.get("is_main_process", True)
    if hasattr(model, "should_save_on_this_rank"):
        writes = model.should_save_on_this_rank(writes)
    if not writes and call.arguments.get("state_dict") is None and any(map(is_real, model.parameters())):
        call.arguments["state_dict"] = {}
    return stock(*call.args, **call.kwargs)


PATCHES = [method("transformers.modeling_utils", "PreTrainedModel.save_pretrained", _save_pretrained)]
