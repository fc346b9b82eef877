"""Has each rank's backward reduce the same things in the same order, whichever branch it has taken."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import deepspeed.comm as dist
import torch
from torch import Tensor

from dsdecouple.backend import bucket_order
from dsdecouple.backprop import autograd
from dsdecouple.backprop.graph import node_of
from dsdecouple.devices.collectives import before_collectives
from dsdecouple.devices.transfers import upload
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.values import Activity

_joined: WeakKeyDictionary[Controller, int] = WeakKeyDictionary()
"""The last autograd task that torch has started and that the engine has taken part in."""
_watched: WeakKeyDictionary[Controller, int] = WeakKeyDictionary()
"""The last one that `reduce_at_the_end()` has been asked about."""


def expected(controller: Controller, wanted: Collection[int] | None, *, in_step: bool) -> Collection[int]:
    """The parameters that a backward may reach on any rank, where this one wants only some, or None for all.

    What is frozen here may be trained on another rank, as adapters are that each rank switches for itself.
    The ranks can ask each other about that only `in_step`, before the backward has reduced anything.
    """
    store = controller.store
    trainable = store.trainable()
    if wanted is not None and len(wanted) != len(trainable):
        return wanted
    if not store.in_phases or controller.engine.seq_dp_world_size == 1:
        return trainable
    possible = [index for index in range(len(store.params)) if index not in store.dormant]
    store.has_frozen |= store.reduces_zeros and not set(trainable).issuperset(possible)
    is_reducing = store.buckets is not None and store.buckets.stream is not None
    if not (store.every_rank_freezes and in_step) or is_reducing:
        return possible
    # Cheaper than to reduce zeros for what all have frozen.
    flags = upload([param.requires_grad for param in store.params], torch.int32, controller.engine.device)
    dist.all_reduce(flags, op=dist.ReduceOp.MAX, group=controller.engine.seq_data_parallel_group)
    return [index for index, flag in enumerate(flags.tolist()) if flag]


@contextmanager
def in_one_order(controllers: Iterable[Controller], is_coming: bucket_order.IsComing) -> Iterator[None]:
    """Around a run of autograd. An engine that joins later keeps its gradients until its epilogue."""
    stream = _begin(controllers, is_coming)
    try:
        yield
        if stream is not None:
            stream.finish()
    finally:
        if stream is not None:
            stream.abandon()


def join(controller: Controller, reached: Collection[int] | None) -> None:
    """A backward that torch has started has come to this engine, and takes along the others that it will."""
    if not controller.store.in_phases:
        controller.gradient_expected(controller.store.trainable() if reached is None else reached)
        return
    task = autograd.current_task()
    if _joined.get(controller) == task:
        return
    is_first = task not in _joined.values()
    together = [
        each for each in registry.controllers() if each is controller or (is_first and _is_ahead(each))
    ]
    for each in together:
        _joined[each] = task
        each.gradient_expected(expected(each, None, in_step=is_first))
    stream = _begin(together, lambda _param: None) if is_first else None
    if stream is not None and not autograd.is_nested():
        autograd.after_this_backward(stream.finish)


def reduce_at_the_end(controller: Controller) -> None:
    """For a backward that has gone past `engine.forward`, and so may have no epilogue."""
    if controller.store.buckets is not None and _watched.get(controller) != (task := autograd.current_task()):
        _watched[controller] = task
        if not autograd.is_nested():
            autograd.after_this_backward(partial(_reduce, controller))


def _reduce(controller: Controller) -> None:
    is_left = controller.activity is not Activity.BACKWARD and controller.store.is_open
    if is_left and controller.backend.reduces_in_backward:
        controller.engine.allreduce_gradients()


def _begin(controllers: Iterable[Controller], is_coming: bucket_order.IsComing) -> bucket_order.Stream | None:
    buckets = [found for each in controllers if (found := each.store.streaming_buckets()) is not None]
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
        not controller.is_driven
        or controller.store.buckets is None
        or controller.activity is not Activity.IDLE
    ):
        return False
    return any(map(_is_in_graph, controller.store.params))


def _is_in_graph(param: Tensor) -> bool:
    return autograd.accumulates_into(param) and autograd.needs(node_of(param))
