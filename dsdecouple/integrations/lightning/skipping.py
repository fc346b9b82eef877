"""Lets `training_step` return None if it does on every rank. Lightning refuses that, as it cannot tell.

A rank that skips alone would leave the others waiting in their backward. So the ranks compare before each
backward that communicates anyway, and before every backward once a batch has been skipped. Where the others
would not come to that comparison, a rank that skips waits for them at the store.
"""

from typing import Any

import torch
import torch.distributed as dist

from dsdecouple.errors import RankMismatchError
from dsdecouple.integrations.core import meeting
from dsdecouple.integrations.lightning.assembly import Assembly
from dsdecouple.overrides import overridden
from dsdecouple.state import registry

_REMEDY = "the others would wait for their gradients. Skip a batch on all ranks or on none."


def training_step(stock: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
    strategy = loop.trainer.strategy
    assembly = Assembly.find(strategy.model)
    if assembly is None or strategy.world_size == 1:
        return stock(*args, **kwargs)
    step, skipped = strategy.training_step, False

    def agreeing(*args: Any, **kwargs: Any) -> Any:
        nonlocal skipped
        entered = _submodules_entered(assembly)
        output = step(*args, **kwargs)
        skipped, compares = output is None, assembly.has_skipped or _communicates(assembly)
        assembly.has_skipped |= skipped
        # On ZeRO-3, ranks that run the model would be in its gathers by now.
        has_no_forward = entered is not None and entered == _submodules_entered(assembly)
        if skipped and (has_no_forward or not compares):
            _await_the_others(loop.trainer.fit_loop.total_batch_idx)
        elif compares:
            _compare(strategy, skipped=skipped, waits=assembly.has_skipped)
        return torch.zeros(()) if skipped else output

    with overridden(strategy, training_step=agreeing):
        result = stock(*args, **kwargs)
    return loop.output_result_cls(None) if skipped else result


def _communicates(assembly: Assembly) -> bool:
    """Whether this batch's backward does."""
    return assembly.syncs or bool(assembly.front.zero_optimization_partition_gradients())


def _submodules_entered(assembly: Assembly) -> int | None:
    partitioning = registry.controller_of(assembly.front).partitioning
    return None if partitioning is None else partitioning.submodules_entered


def _compare(strategy: Any, *, skipped: bool, waits: bool) -> None:
    """Raise if only some ranks have skipped. A rank that never `waits` for the device is spared a sync."""
    count = torch.full((), int(skipped), device=strategy.root_device)
    dist.all_reduce(count)
    if (waits or count.is_cpu) and 0 < (ranks := int(count)) < strategy.world_size:
        raise RankMismatchError(
            f"training_step returned None on {ranks} of {strategy.world_size} ranks, and {_REMEDY}"
        )


def _await_the_others(batch: int) -> None:
    name = f"skips/{batch}"  # Another rank may be about to skip a later batch.
    if not meeting.store_barrier(name):
        meeting.leave(name)
        raise RankMismatchError(
            f"training_step returned None on this rank, but not on all within {meeting.PATIENCE.seconds} s, "
            f"and {_REMEDY}"
        )
