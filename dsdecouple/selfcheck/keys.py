"""Checks a config's top-level keys, since DeepSpeed ignores any that it does not know."""

import difflib

from dsdecouple.backend.releases import CONFIG_KEYS
from dsdecouple.selfcheck.config_file import Config, ConfigError

_OF_ZERO = ("stage", "zero_stage", "offload_optimizer", "offload_param", "overlap_comm", "cpu_offload")
_OF_MODELS = ("architectures", "model_type", "transformers_version", "_class_name", "peft_type")


def check_keys(config: Config) -> list[str]:
    """Refuse a file that DeepSpeed would read as another config than was meant. Returns harmless keys."""
    unknown = [key for key in config if key not in CONFIG_KEYS]
    if of_model := next((key for key in unknown if key in _OF_MODELS), None):
        raise ConfigError(f'has "{of_model}", so it describes a model. Pass the DeepSpeed config.')
    for key in unknown:
        if remedy := _remedy(key, config[key]):
            raise ConfigError(f'has "{key}" at its top level, which DeepSpeed would ignore. {remedy}')
    if len(unknown) == len(config):
        raise ConfigError("has none of DeepSpeed's keys. Pass the DeepSpeed config.")
    return unknown


def _remedy(key: str, value: object) -> str | None:
    if "comment" in key.lower():
        return None
    if key in _OF_ZERO:
        return 'Move it into "zero_optimization".'
    if isinstance(value, dict) and not value.keys().isdisjoint(_OF_ZERO):
        return 'Did you mean "zero_optimization"?'
    meant = difflib.get_close_matches(key.lower(), CONFIG_KEYS, n=1, cutoff=0.8)
    return f'Did you mean "{meant[0]}"?' if meant else None
