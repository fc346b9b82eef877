"""Keeps parameters without a gradient still, as PyTorch does, inside a flat master tensor."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from dsdecouple.backend.store import Store
from dsdecouple.overrides import overridden
from dsdecouple.requirements import uses
from dsdecouple.shards import Master

uses("torch", "_foreach_copy_ _foreach_zero_")


@contextmanager
def skipping_unused(store: Store) -> Iterator[None]:
    """Within this, the inner optimizer's step leaves their values and moments as they are."""
    affected = {
        id(master.tensor): master
        for master in store.masters
        if not store.with_gradient.issuperset(master.indices)
    }
    with ExitStack() as stack:
        if affected and not store.updates_in_place:
            for optimizer in store.inner_optimizers:
                stack.enter_context(_skipping(optimizer, affected, store.with_gradient))
        yield
    if affected:
        store.relink_moments()


@contextmanager
def _skipping(optimizer: Any, affected: dict[int, Master], used: set[int]) -> Iterator[None]:
    original = optimizer.step

    def step(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for group in optimizer.param_groups:
                for master in (affected[id(t)] for t in group["params"] if id(t) in affected):
                    if used.isdisjoint(master.indices):
                        stack.enter_context(_without_gradient(master.tensor))
                    else:
                        stack.enter_context(_restored(optimizer, master, used))
            return original(*args, **kwargs)

    with overridden(optimizer, step=step):
        yield


@contextmanager
def _without_gradient(tensor: Tensor) -> Iterator[None]:
    grad, tensor.grad = tensor.grad, None
    try:
        yield
    finally:
        tensor.grad = grad


@contextmanager
def _restored(optimizer: Any, master: Master, used: set[int]) -> Iterator[None]:
    def unused_in(tensor: Tensor) -> list[Tensor]:
        flat = tensor.detach().view(-1)
        return [flat.narrow(0, slot.offset, slot.numel) for slot in master.slots if slot.index not in used]

    values = unused_in(master.tensor)
    moments = [
        part
        for moment in optimizer.state.get(master.tensor, {}).values()
        if torch.is_tensor(moment) and moment.shape == master.tensor.shape
        for part in unused_in(moment)
    ]
    if not values:  # The unused ones are in other ranks' shards.
        yield
        return
    parts = values + moments
    saved = [torch.empty_like(part) for part in parts]
    torch._foreach_copy_(saved, parts)
    # The first step creates the moments. With no value to decay, they start as for an untouched parameter.
    torch._foreach_zero_(values)
    try:
        yield
    finally:
        torch._foreach_copy_(parts, saved)
