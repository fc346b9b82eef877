"""An optimizer's tensors that are in no model, such as a learned temperature. They stay out of DeepSpeed.

As on DDP, each rank steps them on its own gradient, and a checkpoint has rank 0's state for them.
"""

import math
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from dsdecouple.errors import UnsupportedError
from dsdecouple.optimizers import hooks, positions
from dsdecouple.optimizers.parts import Part, following
from dsdecouple.overrides import overridden


class OutsideTensors(Part):
    """The part of `source` that steps beside an engine."""

    def __init__(self, source: Optimizer, param_ids: Container[int]) -> None:
        super().__init__(source, param_ids)
        self.params: list[Tensor] = [
            each for group in self.optimizer.param_groups for each in group["params"]
        ]
        self._is_called = False

    def are_finite(self, device: torch.device) -> bool:
        """Whether these tensors' gradients are finite on every rank. All ranks call this."""
        grads = [param.grad for param in self.params if param.grad is not None]
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
        largest = torch.nn.utils.get_total_norm([grad for grad in dense if grad.numel()], math.inf)
        faults = largest.isfinite().logical_not().to(device, torch.int32, non_blocking=True)
        dist.all_reduce(faults)
        return not faults

    @contextmanager
    def beside(self, method: str, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Call `method` on this part after the block, which makes the same call on the engine's part.

        That call may advance the settings that both start from.
        """
        if self._is_called:  # One of the optimizer's methods calls another.
            yield
            return
        with overridden(self, _is_called=True), following([self]):
            yield
            with hooks.silenced(self.optimizer), positions.as_given(self.optimizer):
                result = getattr(self.optimizer, method)(*args, **kwargs)
        if isinstance(result, AbstractContextManager):
            raise UnsupportedError(
                f"optimizer.{method}() returns a context manager, which would miss the optimizer's tensors "
                "outside the model. Register them in the model, as nn.Parameters."
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        Optimizer.zero_grad(self.optimizer, set_to_none)  # FusedAdam's own takes no argument.

    def state_dict(self) -> dict[str, Any]:
        """Rank 0's state dict, on all ranks."""
        self.push_settings()
        saved = self.optimizer.state_dict()
        saved["state"] = {at: _on_host(state) for at, state in saved["state"].items()}
        shared = [saved]
        dist.broadcast_object_list(shared)
        return shared[0]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)
        self.pull_settings()


def _on_host(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value.cpu() if isinstance(value, Tensor) else value for key, value in state.items()}
