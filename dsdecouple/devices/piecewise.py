"""Gives torch's Adam its gradient a piece at a time, with the same resulting bits.

On a CPU, the page faults of a fresh fp32 gradient take longer than Adam itself, and a small buffer stays
in the cache.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dsdecouple.devices.plain import fill
from dsdecouple.overrides import overridden
from dsdecouple.shards import Master, Shard

_PIECE = 1 << 20


def suits(optimizer: Any, tensor: Tensor) -> bool:
    """Whether this tensor is large, and can be stepped in pieces without anyone seeing the difference."""
    if tensor.numel() <= _PIECE or type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    step = type(optimizer).step
    while getattr(step, "__globals__", {}).get("__name__", "").startswith("torch.optim."):
        step = getattr(step, "__wrapped__", None)
    # The first step creates the moments, and so has to see the tensor whole.
    moments = [value for key, value in optimizer.state.get(tensor, {}).items() if key != "step"]
    are_flat = all(
        torch.is_tensor(each) and each.shape == tensor.shape and each.is_contiguous()
        for each in (tensor, *moments)
    )
    return step is None and bool(moments) and are_flat


def step(optimizer: Any, master: Master, shards: Sequence[Shard]) -> None:
    flat, state = master.tensor.detach().view(-1), optimizer.state[master.tensor]
    count, buffer = state["step"].clone(), flat.new_empty(_PIECE)
    ends = [shard.slot.offset + shard.slot.numel for shard in shards]
    group, states = dict(optimizer.param_groups[master.group]), dict[Tensor, Any]()
    with overridden(optimizer, param_groups=[group], state=states):
        for start in range(0, flat.numel(), _PIECE):
            span = slice(start, start + _PIECE)
            piece = flat[span]
            piece.grad = buffer[: piece.numel()]
            fill([(piece.grad, itertools.islice(shards, bisect.bisect(ends, start), None))], start)
            moments = {key: value.view(-1)[span] for key, value in state.items() if key != "step"}
            # Each piece starts from the same count, and leaves the next one in the master's own state.
            group["params"], states[piece] = [piece], {**moments, "step": state["step"].copy_(count)}
            optimizer.step()
