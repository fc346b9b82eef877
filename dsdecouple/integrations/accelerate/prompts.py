"""The patch on PEFT's save of a learnt prompt. It runs the prompt's encoder, maybe on one rank alone."""

import copy
from typing import Any

from dsdecouple.activation.patches import method
from dsdecouple.backend.params import is_real
from dsdecouple.overrides import Stock, added


def _embedding_to_save(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(map(is_real, model.prompt_encoder.parameters())):
        return stock(*args, **kwargs)
    with added(model, prompt_encoder=copy.deepcopy(model.prompt_encoder)):  # ZeRO's hooks need every rank.
        return stock(*args, **kwargs)


PATCHES = [method("peft.peft_model", "PeftModel.get_prompt_embedding_to_save", _embedding_to_save)]
