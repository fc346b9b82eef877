"""DeepSpeed's calls that save, load, release or move weights, and would lose what the loop has done."""

import inspect
from typing import Any

from dsdecouple.backend.partitioning import order_gathers_after_writes
from dsdecouple.backprop import scalars
from dsdecouple.engine import resharding
from dsdecouple.errors import DecoupleError
from dsdecouple.overrides import Stock
from dsdecouple.state import registry

# Users keep this entry: docs/optimizers.md has the layout, and every later release reads version 1.
_OUTSIDE, _VERSION = "dsdecouple_outside_tensors", 1


def save(stock: Stock, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if (controller := registry.find(engine)) is not None:
        controller.require_complete_update("This save")
    return release(stock, engine, *args, **kwargs)


def save_checkpoint(stock: Stock, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if (controller := registry.find(engine)) is not None and controller.outside is not None:
        call = inspect.signature(stock).bind(*args, **kwargs)
        saved = {"version": _VERSION, "optimizer": controller.outside.state_dict()}
        call.arguments["client_state"] = {**(call.arguments.get("client_state") or {}), _OUTSIDE: saved}
        args, kwargs = call.args, call.kwargs
    return save(stock, engine, *args, **kwargs)


def release(stock: Stock, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if (controller := registry.find(engine)) is None:
        return stock(*args, **kwargs)
    controller.weight_edits.sync_masters()
    holders = [each for each in registry.controllers() if each.partitioning and each.partitioning.is_holding]
    for holder in holders:  # Another engine's parameters may be in this one's module.
        holder.weight_edits.write_back_gathered()
    result = stock(*args, **kwargs)
    for partitioning in filter(None, (holder.partitioning for holder in holders)):
        partitioning.gather_held()
    return result


def load(stock: Stock, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if (controller := registry.find(engine)) is None:
        return stock(*args, **kwargs)
    options = inspect.signature(stock).bind(*args, **kwargs).arguments
    with resharding.if_needed(controller, options["load_dir"], options.get("tag")):
        path, client_state = stock(*args, **kwargs)
    if path is not None:
        controller.weight_edits.after_load(engine.module.parameters())
        saved = (client_state or {}).pop(_OUTSIDE, None)
        if options.get("load_optimizer_states", True) and not options.get("load_module_only", False):
            controller.optimizer_loaded()
            if controller.outside is not None:
                controller.outside.load_state_dict(_state_outside(saved, path))
    return path, client_state


def _state_outside(saved: Any, path: str) -> Any:
    if saved is None:
        raise DecoupleError(
            f"{path} has no state for this optimizer's tensors outside the model, and all else has been "
            "loaded. Resume with the optimizer that was saved, or pass load_optimizer_states=False."
        )
    if saved["version"] > _VERSION:
        raise DecoupleError(f"{path} is from a later release of dsdecouple. Upgrade dsdecouple.")
    return saved["optimizer"]


def move_states(stock: Stock, engine: Any, *args: Any, **kwargs: Any) -> None:
    controller = registry.find(engine)
    if controller is None or not controller.backend.has_store:
        stock(*args, **kwargs)
        return
    controller.whole_grads.states_will_move()
    controller.weight_edits.write_back_gathered()
    stock(*args, **kwargs)
    order_gathers_after_writes()
    controller.store.follow_buffers()
    controller.whole_grads.states_moved()


def leave_gathered(stock: Stock, block: Any, *exception: Any) -> Any:
    """At the end of `deepspeed.zero.GatheredParameters`."""
    alive = registry.controllers() if block.enabled else []
    for controller in alive:
        controller.weight_edits.write_back_gathered(block.params)
    scalars.sample()
    result = stock(*exception)
    order_gathers_after_writes()
    for partitioning in filter(None, (controller.partitioning for controller in alive)):
        partitioning.gather_held()
    return result
