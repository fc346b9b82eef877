"""What steps under CPU offload: the program's optimizer, or DeepSpeedCPUAdam if that computes the same."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch.optim import Adam, AdamW

from dsdecouple.errors import UnsupportedError
from dsdecouple.optimizers import hooks, kinds, positions
from dsdecouple.optimizers.groups import Groups
from dsdecouple.optimizers.kinds import Kind

if TYPE_CHECKING:
    from dsdecouple.backend.store import Store

_IS_STILL_SAME = "_dsdecouple_is_still_same"
_BITSANDBYTES = ("Adam", "AdamW", "Adam32bit", "AdamW32bit")


def can_use_cpu_adam(optimizer: Any) -> bool:
    """Whether DeepSpeedCPUAdam can take this optimizer's place."""
    if _decouples_decay(optimizer) is None or hooks.has_foreign_wrapper(optimizer):
        return False
    choice = kinds.declared_or_known(optimizer)
    has_adams_state = all("exp_avg" in state for state in optimizer.state.values() if state)
    return has_adams_state and (choice is None or choice.kind is Kind.ELEMENTWISE)


def cpu_adam_for(optimizer: Any) -> Any:
    """Make a DeepSpeedCPUAdam to step in its place. It has the same groups, so schedulers go on working."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    decouples = _decouples_decay(optimizer)
    settings = {key: optimizer.defaults[key] for key in ("lr", "betas", "eps", "weight_decay")}
    stand_in = DeepSpeedCPUAdam(optimizer.param_groups, adamw_mode=decouples, **settings)
    vars(stand_in)[_IS_STILL_SAME] = lambda: _decouples_decay(optimizer) == decouples
    return stand_in


def require_still_same(optimizer: Any) -> None:
    """Before an update, raise if the program has since changed a setting that DeepSpeedCPUAdam lacks."""
    if _IS_STILL_SAME in vars(optimizer) and not vars(optimizer)[_IS_STILL_SAME]():
        raise UnsupportedError(
            "Under offload, DeepSpeedCPUAdam steps in place of this optimizer, and it lacks a setting that "
            "has been made since prepare(), such as amsgrad, maximize or an override of bitsandbytes. Write "
            '"zero_force_ds_cpu_optimizer": false in the DeepSpeed config, which keeps the optimizer.'
        )


def check_config(optimizer: Any, config: Mapping[str, Any]) -> None:
    """Refuse a partial offload unless the optimizer, which DeepSpeed gets as it is, is DeepSpeedCPUAdam."""
    zero = config.get("zero_optimization", {})
    offload = zero.get("offload_optimizer") or {}
    is_partial = zero.get("stage") == 3 and offload.get("device") == "cpu" and offload.get("ratio", 1) != 1
    if is_partial and type(optimizer).__name__ != "DeepSpeedCPUAdam":
        raise UnsupportedError(
            f'An offload_optimizer with a "ratio" below 1 works only with DeepSpeedCPUAdam, which does not '
            f"step in place of this {type(optimizer).__name__}. Take the ratio out, or use a plain "
            'torch.optim.AdamW without "zero_force_ds_cpu_optimizer": false.'
        )


def require_host_step(store: "Store", groups: Groups) -> None:
    """Refuse an optimizer whose kernels run only on the device."""
    host, device, cls = store.masters[0].tensor.device, store.engine.device, type(groups.optimizer)
    if host.type == device.type or (kinds.known_kind(cls) and not cls.__name__.startswith("Fused")):
        return
    if (failure := kinds.fails_on(host, groups, store.params)) and not kinds.fails_on(
        device, groups, store.params
    ):
        raise UnsupportedError(
            f"offload_optimizer keeps the master weights on the CPU, where {cls.__name__} cannot step: "
            f"{failure}. Turn offload_optimizer off, or use an optimizer that runs on a CPU, such as "
            "torch's, DeepSpeedCPUAdam or DeepSpeedCPULion."
        )


def require_own_state(store: "Store") -> None:
    """Refuse to resume another optimizer from the flat state of DeepSpeedCPUAdam."""
    optimizer = store.inner_optimizer
    foreign = optimizer.param_groups[0].keys() - getattr(optimizer, "defaults", {}).keys()
    if foreign >= {"bias_correction", "amsgrad"} and not isinstance(optimizer, Adam):
        raise UnsupportedError(
            f"This checkpoint has the state of DeepSpeedCPUAdam, which Accelerate had put in place of "
            f"{type(optimizer).__name__}. To go on from it, resume with torch.optim.AdamW. To start "
            f"{type(optimizer).__name__} from its weights, pass load_optimizer_states=False."
        )


def _decouples_decay(optimizer: Any) -> bool | None:
    """True for AdamW, False for Adam, and None for any other algorithm. A subclass may do anything."""
    cls, groups = type(optimizer), optimizer.param_groups
    package = cls.__module__.partition(".")[0]
    if (package, cls.__name__) == ("deepspeed", "FusedAdam"):
        return bool(optimizer.adam_w_mode)
    if package == "bitsandbytes" and cls.__name__.removeprefix("Paged") in _BITSANDBYTES:
        args = optimizer.args
        is_special = args.optim_bits != 32 or args.max_unorm or args.skip_zeros
        return None if is_special or positions.has_overrides(optimizer) else True  # Also its Adam.
    usual = {"amsgrad": False, "maximize": False, "decoupled_weight_decay": cls is AdamW}
    is_usual = all(group.get(key, value) == value for group in groups for key, value in usual.items())
    return cls is AdamW if cls in (Adam, AdamW) and is_usual else None
