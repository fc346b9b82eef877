"""Gives torch's Adam its gradient a piece at a time, with the same resulting bits.

On a CPU, the page faults of a fresh fp32 gradient take longer than Adam itself, and a small buffer stays
in the cache.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dsdecouple.devices.plain import GradientsOf, assemble, fill
from dsdecouple.overrides import overridden
from dsdecouple.shards import Master, Shard

_PIECE = 1 << 20
_TRUSTED_WRAPPERS = ("torch.optim.", "dsdecouple.")


class Piecewise:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._original_step = optimizer, optimizer.step
        self._deferred: dict[int, Sequence[Shard]] = {}

    @staticmethod
    def suits(optimizer: Any) -> bool:
        """Not if anyone else's code runs within the step. It would expect one call, and a whole gradient."""
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            return False
        step = optimizer.step
        while getattr(step, "__globals__", {}).get("__name__", "").startswith(_TRUSTED_WRAPPERS):
            step = getattr(step, "__wrapped__", None)
        return step is None

    @contextmanager
    def stepping(self) -> Iterator[GradientsOf]:
        with overridden(self._optimizer, step=self._step):
            yield self._gradients_of

    def _gradients_of(self, shards_of: Mapping[Master, Sequence[Shard]]) -> list[Tensor]:
        """Each gradient, or a stand-in that holds no memory and that `_step()` replaces."""
        large = {master for master in shards_of if master.tensor.numel() > _PIECE}
        deferred = {master for master in large if self._can_be_cut(master.tensor)}
        self._deferred.update((id(master.tensor), shards_of[master]) for master in deferred)
        whole = iter(
            assemble({master: shards for master, shards in shards_of.items() if master not in deferred})
        )
        return [
            master.tensor.new_full((), math.nan).expand(master.tensor.shape)
            if master in deferred
            else next(whole)
            for master in shards_of
        ]

    def _can_be_cut(self, tensor: Tensor) -> bool:
        # The first step creates the moments, and so has to see the tensor whole.
        moments = [value for key, value in self._optimizer.state.get(tensor, {}).items() if key != "step"]
        are_flat = all(
            torch.is_tensor(each) and each.shape == tensor.shape and each.is_contiguous()
            for each in (tensor, *moments)
        )
        return tensor.is_cpu and bool(moments) and are_flat

    def _step(self) -> None:
        if not self._deferred:
            self._original_step()
            return
        for group in self._optimizer.param_groups:
            tensors = [tensor for tensor in group["params"] if tensor.grad is not None]
            if whole := [tensor for tensor in tensors if id(tensor) not in self._deferred]:
                self._step_only(group, whole, self._optimizer.state)
            for tensor in tensors:
                if id(tensor) in self._deferred:
                    self._step_in_pieces(group, tensor, self._deferred[id(tensor)])

    def _step_in_pieces(self, group: dict[str, Any], tensor: Tensor, shards: Sequence[Shard]) -> None:
        flat, state = tensor.detach().view(-1), self._optimizer.state[tensor]
        count, buffer = state["step"].clone(), flat.new_empty(_PIECE)
        ends = [shard.slot.offset + shard.slot.numel for shard in shards]
        for start in range(0, flat.numel(), _PIECE):
            span = slice(start, start + _PIECE)
            piece = flat[span]
            piece.grad = buffer[: piece.numel()]
            fill([(piece.grad, itertools.islice(shards, bisect.bisect(ends, start), None))], start)
            moments = {key: value.view(-1)[span] for key, value in state.items() if key != "step"}
            # Each piece starts from the same count, and leaves the next one in the master's own state.
            self._step_only(group, [piece], {piece: {**moments, "step": state["step"].copy_(count)}})

    def _step_only(self, group: dict[str, Any], tensors: list[Tensor], state: object) -> None:
        with overridden(self._optimizer, param_groups=[{**group, "params": tensors}], state=state):
            self._original_step()
