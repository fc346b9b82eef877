"""Which engines the layer supports, and the parts of the store for each optimizer wrapper."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import deepspeed.comm as dist
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.hybrid_engine import DeepSpeedHybridEngine
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from dsdecouple import activation
from dsdecouple.backend import parallelism
from dsdecouple.backend.buffers.bf16 import BF16Buffer
from dsdecouple.backend.buffers.zero0 import DotGradBuffer
from dsdecouple.backend.buffers.zero3 import Zero3Buffer, Zero3OffloadBuffer
from dsdecouple.backend.buffers.zero12 import Zero12Buffer, Zero12OffloadBuffer
from dsdecouple.backend.masters.zero0 import FusedMasters, PlainMasters, UnfusedMasters
from dsdecouple.backend.masters.zero3 import Zero3Masters, Zero3OffloadMasters
from dsdecouple.backend.masters.zero12 import BF16Masters, Zero12Masters, Zero12OffloadMasters
from dsdecouple.backend.mode import EngineMode
from dsdecouple.backend.param_groups import OUTSIDE, REGISTER, second_optimizer, trained_outside
from dsdecouple.backend.reduction.replicated import BF16Reduction, DotGradReduction
from dsdecouple.backend.reduction.zero3 import Zero3Reduction
from dsdecouple.backend.reduction.zero12 import Zero12Reduction
from dsdecouple.backend.store import Parts, Store
from dsdecouple.errors import UnsupportedError, listing
from dsdecouple.overrides import Stock
from dsdecouple.requirements import is_before, require, uses

uses("engine", "_config.expert_parallel_config _config.zero_config.reflow>=0.20.2")

_UNWRAPPED = Parts(PlainMasters, DotGradReduction, DotGradBuffer)
# By exact type, because a subclass may keep its gradients anywhere.
_WRAPPERS: dict[type, Parts] = {
    FP16_Optimizer: Parts(FusedMasters, DotGradReduction, DotGradBuffer),
    FP16_UnfusedOptimizer: Parts(UnfusedMasters, DotGradReduction, DotGradBuffer),
    BF16_Optimizer: Parts(BF16Masters, BF16Reduction, BF16Buffer),
    DeepSpeedZeroOptimizer: Parts(Zero12Masters, Zero12Reduction, Zero12Buffer),
    DeepSpeedZeroOptimizer_Stage3: Parts(Zero3Masters, Zero3Reduction, Zero3Buffer),
}
# With the wrapper's attribute that says whether the optimizer is offloaded.
_OFFLOADING: dict[type, tuple[str, Parts]] = {
    DeepSpeedZeroOptimizer: (
        "cpu_offload",
        Parts(Zero12OffloadMasters, Zero12Reduction, Zero12OffloadBuffer),
    ),
    DeepSpeedZeroOptimizer_Stage3: (
        "offload_optimizer",
        Parts(Zero3OffloadMasters, Zero3Reduction, Zero3OffloadBuffer),
    ),
}
_PLAIN_LOOP = "Turn that off, or train this engine with plain engine.backward(loss) and engine.step()."


class Refusal(NamedTuple):
    """Why the layer cannot drive an engine."""

    feature: str
    """The feature, in words that complete "... does not support"."""
    remedy: str | None = None
    """What to do, if there is another way than turning the feature off."""

    def message(self, subject: str, usual_remedy: str = _PLAIN_LOOP) -> str:
        return f"{subject} does not support {self.feature}. {self.remedy or usual_remedy}"


def store_for(engine: DeepSpeedEngine, mode: EngineMode) -> Store:
    optimizer = engine.optimizer
    parts = _UNWRAPPED if optimizer is engine.basic_optimizer else _WRAPPERS[type(optimizer)]
    if type(optimizer) in _OFFLOADING:
        flag, with_offload = _OFFLOADING[type(optimizer)]
        require(optimizer, flag)
        parts = with_offload if getattr(optimizer, flag) else parts
    return Store(engine, mode, parts)


def refusal_of(engine: DeepSpeedEngine) -> Refusal | None:
    """A feature of this engine that the layer cannot drive to PyTorch's result."""
    has_optimizer = engine.basic_optimizer is not None
    trained = ((name, param) for name, param in engine.module.named_parameters() if param.requires_grad)
    if has_optimizer and (refusal := _complex_parameter(trained)):
        return refusal
    if has_optimizer and engine.zero_optimization() and _is_deepspeeds_muon(engine.basic_optimizer):
        return Refusal(
            "DeepSpeed's own Muon under ZeRO, which replaces the gradient with its update while it reduces",
            "Pass torch.optim.Muon for the matrices, and AdamW for the rest: see docs/optimizers.md.",
        )
    if has_optimizer and is_before("0.19.8") and getattr(engine.optimizer, "use_grad_accum_attribute", False):
        return Refusal(
            "a grad_accum_dtype of its own on ZeRO-1 with fp16 or offload, since this release of DeepSpeed "
            "reduces a copy of the gradient and applies the unreduced one",
            "Use ZeRO-2, or DeepSpeed 0.19.8 or later.",
        )
    if has_optimizer and not engine.pipeline_parallelism and trained_outside(engine):
        return Refusal(OUTSIDE, REGISTER)
    if refusal := _parallelism(engine):
        return refusal
    feature = _engine_feature(engine)
    if has_optimizer:
        feature = feature or _optimizer_feature(engine) or _weight_feature(engine)
    return None if feature is None else Refusal(feature)


def refusal_to_gather(engine: DeepSpeedEngine) -> Refusal | None:
    """A way to keep ZeRO-3's weights that bars holding them whole, also where no optimizer trains them."""
    feature = _weight_feature(engine) if engine.zero_optimization_partition_weights() else None
    remedy = "Turn that off, or read and edit the weights inside deepspeed.zero.GatheredParameters()."
    return None if feature is None else Refusal(feature, remedy)


def explain_failed_start(model: torch.nn.Module, error: Exception) -> Refusal | None:
    """The cause of this error, if DeepSpeed has failed to make an engine because of one parameter."""
    if "complex" in str(error).lower():
        return _complex_parameter(model.named_parameters())
    strided = next((name for name, param in model.named_parameters() if not param.is_contiguous()), None)
    if "stride" in str(error) and strided is not None:
        return Refusal(
            f"weights that are channels_last or otherwise not contiguous, as {strided} is",
            "Set p.data = p.data.contiguous() for each parameter first. The inputs can stay channels_last.",
        )
    return None


def split_keeping_all(stock: Stock, _engine: DeepSpeedEngine, model: torch.nn.Module, *args: Any) -> Any:
    """Run AutoTP, which takes whatever has a `weight` for a linear layer, and drops the rest of it."""
    before = dict(model.named_parameters(remove_duplicate=False))
    result = stock(model, *args)
    after = dict(model.named_parameters(remove_duplicate=False))
    if len(after) < len(before) and activation.drives_from_the_start():
        kept = set(after.values())
        lost = [name for name, param in before.items() if name not in after and param not in kept]
        raise UnsupportedError(
            f"AutoTP does not support layers with adapters such as LoRA's, and has dropped {listing(lost)}. "
            "Make the model anew, and merge its adapters or leave tensor_parallel out of the config."
        )
    return result


def _is_deepspeeds_muon(optimizer: object) -> bool:
    return any(cls.__module__.startswith("deepspeed.runtime.zero.muon") for cls in type(optimizer).__mro__)


def _complex_parameter(params: Iterable[tuple[str, torch.Tensor]]) -> Refusal | None:
    for name, param in params:
        if param.is_complex():
            return Refusal(
                f"the complex parameter {name}, since DeepSpeed's buffers and master weights are real",
                "Store torch.view_as_real() of it, and call torch.view_as_complex() in the forward.",
            )
    return None


def _parallelism(engine: DeepSpeedEngine) -> Refusal | None:
    has_sequences, has_tensors = engine.sequence_parallel_size > 1, parallelism.is_tensor_parallel(engine)
    experts = engine._config.expert_parallel_config
    if has_sequences and engine.zero_optimization_partition_weights() and is_before("0.20.2"):
        return Refusal(
            "sequence parallelism on ZeRO-3, where this release of DeepSpeed divides the gradient wrongly",
            "Use ZeRO-2, or DeepSpeed 0.20.2 or later.",
        )
    if has_tensors and getattr(engine, "_replicated_kv_reducers", None):
        return Refusal(
            "tensor parallelism with key and value heads that several ranks repeat inside a split weight",
            "Use an autotp_size that divides the number of those heads.",
        )
    if has_tensors and any(0 in (vars(each).get("_partition_sizes") or ()) for each in engine.modules()):
        return Refusal(
            "tensor parallelism that leaves a rank an empty slice of a weight, which ZeRO then passes over",
            "Use an autotp_size of at most the number of key and value heads.",
        )
    feature = _first(
        {
            "pipeline parallelism": engine.pipeline_parallelism,
            "tensor parallelism other than AutoTP": engine.mp_world_size > 1 and not has_tensors,
            "more than one of sequence, expert and tensor parallelism": (
                has_sequences + has_tensors + engine.has_moe_layers > 1
            ),
            "AutoEP's deferred_dw_flush_period": getattr(experts, "deferred_dw_flush_period", 1) > 1,
            "AutoEP's overlap_weight_grad": getattr(experts, "overlap_weight_grad", False),
            "data parallelism over a part of the ranks": (
                engine.seq_dp_world_size * engine.mp_world_size != dist.get_world_size()
            ),
        }
    )
    return None if feature is None else Refusal(feature)


def _engine_feature(engine: DeepSpeedEngine) -> str | None:
    return _first(
        {
            "the hybrid engine": isinstance(engine, DeepSpeedHybridEngine),
            "DeepCompile": engine.is_deepcompile_enabled(),
        }
    )


def _weight_feature(engine: DeepSpeedEngine) -> str | None:
    # zero.Init may have had another config than the engine.
    is_swapped = any(getattr(param, "nvme_swapper", None) is not None for param in engine.module.parameters())
    return _first(
        {
            "NVMe offload": is_swapped or _is_on_nvme(engine.zero_offload_param()),
            "ZeRO++ quantization": engine.zero_quantized_weights(),
            "ZeRO++'s zero_quantized_nontrainable_weights": engine.zero_quantized_nontrainable_weights(),
        }
    )


def _is_on_nvme(offload: Any) -> bool:
    return offload is not None and offload.device == "nvme"


def _optimizer_feature(engine: DeepSpeedEngine) -> str | None:
    optimizer, inner = engine.optimizer, engine.basic_optimizer
    second = second_optimizer(engine)
    merges_groups = second is not None and len(second.param_groups) != len(inner.param_groups)
    return _first(
        {
            "ZenFlow": engine.zenflow,
            "SuperOffload": engine.super_offload(),
            "Reflow": getattr(engine._config.zero_config, "reflow", None) is not None,
            "L-BFGS": isinstance(inner, torch.optim.LBFGS),
            "NVMe offload": _is_on_nvme(engine.zero_offload_optimizer()),
            "ZeRO++ quantization": engine.zero_quantized_gradients(),
            "the legacy fused Adam and LAMB steps": getattr(optimizer, "fused_adam_legacy", False)
            or getattr(optimizer, "fused_lamb_legacy", False),
            "sparse gradients": any(
                isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
                and module.sparse
                and module.weight.requires_grad
                for module in engine.module.modules()
            ),
            f"the optimizer wrapper {type(optimizer).__name__}": optimizer is not inner
            and type(optimizer) not in _WRAPPERS,
            "an offload ratio below 1 without bias correction": hasattr(optimizer, "backup_optimizer")
            and not all(group.get("bias_correction", True) for group in inner.param_groups),
            "Adagrad with several groups, which this release of DeepSpeed merges": merges_groups,
        }
    )


def _first(features: dict[str, object]) -> str | None:
    return next((name for name, used in features.items() if used), None)
