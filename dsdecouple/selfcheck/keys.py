"""The top level of a config, where DeepSpeed passes over any key that it does not know."""

import difflib

from dsdecouple.selfcheck.config_file import Config, ConfigError

_DEEPSPEEDS = """
    activation_checkpointing aio amp autotuning bf16 bfloat16 checkpoint comet comms_logger
    communication_data_type compile compression_training csv_monitor curriculum_learning data_efficiency
    data_types dataloader_drop_last datastates_ckpt deterministic_mode disable_allgather disable_python_gc
    dump_state eigenvalue elasticity expert_parallel flops_profiler fp16 gradient_accumulation_steps
    gradient_allreduce_op gradient_clipping gradient_predivide_factor graph_harvesting hybrid_engine
    log_level managed_gradient_accumulation memory_breakdown monitor_config nebula optimizer pipeline
    prescale_gradients progressive_layer_drop quantization quantize_training scheduler
    seq_parallel_communication_data_type sequence_parallel_size sparse_attention sparse_gradients
    steps_per_print tensor_parallel tensorboard timers torch_autocast train_batch_size
    train_micro_batch_size_per_gpu use_data_before_expert_parallelism vocabulary_size wall_clock_breakdown
    wandb weight_quantization zero_allow_untested_optimizer zero_force_ds_cpu_optimizer zero_optimization
"""
KNOWN = frozenset(_DEEPSPEEDS.split())
_OF_ZERO = ("stage", "zero_stage", "offload_optimizer", "offload_param", "overlap_comm", "cpu_offload")
_OF_MODELS = ("architectures", "model_type", "transformers_version", "_class_name", "peft_type")


def check_keys(config: Config) -> list[str]:
    """Refuse a file that DeepSpeed would read as another config than was meant. Returns harmless keys."""
    unknown = [key for key in config if key not in KNOWN]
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
    meant = difflib.get_close_matches(key.lower(), KNOWN, n=1, cutoff=0.8)
    return f'Did you mean "{meant[0]}"?' if meant else None
