"""The protocol between the layer and one DeepSpeed optimizer wrapper.

A gradient is in one of two hands. DeepSpeed has it from the first backward on, in whatever form it
likes. `collect()` finishes the reduction and describes the result as shards, which are views of
DeepSpeed's own buffers. The next backward hands it back through `open()`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

from dsdecouple.errors import PhaseOrderError
from dsdecouple.gradients.loss_scale import loss_scale_of
from dsdecouple.gradients.shards import Master, Placement, Shard
from dsdecouple.overrides import overridden


class Store(ABC):
    """Where one engine's gradients are, and how to finish, apply and discard them."""

    params: list[Tensor]
    """The trained parameters. Everything else names a parameter by its index here."""
    index_of: dict[int, int]
    """By the `id` of a parameter."""
    placements: list[Placement]
    masters: list[Master]

    exposed = False
    """The shards are the parameters' `.grad`, which the loop can see and edit behind our back."""
    updates_in_place = False
    """The optimizer updates the parameters themselves, not a copy or a flattening of them."""
    frees_gradient_in_step = False
    """Stock's step gives the gradient up as it goes, and not only once it has succeeded."""
    bucketed_on_arrival: Container[int] = ()
    """The parameters whose gradient DeepSpeed takes as it arrives, and only once per backward."""
    _restarts_after_boundary = True
    """DeepSpeed cannot be relied on to go on accumulating after it has closed a window."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self.engine = engine
        self.optimizer = engine.optimizer
        self.loss_scale = loss_scale_of(engine)
        self.given: set[int] = set()
        """The parameters whose `.grad` would not be None in PyTorch."""
        self.arrived: set[int] = set()
        """The parameters that the running backward has reached."""
        self.reduction_checksum = 0
        """Of the parameters that this rank has reduced. Ranks that differ in it have mixed gradients up."""
        self.follows_pytorch = False
        """The loop has made a phase call, so that stock's bits are no longer the promise."""
        self.is_open = False
        self._closed_late = False
        self._scale = 1.0
        self._with_deepspeed = False
        self._reduced = False
        self._shards: dict[int, Shard] | None = None

    @property
    def unit(self) -> float:
        """The factor of a gradient as DeepSpeed has it: the inverse of the loss scale that it carries."""
        return 1.0 / self._scale

    @property
    def inner_optimizer(self) -> Any:
        return self.optimizer.optimizer

    @property
    def inner_optimizers(self) -> list[Any]:
        """With any second one that the wrapper has made for a part of the masters."""
        return [self.inner_optimizer]

    @property
    def has_several_groups(self) -> bool:
        return len(self.inner_optimizer.param_groups) > 1

    def optimizer_of(self, master: Master) -> Any:
        return self.inner_optimizer

    @property
    def has_been_read(self) -> bool:
        """Whether this window's gradient has been collected, and so is no longer where stock has it."""
        return self._shards is not None or self._has_set_aside()

    def has_gradient(self) -> bool:
        return bool(self.given)

    def trainable(self) -> list[int]:
        return [index for index, param in enumerate(self.params) if param.requires_grad]

    def open(self) -> None:
        """Get ready for gradients that add to what is there."""
        if self.is_open:
            return
        if self._shards:
            self.require_reloaded("lp_grads")
        scale = self.loss_scale.value()
        if self._with_deepspeed and (
            scale != self._scale or (self._reduced and self._restarts_after_boundary)
        ):
            self.collect()
        if not self._with_deepspeed:
            held = self._held()
            self._scale = scale
            self._resume(held)
        self._shards = None
        self._with_deepspeed = self.is_open = True
        self._reduced = self._closed_late = False
        self._tell_boundary(self.engine.is_gradient_accumulation_boundary())

    def note_reduced(self, index: int) -> None:
        self.reduction_checksum = hash((self.reduction_checksum, index))

    def close(self) -> None:
        """The backward has ended."""
        self.is_open = False
        self.arrived.clear()

    @contextmanager
    def reducing(self) -> Iterator[None]:
        """Around each reduction that DeepSpeed makes at the end of a backward."""
        self.open()
        boundary = bool(self.engine.is_gradient_accumulation_boundary())
        self._tell_boundary(boundary)
        with self._around_reduction(boundary):
            yield
        self._reduced = boundary
        self.close()

    def collect(self) -> dict[int, Shard]:
        """This rank's shards of the reduced gradient. It may communicate, so all ranks call it."""
        if self.given:
            self.require_reloaded("lp_grads")
        if not self._with_deepspeed:
            if self._shards is not None or not self.given:
                return self._held()
            self.open()  # Gradients that are zero without any backward need buffers too.
        if not self._reduced:
            unfinished, self.is_open = self.is_open, True
            with overridden(self.engine, _is_gradient_accumulation_boundary=True), torch.no_grad():
                self._close_late(unfinished=unfinished)
            self._tell_boundary(self.engine.is_gradient_accumulation_boundary())
            self.close()
            self._closed_late = True
        self._with_deepspeed = False
        self._shards = self._take()
        return self._shards

    def give(self, indices: Iterable[int]) -> dict[int, Shard]:
        """Collect, with zeros for those of these parameters that have no gradient."""
        missing = set(indices) - self.given
        if missing:
            self.open()
            self.given |= missing
        return self.collect()

    def drop(self, indices: Iterable[int]) -> None:
        """Discard the gradients of some parameters."""
        shards = self.collect()
        for index in indices:
            self.given.discard(index)
            if index in shards:
                shards.pop(index).data.zero_()

    def discard(self) -> None:
        """Drop every gradient, in whatever state a backward has left it."""
        self._clear()
        self.forget()

    def unscale(self) -> None:  # noqa: B027
        """Take the loss scale out of `.grad`, where that is the gradient."""

    def keep_as_zeros(self, indices: set[int]) -> None:
        """After `discard()`: these parameters have a gradient of zero, and not None."""
        self.given |= indices

    def forget(self) -> None:
        """DeepSpeed has used the gradient up."""
        self.given.clear()
        self.reduction_checksum = 0
        self._shards = None
        self._with_deepspeed = self._reduced = False
        self.close()

    def hand_back(self) -> None:
        """Leave the gradient as stock's update expects it."""
        if self._with_deepspeed and self._reduced and not self._has_set_aside():
            return
        if self._with_deepspeed or self.has_gradient():
            self.show()
            self._publish()

    def show(self) -> dict[int, Shard]:
        """Collect, and make DeepSpeed's buffers hold what its accessors take them to hold."""
        shards = self.collect()
        unit = self.unit
        for shard in shards.values():
            shard.rebase(unit)
        return shards

    def follow_buffers(self) -> None:
        """`offload_states()` or `reload_states()` has moved the buffers. Each shard keeps its factor."""
        if self._shards:
            # A view that stayed behind would keep the device's memory, and edits of it would be lost.
            moved = {} if "lp_grads" in self._offloaded() else self._take()
            for index, shard in self._shards.items():
                shard.data = moved[index].data if moved else shard.data.new_empty(0)

    def require_reloaded(self, *kinds: str) -> None:
        """Refuse to go on without these of `OffloadStateTypeEnum`'s kinds of state."""
        if away := sorted(self._offloaded().intersection(kinds)):
            raise PhaseOrderError(
                f"This call needs {', '.join(away)}, which offload_states() has moved away. "
                "Call engine.reload_states() first."
            )

    def note_written(self, shard: Shard) -> None:  # noqa: B027
        """One of DeepSpeed's setters has changed this shard. Renew what DeepSpeed has derived from it."""

    def copied_weights(self) -> dict[int, Tensor]:
        """This rank's run of each of the model's weights that an update overwrites from a master."""
        return {
            slot.index: param.detach().reshape(-1).narrow(0, slot.start, slot.numel)
            for master in self.masters
            for slot in master.slots
            if slot.numel and (param := self.params[slot.index]).numel()  # Empty after offload_states().
        }

    def reattach_weights(self) -> None:  # noqa: B027
        """After an update, point any parameter that was given new `.data` at the updated weights."""

    def threshold_in_stock_step(self) -> float:
        return float(getattr(self.optimizer, "clip_grad", self.engine.gradient_clipping()))

    def reported_norm(self, norm: float) -> float | Tensor:
        """A norm in the type that stock's `get_global_grad_norm()` has for this wrapper."""
        return torch.tensor(norm, dtype=torch.float32, device=self.engine.device)

    def in_stock_update(self) -> AbstractContextManager[None]:
        """Around the wrapper's step in a loop that makes no phase call."""
        return self.loss_scale.in_stock_update()

    def watch(self, cleanup: ExitStack) -> None:  # noqa: B027
        """Intercept what else this store has to hear of."""

    def start_as_pytorch(self) -> None:  # noqa: B027
        """Undo what DeepSpeed's set-up has done to the optimizer, unless training has begun."""

    def before_prologue(self) -> None:  # noqa: B027
        """DeepSpeed's backward prologue is about to run."""

    @abstractmethod
    def survives_stock_zero_grad(self, *, of_optimizer: bool) -> bool:
        """Whether stock's `zero_grad()`, the engine's or the optimizer's, keeps the gradient now."""

    @abstractmethod
    def applying(self, shards: dict[int, Shard]) -> AbstractContextManager[None]:
        """Make the wrapper's step apply these shards as they are, and leave them in place."""

    @abstractmethod
    def _resume(self, held: dict[int, Shard]) -> None:
        """Let DeepSpeed accumulate on top of these shards, of which there may be none."""

    @abstractmethod
    def _around_reduction(self, boundary: bool) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _take(self) -> dict[int, Shard]:
        """Describe DeepSpeed's reduced gradient as shards."""

    @abstractmethod
    def _clear(self) -> None: ...

    def _close_late(self, *, unfinished: bool) -> None:
        """Reduce, although the last backward did not know that it was the last.

        It is `unfinished` if it went past the engine, so that DeepSpeed's epilogue has not run.
        """
        self.engine.allreduce_gradients()

    def _publish(self) -> None:  # noqa: B027
        """Renew whatever DeepSpeed has derived from the gradient."""

    def _offloaded(self) -> set[str]:
        return {kind.name for kind in getattr(self.optimizer, "offloaded_states", ())}

    def _held(self) -> dict[int, Shard]:
        return self._shards if self._shards is not None else {}

    def _has_set_aside(self) -> bool:
        return False

    def _tell_boundary(self, boundary: bool) -> None:
        if hasattr(self.optimizer, "set_gradient_accumulation_boundary"):
            self.optimizer.set_gradient_accumulation_boundary(boundary)

    def _index(self, groups: Sequence[Sequence[Tensor]]) -> list[list[int]]:
        """Number the parameters of the wrapper's groups, and give each group's numbers."""
        self.params = [param for group in groups for param in group]
        self.index_of = {id(param): index for index, param in enumerate(self.params)}
        return [[self.index_of[id(param)] for param in group] for group in groups]

    def _with_offload_norms(self, shards: dict[int, Shard]) -> dict[int, Shard]:
        """DeepSpeed takes each shard's norm before it copies it to the host, which saves a pass there."""
        for index, shard in shards.items():
            shard.data_norm = self.optimizer.norm_for_param_grads.get(
                self.optimizer.get_param_id(self.params[index])
            )
        return shards

    def _as_shards(self, tensor_of: Callable[[Master], Iterable[Tensor]]) -> dict[int, Shard]:
        """Shards of the given parameters, from one tensor for each slot of each master."""
        unit = self.unit
        return {
            slot.index: Shard(slot, data, unit)
            for master in self.masters
            for slot, data in zip(master.slots, tensor_of(master), strict=False)
            if slot.index in self.given
        }


def views(master: Master, flat: Tensor) -> list[Tensor]:
    return [flat.narrow(0, slot.offset, slot.numel) for slot in master.slots]


@contextmanager
def requires_grad_flipped(params: list[Tensor]) -> Iterator[None]:
    """DeepSpeed goes by `requires_grad` at the boundary, and PyTorch by what it was in the backward."""
    for param in params:
        param.requires_grad_(not param.requires_grad)
    try:
        yield
    finally:
        for param in params:
            param.requires_grad_(not param.requires_grad)


def unscale_in_place(shards: Iterable[Shard]) -> None:
    for shard in shards:
        shard.rebase(1.0)
