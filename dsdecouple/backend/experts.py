"""The process groups of DeepSpeed's MoE layer, in which one name is a different expert on each rank.

Importing this does not import DeepSpeed.
"""

from typing import TYPE_CHECKING, Any

import torch.distributed as dist

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def replicas_of(engine: "DeepSpeedEngine", param: Any) -> Any:
    """The group of the ranks that hold this very parameter."""
    if _is_expert(param):
        return engine.expert_data_parallel_group[param.group_name]
    return engine.seq_data_parallel_group


def expert_group_of(engine: "DeepSpeedEngine", param: Any) -> Any:
    """A group that holds each expert of this name once, or None if the parameter is no expert's."""
    return engine.expert_parallel_group[param.group_name] if _is_expert(param) else None


def second_reduction_factor(engine: "DeepSpeedEngine", param: Any) -> float:
    """What a second reduction multiplies a gradient by: it sums over replicas, but divides by all ranks."""
    divisor = engine.seq_dp_world_size if getattr(engine, "gradient_average", True) else 1
    return float(dist.get_world_size(replicas_of(engine, param)) / divisor)


def _is_expert(param: Any) -> bool:
    from deepspeed.moe.utils import is_moe_param

    return bool(is_moe_param(param))
