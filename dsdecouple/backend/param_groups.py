"""Schedulers and loops go on setting the groups of an optimizer in whose place another one steps."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


def second_optimizer(engine: Any) -> Any:
    """ZeRO builds torch's Adagrad anew."""
    inner = getattr(engine.optimizer, "optimizer", None) if engine.zero_optimization() else None
    return None if inner is engine.basic_optimizer else inner


def share_groups(given: Optimizer, stepping: Optimizer, positions: Sequence[int]) -> RemovableHandle:
    """Make these groups of `given` those of `stepping`, also after a load, which replaces them."""

    def share(_loaded: object = None) -> None:
        for position, group in zip(positions, stepping.param_groups, strict=True):
            given.param_groups[position] = group

    for position, group in zip(positions, stepping.param_groups, strict=True):
        group.update(settings_of(given.param_groups[position]))
    share()
    return stepping.register_load_state_dict_post_hook(share)


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
