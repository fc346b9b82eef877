"""The patches on PEFT's models."""

import copy
from typing import Any

import torch

from dsdecouple.activation.patches import method
from dsdecouple.backend.params import is_real
from dsdecouple.overrides import Stock, added


def _embedding_to_save(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A save of a learnt prompt runs the prompt's encoder, maybe on one rank alone."""
    if not any(map(is_real, model.prompt_encoder.parameters())):
        return stock(*args, **kwargs)
    with added(model, prompt_encoder=copy.deepcopy(model.prompt_encoder)):  # ZeRO's hooks need every rank.
        return stock(*args, **kwargs)


def _generate(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Generate under autocast, where adapters cast their input to their 16 bits and then compute a matrix."""
    weight = next((param for param in model.parameters() if hasattr(param, "given_dtype")), None)
    if weight is None or model.active_peft_config.peft_type == "LORA":
        return stock(*args, **kwargs)
    with torch.autocast(weight.device.type, weight.dtype):
        return stock(*args, **kwargs)


PATCHES = [
    method("peft.peft_model", "PeftModel.get_prompt_embedding_to_save", _embedding_to_save),
    *(
        method("peft.peft_model", f"PeftModel{kind}.generate", _generate)
        for kind in ("", "ForCausalLM", "ForSeq2SeqLM")
    ),
]
