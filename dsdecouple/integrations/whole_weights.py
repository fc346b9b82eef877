"""Reading and writing one whole parameter at any ZeRO stage, whether or not an engine has it yet."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor


def read(param: Tensor, *, keep: bool) -> Tensor | None:
    """A copy on the CPU. Every rank calls this, and only those that `keep` it get one."""
    with _gathered(param, modifier_rank=None):
        return param.detach().to("cpu", copy=True) if keep else None


def write(param: Tensor, value: Tensor) -> None:
    with _gathered(param, modifier_rank=0), torch.no_grad():
        param.copy_(value)


def _gathered(param: Tensor, modifier_rank: int | None) -> AbstractContextManager[None]:
    # Here, since a program that imports a framework may never import DeepSpeed.
    from deepspeed import zero

    from dsdecouple.gradients.partitioning import settle_prefetches_of

    settle_prefetches_of([param])
    gathered: AbstractContextManager[None] = zero.GatheredParameters(param, modifier_rank=modifier_rank)
    return gathered
