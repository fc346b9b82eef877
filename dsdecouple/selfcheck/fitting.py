"""Fits a user's config to a tiny model on the ranks at hand, and says what it has changed."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

from dsdecouple.selfcheck.config_file import Config, ConfigError
from dsdecouple.selfcheck.keys import check_keys
from dsdecouple.selfcheck.models import EXPERTS, SPLITS

ROWS = 4  # In each rank's micro-batch.
# Adam with this much epsilon follows the gradient's size, and so cannot hide a wrong one.
ADAM = {"lr": 0.6, "eps": 0.15, "betas": (0.8, 0.9), "weight_decay": 0.02}

# These log, write files, report to a server, or need the user's data or cluster.
_LEFT_OUT = (
    *("autotuning", "checkpoint", "comet", "comms_logger", "csv_monitor", "curriculum_learning"),
    *("data_efficiency", "dump_state", "elasticity", "flops_profiler", "monitor_config", "nebula"),
    *("memory_breakdown", "scheduler", "steps_per_print", "tensorboard", "wall_clock_breakdown", "wandb"),
)
_SECTIONS = (
    "zero_optimization",
    "optimizer",
    "fp16",
    "bf16",
    "bfloat16",
    "torch_autocast",
    "data_types",
    "tensor_parallel",
    "expert_parallel",
)
# At their usual sizes, the whole model would fit in one bucket and never be partitioned.
_LARGEST = {
    "reduce_bucket_size": 200,
    "stage3_prefetch_bucket_size": 200,
    "stage3_param_persistence_threshold": 20,
}
# The other settings of these sections describe the user's model.
_OF_AUTOTP = ("autotp_size", "tp_overlap_comm")
_OF_AUTOEP = (
    "autoep_size",
    "async_split_plan",
    "combine_impl",
    "deferred_dw_flush_period",
    "disable_triton_grouped_mm",
    "enabled",
    "gate_up_impl",
    "overlap_weight_grad",
    "row_weighting_impl",
    "use_grouped_mm",
)
_LARGEST_SCALE_POWER = 16
_SMALLEST_THRESHOLD = 0.1  # Under this the weights move by little more than 16 bits round away.


@dataclass
class Fitted:
    """A config that has been adapted to the check's model, with notes on what was changed."""

    config: Config
    notes: list[str] = field(default_factory=list)
    refused: str | None = None
    """A feature that the phases refuse, and with which no engine can be made for a trial."""

    @property
    def splits_weights(self) -> bool:
        return "tensor_parallel" in self.config or "expert_parallel" in self.config

    @property
    def accumulation_steps(self) -> int:
        return int(self.config["gradient_accumulation_steps"])

    @property
    def window(self) -> int:
        """The number of micro-batches from one accumulation boundary to the next."""
        return self.accumulation_steps if self.config.get("managed_gradient_accumulation", True) else 1

    @property
    def threshold(self) -> float:
        """The gradient norm that stock's step clips to, or `inf` if it does not clip."""
        return float(self.config.get("gradient_clipping", 1.0)) or math.inf


def fit(original: Config, *, ranks: int, on_cpu: bool) -> Fitted:
    ignored = check_keys(original)
    autos: list[str] = []
    config = _without_autos(
        {key: value for key, value in original.items() if key not in _LEFT_OUT}, "", autos
    )
    if isinstance(config.get("zero_optimization"), bool):  # The oldest spelling of a stage.
        config["zero_optimization"] = {"stage": int(config["zero_optimization"])}
    for name in _SECTIONS:
        if not isinstance(config.get(name, {}), dict):
            raise ConfigError(f'"{name}" must be an object, not {config[name]!r}.')
    fitted = Fitted(config)
    if ignored:
        fitted.notes.append(f"DeepSpeed ignores: {', '.join(ignored)}.")
    if left_out := [key for key in _LEFT_OUT if key in original]:
        fitted.notes.append(f"Left out: {', '.join(left_out)}.")
    if autos:
        fitted.notes.append(f'DeepSpeed\'s defaults stand in for "auto" in: {", ".join(autos)}.')
    if 0 < _number(config, "gradient_clipping", 1.0) < _SMALLEST_THRESHOLD:
        config["gradient_clipping"] = _SMALLEST_THRESHOLD
        fitted.notes.append(
            f"gradient_clipping is raised to {_SMALLEST_THRESHOLD}, so that the weights move."
        )
    _fit_parallelism(fitted, ranks, on_cpu=on_cpu)
    _fit_batch(fitted)
    _fit_zero(fitted, ranks)
    _fit_loss_scale(fitted)
    _fit_optimizer(fitted, on_cpu=on_cpu)
    return fitted


def _without_autos(section: Config, prefix: str, autos: list[str]) -> Config:
    kept = {}
    for key, value in section.items():
        if isinstance(value, str) and value.strip().lower() == "auto":
            autos.append(prefix + key)
        else:
            kept[key] = _without_autos(value, f"{prefix}{key}.", autos) if isinstance(value, dict) else value
    return kept


def _number(section: Config, key: str, default: float) -> float:
    value: Any = section.get(key, default)
    if isinstance(value, str):  # DeepSpeed takes sizes such as "5e8".
        with contextlib.suppress(ValueError):
            value = section[key] = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ConfigError(f'"{key}" must be a number of 0 or more, or "auto", not {value!r}.')
    return float(value)


def _fit_parallelism(fitted: Fitted, ranks: int, *, on_cpu: bool) -> None:
    def fit_size(section: Config, key: str) -> int:
        asked = max(int(_number(section, key, 1)), 1)
        section[key] = size = math.gcd(asked, ranks)
        if size != asked:
            fitted.notes.append(f"{key} is {size}, since {asked} does not divide the number of ranks.")
        return size

    config = fitted.config
    tensors, experts = config.pop("tensor_parallel", {}), config.pop("expert_parallel", {})
    if fit_size(tensors, "autotp_size") > 1:
        kept = {key: tensors[key] for key in _OF_AUTOTP if key in tensors}
        config["tensor_parallel"] = kept | {"partition_config": SPLITS}
    if experts.get("enabled"):
        fit_size(experts, "autoep_size")
        kept = {key: experts[key] for key in _OF_AUTOEP if key in experts}
        config["expert_parallel"] = kept | EXPERTS | ({"use_grouped_mm": False} if on_cpu else {})
    if "data_parallel_size" in config and "sequence_parallel_size" in config:
        config["data_parallel_size"] = ranks // fit_size(config, "sequence_parallel_size")
    if fitted.splits_weights:
        fitted.notes.append("Optimizers of whole tensors are left out, since split weights rule them out.")


def _fit_batch(fitted: Fitted) -> None:
    config = fitted.config
    steps = int(min(max(_number(config, "gradient_accumulation_steps", 2), 2), 4))
    config.pop("train_batch_size", None)
    config.update(train_micro_batch_size_per_gpu=ROWS, gradient_accumulation_steps=steps)
    fitted.notes.append(f"A window has {steps} micro-batches of {ROWS} rows on each rank.")


def _fit_zero(fitted: Fitted, ranks: int) -> None:
    zero = fitted.config.get("zero_optimization")
    if not zero:
        return
    zero.update({key: int(min(_number(zero, key, size), size)) for key, size in _LARGEST.items()})
    fitted.notes.append("ZeRO's buckets and persistence threshold are shrunk to the model's size.")
    if ranks % max(int(_number(zero, "zero_hpz_partition_size", 1)), 1):
        zero["zero_hpz_partition_size"] = 1
        fitted.notes.append("zero_hpz_partition_size does not fit this many ranks, and is 1.")
    offloads = [zero.get(name) for name in ("offload_optimizer", "offload_param")]
    if any(isinstance(offload, dict) and offload.get("device") == "nvme" for offload in offloads):
        fitted.refused = "NVMe offload"  # DeepSpeed would make its swap files as soon as it makes the engine.


def _fit_loss_scale(fitted: Fitted) -> None:
    fp16 = fitted.config.get("fp16", {})
    for key, largest in [
        ("initial_scale_power", _LARGEST_SCALE_POWER),
        ("loss_scale", 2**_LARGEST_SCALE_POWER),
    ]:
        if fp16.get("enabled") and _number(fp16, key, 0) > largest:
            fp16[key] = largest
            fitted.notes.append(f"fp16.{key} is lowered to {largest}, at which nothing overflows.")


def _fit_optimizer(fitted: Fitted, *, on_cpu: bool) -> None:
    """Choose the check's optimizer.

    An Adam is built by DeepSpeed, since its class decides which of DeepSpeed's code runs.
    """
    config = fitted.config
    optimizer = config.get("optimizer", {})
    kind, params = str(optimizer.get("type", "")).lower(), optimizer.get("params")
    if kind in ("adam", "adamw") or (kind == "muon" and config.get("zero_optimization", {}).get("stage")):
        # On a CPU, DeepSpeed's own Adams would have to be compiled first. Muon is made only to be refused.
        is_asked_for = isinstance(params, dict) and params.get("torch_adam", False)
        torch_adam = on_cpu or kind == "muon" or is_asked_for
        optimizer["params"] = {**ADAM, "adam_w_mode": True, "torch_adam": torch_adam}
        whose = "torch's" if torch_adam else "DeepSpeed's"
        fitted.notes.append(
            f"The optimizer is {whose} {optimizer['type']}, with settings of the check's own."
        )
    else:
        take_any_optimizer(config)
        stand_in = f", in place of {optimizer['type']}" if kind else ""
        fitted.notes.append(f"The optimizer is torch's AdamW{stand_in}.")
        torch_adam = True
    offload = config.get("zero_optimization", {}).get("offload_optimizer")
    if torch_adam and isinstance(offload, dict) and offload.pop("ratio", 1) != 1:
        fitted.notes.append("The whole optimizer is offloaded, since a ratio needs DeepSpeed's Adam.")


def take_any_optimizer(config: Config) -> None:
    config.pop("optimizer", None)
    config.update(zero_allow_untested_optimizer=True, zero_force_ds_cpu_optimizer=False)
