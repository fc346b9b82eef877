"""Lets `training_step` return None if it does on every rank. Lightning refuses that, as it cannot tell.

A rank that skips alone would leave the others waiting in their backward. So before each backward that
communicates anyway, the ranks compare which batches they have skipped.
"""

import zlib
from typing import Any

import torch
import torch.distributed as dist

from dsdecouple.devices.transfers import upload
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
        skipped = output is None
        if skipped and entered is not None and entered == _submodules_entered(assembly):
            _await_the_others()  # On ZeRO-3, ranks that run the model are in its gathers by now.
        else:
            if skipped:
                assembly.skipped_batches.append(loop.trainer.fit_loop.total_batch_idx)
            if assembly.syncs or assembly.front.zero_optimization_partition_gradients():
                _compare(assembly, strategy)
        return torch.zeros(()) if skipped else output

    with overridden(strategy, training_step=agreeing):
        result = stock(*args, **kwargs)
    return loop.output_result_cls(None) if skipped else result


def _submodules_entered(assembly: Assembly) -> int | None:
    partitioning = registry.controller_of(assembly.front).partitioning
    return None if partitioning is None else partitioning.submodules_entered


def _compare(assembly: Assembly, strategy: Any) -> None:
    """Raise unless all ranks have skipped the same batches. One with none does not wait for its device."""
    batches, assembly.skipped_batches = assembly.skipped_batches, []
    checksum = zlib.crc32(repr(batches).encode()) if batches else 0
    message = upload([bool(batches), checksum], torch.int64, strategy.root_device)
    dist.all_reduce(message)
    if batches or message.is_cpu:
        ranks, total = message.tolist()
        if total != checksum * strategy.world_size:
            where = f"on {ranks} of {strategy.world_size} ranks"
            where += " for different batches" if ranks == strategy.world_size else ""
            raise RankMismatchError(f"training_step returned None {where}, and {_REMEDY}")


def _await_the_others() -> None:
    patience = meeting.almost_the_timeout()  # A rank that is only slow must not end the run.
    if not meeting.store_barrier("skips", patience):
        meeting.leave("skips")
        raise RankMismatchError(
            f"training_step returned None on this rank, but not on all within {patience.seconds} s, "
            f"and {_REMEDY}"
        )
