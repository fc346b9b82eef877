"""The patch on the Trainer's DeepSpeed config, which is filled in when `TrainingArguments` is made."""

from typing import Any

from dsdecouple.activation.patches import method
from dsdecouple.backend.precision import AUTOCAST, SECTIONS, follow_switch
from dsdecouple.overrides import Stock


def _process(stock: Stock, config: Any, args: Any, *others: Any, **kwargs: Any) -> None:
    """Let `bf16` and `fp16` stand for `torch_autocast` too."""
    switch = next((name for name in SECTIONS if getattr(args, name)), "")
    follow_switch(config.config, SECTIONS.get(switch))
    if switch:  # Accelerate adds it only after `from_pretrained()` has read the config.
        config.config.setdefault(switch, {"enabled": True})
    stock(args, *others, **kwargs)
    if config.is_true(f"{AUTOCAST}.enabled"):
        config.mismatches = [each for each in config.mismatches if "16.enabled=False" not in each]


PATCHES = [
    method("transformers.integrations.deepspeed", "HfTrainerDeepSpeedConfig.trainer_config_process", _process)
]
