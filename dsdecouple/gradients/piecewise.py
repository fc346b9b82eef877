"""Hands the optimizer its gradient a piece at a time, where that gives the same bits.

On a CPU, the page faults of a fresh fp32 gradient take longer than Adam itself, and a small buffer stays
in the cache. A device's allocator keeps its memory, so there the gradient is built whole.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizer

from dsdecouple.gradients.shards import Master, Shard, assemble, pieces_of
from dsdecouple.overrides import overridden

_PIECE = 1 << 20
_ELEMENTWISE = (torch.optim.Adam, torch.optim.AdamW)
_TRUSTED_WRAPPERS = ("torch.optim.", "dsdecouple.")


class Piecewise:
    """Gives the masters their gradients for one update."""

    def __init__(self, optimizer: Any, shards: dict[int, Shard]) -> None:
        self._optimizer, self._original_step, self._shards = optimizer, optimizer.step, shards
        self._is_possible = type(optimizer) in _ELEMENTWISE and not _is_watched(optimizer)
        self._deferred: dict[int, Master] = {}

    def takes(self, master: Master) -> bool:
        tensor = master.tensor
        if not self._is_possible or not tensor.is_cpu or tensor.numel() <= _PIECE:
            return False
        # The first step creates the moments, and so has to see the tensor whole.
        moments = [value for key, value in self._optimizer.state.get(tensor, {}).items() if key != "step"]
        return bool(moments) and all(
            torch.is_tensor(each) and each.shape == tensor.shape and each.is_contiguous()
            for each in (tensor, *moments)
        )

    def gradient_of(self, master: Master) -> Tensor:
        """The gradient, or a stand-in that holds no memory and that `stepping()` replaces."""
        if not self.takes(master):
            return assemble(master, self._shards)
        self._deferred[id(master.tensor)] = master
        return master.tensor.new_full((), math.nan).expand(master.tensor.shape)

    def stepping(self) -> AbstractContextManager[None]:
        return overridden(self._optimizer, step=self._step) if self._is_possible else nullcontext()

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
                    self._step_in_pieces(group, self._deferred[id(tensor)])

    def _step_in_pieces(self, group: dict[str, Any], master: Master) -> None:
        flat, state = master.tensor.detach().view(-1), self._optimizer.state[master.tensor]
        count = state["step"].clone()
        for start, gradient in pieces_of(master, self._shards, flat.new_empty(_PIECE)):
            span = slice(start, start + _PIECE)
            piece = flat[span]
            piece.grad = gradient
            moments = {key: value.view(-1)[span] for key, value in state.items() if key != "step"}
            # Each piece starts from the same count, and leaves the next one in the master's own state.
            self._step_only(group, [piece], {piece: {**moments, "step": state["step"].copy_(count)}})

    def _step_only(self, group: dict[str, Any], tensors: list[Tensor], state: object) -> None:
        with overridden(self._optimizer, param_groups=[{**group, "params": tensors}], state=state):
            self._original_step()


def _is_watched(optimizer: Any) -> bool:
    """Whether anyone else's code runs within the step. It would expect one call, and a whole gradient."""
    if (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or torch_optimizer._global_optimizer_pre_hooks
        or torch_optimizer._global_optimizer_post_hooks
    ):
        return True
    step = optimizer.step
    while step is not None:
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith(_TRUSTED_WRAPPERS):
            return True
        step = getattr(step, "__wrapped__", None)
    return False
