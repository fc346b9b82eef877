"""DeepSpeed configurations by name, such as "z2-bf16-offload"."""

import copy

import deepspeed
import torch

from dsdecouple.requirements import is_before

STAGES = ["z0", "z1", "z2", "z3"]
BASIC = [f"{stage}{precision}" for stage in STAGES for precision in ("", "-bf16")]
FP16 = [f"{stage}-fp16" for stage in STAGES]
OFFLOAD = ["z1-offload", "z2-offload", "z3-offload", "z2-bf16-offload", "z3-bf16-offload"]
VARIANTS = [
    *FP16,
    *OFFLOAD,
    *(f"{stage}-fp16-growing" for stage in STAGES),
    *(f"{stage}-autocast16" for stage in STAGES),
    *("z0-autocast", "z2-autocast", "z3-autocast"),
    *("z1-bf16-accum32", "z2-bf16-accum32", "z3-bf16-accum32", "z1-fp16-accum32"),
    *("z1-bf16-accum32-offload", "z2-bf16-accum32-offload", "z2-fp16-offload", "z3-fp16-growing-offload"),
    *("z1-overlap", "z2-overlap", "z3-overlap", "z1-scattered", "z2-scattered-overlap", "z2-roundrobin"),
    *("z2-aligned", "z2-allreduce", "z3-allreduce", "z3-subgroups", "z3-offload-subgroups"),
    *("z3-offload-params", "z3-persistent"),
]
EVERY = BASIC + VARIANTS

_ZERO_OPTIONS = {
    "offload": {"offload_optimizer": {"device": "cpu", "pin_memory": False}},
    "params": {"offload_param": {"device": "cpu", "pin_memory": False}},
    "overlap": {"overlap_comm": True},
    "scattered": {"contiguous_gradients": False},
    "roundrobin": {"round_robin_gradients": True},
    "aligned": {"parameter_alignment": True},
    "allreduce": {"reduce_scatter": False},
    "subgroups": {"sub_group_size": 20},
    "persistent": {"stage3_param_persistence_threshold": 10_000},
}
_OPTIONS = {
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "loss_scale": 128}},
    "growing": {"fp16": {"enabled": True, "initial_scale_power": 5, "loss_scale_window": 1, "hysteresis": 1}},
    "accum32": {"data_types": {"grad_accum_dtype": "fp32"}},
    "autocast": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
    "autocast16": {"torch_autocast": {"enabled": True, "dtype": "float16"}},
    "unmanaged": {"managed_gradient_accumulation": False},
}


def config_for(setup, gas=1, zero=None, **overrides):
    stage, *options = setup.split("-")
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": gas,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": int(stage[1]),
            "overlap_comm": False,
            "reduce_bucket_size": 40,  # Smaller than the model, and than its largest weight.
            "stage3_prefetch_bucket_size": 40,
            "stage3_param_persistence_threshold": 0,
        },
    }
    for option in options:
        if option in _ZERO_OPTIONS:
            config["zero_optimization"].update(copy.deepcopy(_ZERO_OPTIONS[option]))
        else:
            config.update(_OPTIONS[option])
    if deepspeed.get_accelerator().device_name() != "cpu":
        _use_streams(config["zero_optimization"])
        config["timers"] = {"throughput": {"enabled": False}}  # It syncs, which would hide races.
    config["zero_optimization"].update(zero or {})
    config.update(overrides)
    return copy.deepcopy({key: value for key, value in config.items() if value is not None})


def why_not_on_this_release(setup):
    options = set(setup.split("-"))
    if "aligned" in options and is_before("0.19.7"):
        return "that release has no parameter_alignment"
    if options >= {"z1", "accum32"} and options & {"fp16", "offload"} and is_before("0.19.8"):
        return "refused on that release, as tests/phases/test_old_releases.py shows"
    return None


def _use_streams(zero):
    """As people run on a device: reductions and copies go on beside the computation."""
    zero["overlap_comm"] |= zero["stage"] > 1
    for offload in {"offload_optimizer", "offload_param"}.intersection(zero):
        zero[offload]["pin_memory"] = True


def dtype_of(setup):
    return torch.bfloat16 if "-bf16" in setup else torch.float16 if "-fp16" in setup else torch.float32


def tolerance_of(*setups):
    """Relative, for a change of the weights or a gradient."""
    options = {option for setup in setups for option in setup.split("-")}
    return 4e-2 if options & {"bf16", "autocast"} else 6e-3 if options & {"fp16", "autocast16"} else 1e-5


def device():
    return torch.device(deepspeed.get_accelerator().current_device_name())
