"""Has each rank's backward reduce the same things in the same order, whichever branch it has taken."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import deepspeed.comm as dist
import torch
from torch import Tensor

from dsdecouple.backend.reduction import bucket_order
from dsdecouple.backprop import autograd
from dsdecouple.backprop.graph import node_of
from dsdecouple.devices.collectives import before_collectives
from dsdecouple.devices.transfers import upload
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.tasks import Chore
from dsdecouple.state.values import Activity


def expected(controller: Controller, wanted: Collection[int] | None, *, in_step: bool) -> Collection[int]:
    """The parameters that a backward may reach on any rank, where this one wants only some, or None for all.

    What is frozen here may be trained on another rank, as adapters are that each rank switches for itself.
    The ranks can ask each other about that only `in_step`, before the backward has reduced anything.
    """
    store = controller.store
    trainable = store.trainable()
    if wanted is not None and len(wanted) != len(trainable):
        return wanted
    if not store.mode.is_driven or controller.engine.seq_dp_world_size == 1:
        return trainable
    possible = [index for index in range(len(store.params)) if index not in store.reduction.dormant]
    if not set(trainable).issuperset(possible):
        store.reduction.note_frozen()
    if not (store.reduction.every_rank_freezes and in_step) or store.reduction.is_streaming:
        return possible
    # Cheaper than to reduce zeros for what all have frozen.
    flags = upload([param.requires_grad for param in store.params], torch.int32, controller.engine.device)
    dist.all_reduce(flags, op=dist.ReduceOp.MAX, group=controller.engine.seq_data_parallel_group)
    return [index for index, flag in enumerate(flags.tolist()) if flag]


@contextmanager
def in_one_order(controllers: Iterable[Controller], is_coming: bucket_order.IsComing) -> Iterator[None]:
    """Order the buckets for a run of autograd. An engine that joins later waits until its epilogue."""
    stream = _begin(controllers, is_coming)
    try:
        yield
        if stream is not None:
            stream.finish()
    finally:
        if stream is not None:
            stream.abandon()


def join(controller: Controller, reached: Collection[int] | None) -> None:
    """Have this engine join a backward that torch has started, with the others that it will reach."""
    if not controller.store.mode.is_driven:
        controller.gradient_expected(controller.store.trainable() if reached is None else reached)
        return
    task = autograd.current_task()
    if controller.tasks.has_done(Chore.JOIN, task):
        return
    is_first = not any(each.tasks.has_done(Chore.JOIN, task) for each in registry.controllers())
    together = [
        each for each in registry.controllers() if each is controller or (is_first and _is_ahead(each))
    ]
    for each in together:
        each.tasks.claim(Chore.JOIN, task)
        each.gradient_expected(expected(each, None, in_step=is_first))
    stream = _begin(together, lambda _param: None) if is_first else None
    if stream is not None and not autograd.is_nested():
        autograd.after_this_backward(stream.finish)


def reduce_at_the_end(controller: Controller) -> None:
    """Queue a reduction for a backward that has gone past `engine.forward`, and may have no epilogue."""
    if not controller.store.reduction.orders_buckets:
        return
    if controller.tasks.claim(Chore.REDUCE_AT_THE_END, autograd.current_task()) and not autograd.is_nested():
        autograd.after_this_backward(partial(_reduce, controller))


def _reduce(controller: Controller) -> None:
    is_left = controller.activity is not Activity.BACKWARD and controller.store.gradients.is_open
    if is_left and controller.backend.reduces_in_backward:
        controller.engine.allreduce_gradients()


def _begin(controllers: Iterable[Controller], is_coming: bucket_order.IsComing) -> bucket_order.Stream | None:
    buckets = [
        found for each in controllers if (found := each.store.reduction.streaming_buckets()) is not None
    ]
    if not buckets:
        return None
    stream = bucket_order.begin(buckets, is_coming)

    def before_collective() -> None:
        if autograd.current_task() != -1:  # Otherwise it is another thread's.
            stream.pause_at(autograd.current_node())

    stream.cleanup.enter_context(before_collectives(before_collective))
    return stream


def _is_ahead(controller: Controller) -> bool:
    if (
        not controller.is_supported
        or not controller.store.reduction.orders_buckets
        or controller.activity is not Activity.IDLE
    ):
        return False
    return any(map(_is_in_graph, controller.store.params))


def _is_in_graph(param: Tensor) -> bool:
    return autograd.accumulates_into(param) and autograd.needs(node_of(param))
