"""Refuses optimizers that need more of a closure than a gradient.

Importing this does not import DeepSpeed.
"""

from typing import Any

from dsdecouple.errors import UnsupportedError
from dsdecouple.optimizers import kinds
from dsdecouple.optimizers.groups import Groups
from dsdecouple.state import registry


def check_closure(engine: Any) -> None:
    """Refuse an optimizer whose step does more with its closure than call it first.

    The layer evaluates a closure once, before the update, and the optimizer never gets it.
    """
    controller, optimizer = registry.controller_of(engine), engine.basic_optimizer
    store = controller.store
    if kinds.needs_closure(
        optimizer, lambda: Groups(optimizer, controller.layout.groups_now()), store.params
    ):
        raise UnsupportedError(
            f"{type(optimizer).__name__}.step() evaluates its closure at other weights, or uses its loss, "
            "which DeepSpeed cannot do within an update. Call the optimizer's stages from the loop, such as "
            "SAM's first_step() and second_step(), or use a variant that needs no closure."
        )
