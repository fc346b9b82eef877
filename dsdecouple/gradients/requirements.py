"""The private parts of DeepSpeed that the layer uses without patching them.

Overriding an attribute that DeepSpeed no longer reads would fail silently, with a wrong update. So each
engine is checked for all of them when it is made.
"""

from deepspeed import DeepSpeedEngine

from dsdecouple.gradients.partitioning import Partitioning

_OF_ENGINE = """
    _backward_epilogue _backward_prologue _config _global_grad_norm _is_gradient_accumulation_boundary
    _manual_backward_expected _running_engine_backward _running_engine_backward_count
    _running_engine_backward_lock _running_engine_step _step_applied _support_torch_style_backward
    _unmanaged_backward_count timers.get_timers
    basic_optimizer engine_timers gradient_clipping inside_no_sync_ctxt losses managed_gradient_accumulation
    micro_steps param_names seq_data_parallel_group torch_autocast_z0_gradscaler train_batch_size
"""
_OF_ZERO = """
    _backward_active_depth _backward_hook_state.reset_for_new_step clip_grad overflow
    set_gradient_accumulation_boundary torch_autocast_gradscaler
"""
_OF_PARTITIONED = f"""
    {_OF_ZERO} _update_scale finalize_gradient_accumulation_boundary get_param_id ipg_buckets loss_scale
    micro_step_id offloaded_states reduce_ready_partitions_and_remove_grads reset_cpu_buffers
    unscale_and_clip_grads
"""
_OF_LOW_PRECISION = """
    _global_grad_norm _update_scale fp16_groups loss_scale_config.cur_iter loss_scale_config.cur_scale
    overflow overflow_checker.has_overflow refresh_fp32_params unscale_and_clip_grads
"""
_OF_WRAPPER = {
    "FP16_UnfusedOptimizer": f"{_OF_LOW_PRECISION} fp32_groups",
    "FP16_Optimizer": f"{_OF_LOW_PRECISION} flatten_grad_norm_mask_list fp32_groups_flat has_executed_step",
    "BF16_Optimizer": f"""
        {_OF_ZERO} _link_all_hp_params bf16_groups clear_hp_grads clear_lp_grads fp32_groups_flat_partition
        bf16_groups_flat fp32_groups_gradients fp32_groups_has_gradients get_grads_for_norm has_moe_layers
        real_dp_process_group update_hp_grads _update_storage_to_flattened_tensor
    """,
    "DeepSpeedZeroOptimizer": f"""
        {_OF_PARTITIONED} _get_preflattened_grad_partition _link_all_hp_params _release_ipg_buffers
        all_grad_tensors averaged_gradients bit16_groups check_grad_overflow compute_grad_norm cpu_offload
        extra_large_param_to_reduce get_gradient_for_reduction grad_partition_insertion_offset
        grad_start_offset master_weights_and_grads_dtype overlap_comm params_already_reduced
        params_in_partition partition_gradients partition_size previous_reduced_grads real_dp_process_group
        bit16_groups_flat setup_buckets single_partition_of_fp32_groups use_grad_accum_attribute
    """,
    "DeepSpeedZeroOptimizer_Stage3": f"""
        {_OF_PARTITIONED} _DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition _constant_buffered_norm2
        _get_norm_groups _get_param_partition_group _leaf_module_hooks _offload_boundary_param_ids
        _prepare_fp32_grad_for_sub_group averaged_gradients check_overflow fp16_groups
        fp32_partitioned_groups_flat get_fp32_grad_for_param get_fp32_grad_partitions
        get_local_fp32_grad_for_param leaf_parameters offload_optimizer parameter_offload
        independent_gradient_partition_epilogue persistent_parameters
        set_fp32_grad_for_param set_local_grad_for_param update_fp32_grad_for_param_vectorized
    """,
}
_OF_PARAMETER_OFFLOAD = """
    param_coordinator._PartitionedParameterCoordinator__active_backward_submodules
    param_coordinator._clean_inflight_param_registry persistent_parameters post_sub_module_backward_function
    param_coordinator._PartitionedParameterCoordinator__inflight_param_registry
    pre_sub_module_forward_function
    post_sub_module_forward_function pre_sub_module_backward_function release_backward_leftovers
"""


def missing_parts(engine: DeepSpeedEngine) -> list[str]:
    owners = [(engine, _OF_ENGINE), (engine.optimizer, _OF_WRAPPER.get(type(engine.optimizer).__name__, ""))]
    if (partitioning := Partitioning.of(engine)) is not None:
        owners.append((partitioning.offload, _OF_PARAMETER_OFFLOAD))
    return [
        f"{type(owner).__name__}.{path}"
        for owner, paths in owners
        for path in paths.split()
        if not _has(owner, path)
    ]


def _has(owner: object, path: str) -> bool:
    for name in path.split("."):
        if not hasattr(owner, name):
            return False
        owner = getattr(owner, name)
    return True
