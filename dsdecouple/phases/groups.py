"""Parameters that an optimizer is given after DeepSpeed has wrapped it, and that get no master weights."""

from collections.abc import Callable
from typing import Any

from dsdecouple.errors import UnsupportedError, cannot_add_group
from dsdecouple.state import EngineState


def add_param_group(state: EngineState, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """On the optimizer inside DeepSpeed's wrapper."""
    if state.phased:
        raise cannot_add_group()
    state.warn_once(str(cannot_add_group()))  # A stock loop goes on as it does in stock.
    return original(*args, **kwargs)


def check_none_added(state: EngineState) -> None:
    """Find those from before the first phase call, and those that were put straight into `param_groups`."""
    store = state.store
    if store.updates_in_place:
        return
    masters = {id(master.tensor) for master in store.masters}
    for position, group in enumerate(store.inner_optimizer.param_groups):
        if not masters.issuperset(map(id, group["params"])):
            raise UnsupportedError(
                f"optimizer.param_groups[{position}] has a parameter that was added after "
                f"deepspeed.initialize(), as by add_param_group(). Take it out again. {cannot_add_group()}"
            )
