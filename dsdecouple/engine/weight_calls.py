"""Wraps DeepSpeed's calls that gather, release or move weights, which would lose the loop's edits."""

from typing import Any

from dsdecouple.backend.partitioning import order_gathers_after_writes
from dsdecouple.backprop import scalars
from dsdecouple.overrides import Stock
from dsdecouple.state import registry


def save(stock: Stock, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if (controller := registry.find(engine)) is not None:
        controller.require_complete_update("This save")
    return release(stock, engine, *args, **kwargs)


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


def move_states(stock: Stock, engine: Any, *args: Any, **kwargs: Any) -> None:
    controller = registry.find(engine)
    if controller is None or not controller.backend.has_store:
        stock(*args, **kwargs)
        return
    controller.whole_grads.states_will_move()
    controller.weight_edits.write_back_gathered()
    stock(*args, **kwargs)
    order_gathers_after_writes()
    controller.store.gradients.follow_buffers()
    controller.whole_grads.states_moved()


def leave_gathered(stock: Stock, block: Any, *exception: Any) -> Any:
    """Leave `deepspeed.zero.GatheredParameters`, keeping edits of weights and what is held gathered."""
    alive = registry.controllers() if block.enabled else []
    for controller in alive:
        controller.weight_edits.write_back_gathered(block.params)
    scalars.sample()
    result = stock(*exception)
    order_gathers_after_writes()
    for partitioning in filter(None, (controller.partitioning for controller in alive)):
        partitioning.gather_held()
    return result
