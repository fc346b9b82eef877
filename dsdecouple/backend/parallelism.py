"""Which ranks a gradient is summed over, what it is divided by, and which ranks hold other parts of it.

| Parameter | Summed over | Divided by | Another tensor on each rank of |
|---|---|---|---|
| Under plain ZeRO | All ranks | Their number | |
| Under Ulysses | All ranks | The number of sequences' groups | |
| An expert | Its replicas | The number of all ranks | The expert-parallel group |
| Under AutoTP | The data-parallel group | Its size | If it is split, the tensor-parallel group |

Importing this does not import DeepSpeed.
"""

from typing import TYPE_CHECKING, Any

import torch.distributed as dist

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def all_ranks(engine: "DeepSpeedEngine") -> Any:
    """The group of the ranks that make each norm and update together."""
    return dist.group.WORLD if is_tensor_parallel(engine) else engine.seq_data_parallel_group


def replicas_of(engine: "DeepSpeedEngine", param: Any) -> Any:
    """The group over which this parameter's gradient is summed."""
    if _is_expert(param):
        return engine.expert_data_parallel_group[param.group_name]
    return engine.seq_data_parallel_group


def holders_of(engine: "DeepSpeedEngine", param: Any) -> Any:
    """The group of the ranks on which this parameter stands for the same values."""
    return all_ranks(engine) if split_over(engine, param) is None else replicas_of(engine, param)


def divisor(engine: "DeepSpeedEngine") -> float:
    """What DeepSpeed divides each of those sums by."""
    is_mean = getattr(engine, "gradient_average", True)
    return float(engine.seq_dp_world_size / engine.sequence_parallel_size) if is_mean else 1.0


def second_reduction_factor(engine: "DeepSpeedEngine", param: Any) -> float:
    """What a reduction multiplies a gradient by that all replicas have already."""
    return dist.get_world_size(replicas_of(engine, param)) / divisor(engine)


def rescales_gradients(engine: "DeepSpeedEngine") -> bool:
    """Whether some gradient's sum is divided by another number than that of its replicas."""
    return bool(engine.has_moe_layers or engine.sequence_parallel_size > 1)


def split_over(engine: "DeepSpeedEngine", param: Any) -> Any:
    """A group whose ranks each have other experts, or another slice, under this name. Or None."""
    if _is_expert(param):
        return engine.expert_parallel_group[param.group_name]
    is_split = is_tensor_parallel(engine) and getattr(param, "tensor_model_parallel", False)
    return engine.mpu.get_tensor_model_parallel_group() if is_split else None


def parts_in(engine: "DeepSpeedEngine") -> dict[Any, str]:
    """The parameters of which this rank has only a slice or some experts, with their names."""
    named = engine.param_names.items() if has_split_params(engine) else ()
    return {
        param: name
        for param, name in named
        if (group := split_over(engine, param)) is not None and dist.get_world_size(group) > 1
    }


def repeated_over(engine: "DeepSpeedEngine", param: Any) -> Any:
    """A group whose ranks each compute and store what this rank has of the parameter. Or None."""
    if not is_tensor_parallel(engine) or split_over(engine, param) is not None:
        return None
    partitioned_over = getattr(param, "ds_process_group", engine.seq_data_parallel_group)
    is_spanning = dist.get_world_size(partitioned_over) > engine.seq_dp_world_size  # As zero.Init leaves it.
    return None if is_spanning else engine.mpu.get_tensor_model_parallel_group()


def is_counted(engine: "DeepSpeedEngine", param: Any) -> bool:
    """Whether this rank's replicas are those that add the parameter's gradient to a norm."""
    return (group := repeated_over(engine, param)) is None or dist.get_rank(group) == 0


def is_tensor_parallel(engine: "DeepSpeedEngine") -> bool:
    return bool(engine.autotp_size() > 1)


def has_split_params(engine: "DeepSpeedEngine") -> bool:
    return bool(engine.has_moe_layers) or is_tensor_parallel(engine)


def splitter_of(engine: "DeepSpeedEngine") -> str | None:
    """The feature that has cut the script's own tensors apart, if any."""
    if is_tensor_parallel(engine):
        return "AutoTP"
    return "AutoEP" if engine.has_moe_layers and engine._config.expert_parallel_config.enabled else None


def _is_expert(param: Any) -> bool:
    from deepspeed.moe.utils import is_moe_param

    return bool(is_moe_param(param))
