"""The releases of DeepSpeed that the layer has been tested with, and the top-level keys of their config."""

OLDEST, NEWEST = "0.19.6", "0.20.4"

_CONFIG_KEYS = """
    activation_checkpointing aio amp autotuning bf16 bfloat16 checkpoint comet comms_logger
    communication_data_type compile compression_training csv_monitor curriculum_learning data_efficiency
    data_parallel_size
    data_types dataloader_drop_last datastates_ckpt deterministic_mode disable_allgather disable_python_gc
    dump_state eigenvalue elasticity expert_parallel flops_profiler fp16 gradient_accumulation_steps
    gradient_allreduce_op gradient_clipping gradient_predivide_factor graph_harvesting hifloat8
    hybrid_engine log_level low_precision managed_gradient_accumulation memory_breakdown monitor_config
    nebula optimizer pipeline prescale_gradients progressive_layer_drop quantization quantize_training
    scheduler seq_parallel_communication_data_type sequence_parallel_size sparse_attention sparse_gradients
    steps_per_print tensor_parallel tensorboard timers torch_autocast train_batch_size
    train_micro_batch_size_per_gpu use_data_before_expert_parallelism vocabulary_size wall_clock_breakdown
    wandb weight_quantization zero_allow_untested_optimizer zero_force_ds_cpu_optimizer zero_optimization
"""
CONFIG_KEYS = frozenset(_CONFIG_KEYS.split())
