"""State dicts of modules whose parameters ZeRO-3 may have partitioned."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from dsdecouple import activation
from dsdecouple.backend.checkpoint_files import materialized
from dsdecouple.backend.params import full_shape, has_partition, write_full
from dsdecouple.callers import calling_package
from dsdecouple.errors import UnsupportedError

_CHECKED = "_dsdecouple_checks_loads"


def load(module: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load these entries of the state dict. Under ZeRO-3 one parameter at a time is gathered."""
    own = module.state_dict(keep_vars=True)
    partitioned = [name for name, value in own.items() if name in weights and has_partition(value)]
    for name in partitioned:
        write_full(own[name], materialized(weights[name]))
    others = OrderedDict((name, materialized(weights[name])) for name in weights.keys() - partitioned)
    # Without its modules' versions, torch takes a state dict for an old one and migrates it.
    vars(others)["_metadata"] = getattr(weights, "_metadata", getattr(own, "_metadata", None))
    module.load_state_dict(others, strict=False)


def refuse_empty_parameters(engine: Any) -> None:
    """On ZeRO-3, `target.load_state_dict(online.state_dict())` would copy nothing, with no error."""
    if engine.zero_optimization_partition_weights():
        for module in engine.modules():
            if not vars(module).get(_CHECKED):
                module.register_load_state_dict_pre_hook(_check_none_empty)
                vars(module)[_CHECKED] = True


def _check_none_empty(module: nn.Module, state_dict: Mapping[str, Any], prefix: str, *_: object) -> None:
    if prefix or not activation.is_integrating():
        return
    if calling_package(past={"torch"}) == "deepspeed":  # It loads the partitions in another way.
        return
    for name, param in module.named_parameters():
        value = state_dict.get(name)
        if (
            has_partition(param)
            and full_shape(param).numel()
            and isinstance(value, Tensor)
            and not value.numel()
        ):
            raise UnsupportedError(
                f"{name} is empty in this state dict, because ZeRO-3 had it partitioned. Call state_dict() "
                "and load_state_dict() inside engine.keep_gathered(), of each engine that they touch."
            )
