"""Work on files that some ranks do for all, and whose failure every rank raises.

In a process without ranks, such as a converter's, each function just does the work.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from dsdecouple.errors import DecoupleError

_Result = TypeVar("_Result")
_SHARED = "_dsdecouple_is_shared"


def own() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_rank_0() -> bool:
    return own() == 0


def gathered(step: str, work: Callable[[], _Result]) -> list[_Result]:
    """Do `work` on every rank, and return all their results. `step` names it for an error's message."""
    failure, result = None, None
    try:
        result = work()
    except Exception as error:
        failure = error
    cause = failure if type(failure) is DecoupleError else failure and f"{type(failure).__name__}: {failure}"
    heard: list[Any] = [(step, cause, result)] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(heard, heard[0])
    if failure := failure or _failure_among(heard, step):
        vars(failure)[_SHARED] = True
        raise failure
    return [result for *_, result in heard]


def is_shared(error: BaseException) -> bool:
    """Whether every rank is known to have stopped, and to raise this error or its like."""
    return _SHARED in vars(error) or not dist.is_initialized() or dist.get_world_size() == 1


def on_some(is_due: bool, step: str, work: Callable[[], object]) -> None:
    """Do `work` on the ranks where it `is_due`, while the others wait."""

    def work_if_due() -> None:
        if is_due:
            work()

    gathered(step, work_if_due)


def from_rank_0(step: str, work: Callable[[], _Result]) -> _Result:
    """Do `work` on rank 0, and return its result on every rank."""
    return gathered(step, lambda: [work()] if is_rank_0() else [])[0][0]


def _failure_among(heard: list[Any], step: str) -> Exception | None:
    for rank, (theirs, cause, _) in enumerate(heard):
        if isinstance(cause, DecoupleError):
            return cause
        if cause is not None:
            return DecoupleError(f"{step} has failed on rank {rank} ({cause}). Mend that, and try again.")
        if theirs != step:  # It must not pass for a rank that has written its files.
            return DecoupleError(
                f"{step} cannot go on, because rank {rank} has left it, as after an exception there. "
                "Let that exception end the job."
            )
    return None
