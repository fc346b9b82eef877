"""Where DeepSpeed does each thing that the layer has to hear of, as `(module, path)`."""

import sys
from typing import Any, TypeAlias

Points: TypeAlias = list[tuple[str, str]]


def of_engine(*names: str) -> Points:
    return [("deepspeed.runtime.engine", f"DeepSpeedEngine.{name}") for name in names]


def kept_by_zero_init(function: str) -> tuple[dict[str, Any], str]:
    """Where `zero.Init` keeps one of torch's functions, to put it back when its block ends."""
    return vars(sys.modules[_PARTITIONS]), f"_orig_torch_{function}"


WRAPPING = of_engine("_do_optimizer_sanity_check")
NEW_FLATTENING_WRAPPER = [
    ("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer.__init__"),
    ("deepspeed.runtime.bf16_optimizer", "BF16_Optimizer.__init__"),
    ("deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer.__init__"),
]
CONFIGURE_MODEL = of_engine("_configure_distributed_model")
AUTOCAST = [("deepspeed.runtime.engine", "autocast_if_enabled")]
DUMMY_STEP = [
    ("deepspeed.runtime.fp16.unfused_optimizer", "FP16_UnfusedOptimizer.initialize_optimizer_states"),
    ("deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer.initialize_optimizer_states"),
]
OTHER_BACKWARDS = [  # Besides the engine's, these start a backward, on a loss that they have scaled.
    ("deepspeed.runtime.base_optimizer", "ZeROOptimizer.backward"),
    ("deepspeed.runtime.fp16.unfused_optimizer", "FP16_UnfusedOptimizer.backward"),
    ("deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer.backward"),
    ("deepspeed.runtime.pipe.engine", "PipelineEngine.train_batch"),
    ("deepspeed.runtime.sequence_parallel.ulysses_sp", "TiledFusedLogitsLoss.forward"),
]
BACKWARD_PROLOGUE = of_engine("_backward_prologue")
OUTPUT_GRADIENT = of_engine("_backward_prologue_per_tensor")
BACKWARD_EPILOGUE = of_engine("_backward_epilogue")
REDUCTION = of_engine(
    "allreduce_gradients", "_flush_coalesced_reduction_zero12", "_flush_coalesced_reduction_zero3"
)
GRADIENT_ACCESSORS = [
    ("deepspeed.utils.tensor_fragment", name)
    for name in ("safe_get_full_grad", "safe_set_full_grad", "safe_update_full_grad_vectorized")
]
LINEAR_BACKWARD = [("deepspeed.runtime.zero.linear", "LinearFunctionForZeroStage3.backward")]
GATHER_MODEL = of_engine("_zero3_consolidated_16bit_state_dict")

_PARTITIONS = "deepspeed.runtime.zero.partition_parameters"
NEW_ZERO_INIT = [(_PARTITIONS, "Init.__init__")]
PARTITION = [(_PARTITIONS, "Init._zero_init_param")]
MOVING_PARTITIONS = [
    (_PARTITIONS, path)
    for path in (
        "Init._partition",
        "Init._all_gather",
        "AllGatherHandle.wait",
        "AllGatherCoalescedHandle.wait",
    )
]
COUNTING_PARAMETERS = [("deepspeed.runtime.zero.stage3", "count_used_parameters_in_backward")]
GATHER_SEVERAL = [(_PARTITIONS, "Init._allgather_params_coalesced")]
ENTER_GATHERED = [(_PARTITIONS, "GatheredParameters.__enter__")]
LEAVE_GATHERED = [(_PARTITIONS, "GatheredParameters.__exit__")]

_COORDINATOR = "deepspeed.runtime.zero.partitioned_param_coordinator"
ZERO3_START = (_COORDINATOR, "PartitionedParameterCoordinator.reset_step")
ZERO3_ENTER = (_COORDINATOR, "PartitionedParameterCoordinator.trace_prologue")
ZERO3_LEAVE = (_COORDINATOR, "PartitionedParameterCoordinator.release_sub_module")
ZERO3_LOOK_UP = ("deepspeed.runtime.zero.parameter_offload", "ZeROOrderedDict.__getitem__")
ZERO3_REDUCE = (
    "deepspeed.runtime.zero.stage3",
    "DeepSpeedZeroOptimizer_Stage3._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads",
)
