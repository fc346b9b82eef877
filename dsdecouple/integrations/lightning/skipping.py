"""Lets `training_step` return None if it does on every rank. Lightning refuses that, as it cannot tell.

A rank that skips alone leaves the others waiting in their backward. To raise on all of them, the ranks have
to agree before each backward, so they do that only for a `training_step` that is known to skip.
"""

import dis
import inspect
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from dsdecouple.errors import RankMismatchError
from dsdecouple.integrations.core import meeting
from dsdecouple.integrations.lightning.assembly import Assembly
from dsdecouple.overrides import overridden

_REMEDY = "the others would wait for their gradients. Skip a batch on all ranks or on none."


def training_step(stock: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
    strategy = loop.trainer.strategy
    assembly = Assembly.find(strategy.model)
    if assembly is None or strategy.world_size == 1:
        return stock(*args, **kwargs)
    if assembly.may_skip is None:
        assembly.may_skip = bool(_count(strategy, _spells_out_none(strategy.lightning_module)))
    step, skipped = strategy.training_step, False

    def agreeing(*args: Any, **kwargs: Any) -> Any:
        nonlocal skipped
        output = step(*args, **kwargs)
        skipped = output is None
        if assembly.may_skip:
            if 0 < (ranks := _count(strategy, skipped)) < strategy.world_size:
                raise RankMismatchError(
                    f"training_step returned None on {ranks} of {strategy.world_size} ranks, and {_REMEDY}"
                )
        elif skipped:
            _await_the_others()
            assembly.may_skip = True
        return torch.zeros(()) if skipped else output

    with overridden(strategy, training_step=agreeing):
        result = stock(*args, **kwargs)
    return loop.output_result_cls(None) if skipped else result


def _count(strategy: Any, holds: bool) -> int:
    ranks = torch.full((), int(holds), device=strategy.root_device)
    dist.all_reduce(ranks)
    return int(ranks)


def _await_the_others() -> None:
    if not meeting.all_arrive("skips"):
        meeting.leave("skips")
        raise RankMismatchError(
            f"training_step returned None on this rank, but not on all within {meeting.PATIENCE.seconds} s, "
            f"and {_REMEDY} If they are only slower, write `return None` in training_step itself."
        )


def _spells_out_none(module: Any) -> bool:
    """Whether the code of `training_step`, or of one that it overrides, returns or assigns a literal None."""
    owners = [each for each in type(module).__mro__ if each.__name__ != "LightningModule"]
    for step in filter(None, (vars(owner).get("training_step") for owner in (module, *owners))):
        code = getattr(inspect.unwrap(step), "__code__", None)
        if code is None:
            return True
        operations = list(dis.get_instructions(code))
        for first, then in pairwise([*operations, operations[-1]]):
            is_none = first.opcode in dis.hasconst and first.argval is None
            if is_none and (
                first.opname == "RETURN_CONST" or then.opname.startswith(("RETURN", "STORE", "JUMP"))
            ):
                return True
    return False
