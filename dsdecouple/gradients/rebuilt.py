"""ZeRO builds torch's Adagrad anew, while schedulers and loops go on setting the first one's groups."""

from contextlib import ExitStack
from typing import Any

from deepspeed import DeepSpeedEngine


def has_merged_groups(engine: DeepSpeedEngine) -> bool:
    rebuilt = _rebuilt(engine)
    return rebuilt is not None and len(rebuilt.param_groups) != len(engine.basic_optimizer.param_groups)


def share_groups(engine: DeepSpeedEngine, cleanup: ExitStack) -> None:
    given, rebuilt = engine.basic_optimizer, _rebuilt(engine)
    if rebuilt is None:
        return

    def share(_loaded: object = None) -> None:
        given.param_groups[:] = rebuilt.param_groups

    for group, settings in zip(rebuilt.param_groups, given.param_groups, strict=True):
        group.update({key: value for key, value in settings.items() if key != "params"})
    share()
    cleanup.callback(rebuilt.register_load_state_dict_post_hook(share).remove)  # A load replaces the groups.


def _rebuilt(engine: DeepSpeedEngine) -> Any:
    inner = getattr(engine.optimizer, "optimizer", None) if engine.zero_optimization() else None
    return None if inner is engine.basic_optimizer else inner
