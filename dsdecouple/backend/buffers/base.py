"""The gradient buffer: who holds an engine's gradient now, and how it changes hands.

DeepSpeed holds the gradient, in whatever form it likes, until `collect()` finishes the reduction and returns
it as shards, which are views of DeepSpeed's buffers. The next backward gives it back through `open()`.
"""

# ruff: noqa: B027 (A subclass overrides only those of the empty methods that its wrapper needs.)

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum, auto

import torch
from torch import Tensor

from dsdecouple.backend.masters.base import MasterWeights
from dsdecouple.backend.params import native_grads
from dsdecouple.backend.reduction.base import Reduction
from dsdecouple.backend.wrapper import Wrapper
from dsdecouple.devices.plain import assemble
from dsdecouple.overrides import overridden
from dsdecouple.shards import Master, Shard, Shards, rebase_all


class State(Enum):
    """Where a window's gradient is."""

    EMPTY = auto()  # There has been no backward.
    ACCUMULATING = auto()  # A backward is adding to DeepSpeed's buffers.
    UNREDUCED = auto()  # DeepSpeed holds it, and waits for the window's last backward.
    REDUCED = auto()  # DeepSpeed holds it, ready for its own step.
    COLLECTED = auto()  # The layer holds it as shards.
    COLLECTED_EARLY = auto()  # Likewise, but the layer has had to finish the reduction itself.

    @property
    def is_unreduced(self) -> bool:
        return self in (State.ACCUMULATING, State.UNREDUCED)

    @property
    def is_deepspeeds(self) -> bool:
        return self.is_unreduced or self is State.REDUCED


class GradientBuffer(ABC):
    """One engine's gradient: how to add to it, finish it, hand it to the optimizer and discard it."""

    uses = ""
    """What this class relies on in the wrapper, besides what its bases do. See `requirements`."""
    uses_dot_grad = False
    """The shards are the parameters' `.grad`, which the loop can read and edit unnoticed."""
    is_freed_in_stock_step = False
    """Stock's step gives the gradient up as it goes, and not only once it has succeeded."""
    _restarts_after_boundary = True
    """DeepSpeed cannot be relied on to go on accumulating after it has closed a window."""

    def __init__(self, wrapper: Wrapper, masters: MasterWeights, reduction: Reduction) -> None:
        wrapper.require_uses(type(self))
        self._wrapper, self._masters, self._reduction = wrapper, masters, reduction
        self._engine, self._optimizer = wrapper.engine, wrapper.optimizer
        self.state = State.EMPTY
        self.with_gradient: set[int] = set()
        """The parameters whose `.grad` would not be None in PyTorch, and any whose usage is in doubt."""
        self._scale = 1.0
        """The loss scale that the gradient carries."""
        self._shards: Shards | None = None
        self._room: dict[int, Shard | None] = {}
        """The gradients that were dropped since the last collection, with their zeroed shards."""
        reduction.fill(self)

    @property
    def inverse_scale(self) -> float:
        """The factor of a gradient as DeepSpeed has it: the inverse of the loss scale that it carries."""
        return 1.0 / self._scale

    @property
    def is_open(self) -> bool:
        return self.state is State.ACCUMULATING

    @property
    def has_been_read(self) -> bool:
        """Whether this window's gradient has been collected, and so is no longer where stock has it."""
        return self._shards is not None or self._has_set_aside()

    @property
    def is_reduced(self) -> bool:
        """Whether `collect()` has no need to communicate."""
        return self.state is State.REDUCED or not (self.state.is_deepspeeds or self._shards is None)

    @property
    def is_true_in_dot_grad(self) -> bool:
        """Whether torch's own `.grad` has the true gradient, or in mid-window this rank's own, as on DDP."""
        return False

    def has_room_for(self, index: int) -> bool:
        """Whether `ensure_gradients()` has no need to communicate for this parameter."""
        return self.is_reduced and (index in self.with_gradient or index in self._room)

    def has_gradient(self) -> bool:
        return bool(self.with_gradient)

    # A backward.

    def before_backward(self) -> None:
        """Note a call of backward, for whichever engines, that has set no `.grad` aside yet."""

    @native_grads
    def open(self) -> None:
        """Give the gradient to DeepSpeed, for a backward to add to."""
        if self.is_open:
            return
        if self._shards:
            self._wrapper.require_reloaded("lp_grads")
        scale = self._wrapper.loss_scale.value()
        has_closed = self.state is State.REDUCED and self._restarts_after_boundary
        if self.state.is_deepspeeds and (has_closed or scale != self._scale):
            self.collect()
        if not self.state.is_deepspeeds:
            held = self._held()
            self._scale = scale
            self._resume(held)
        self._shards, self._room, self.state = None, {}, State.ACCUMULATING
        self._reduction.tell_boundary(self._engine.is_gradient_accumulation_boundary())

    def expect(self, indices: Iterable[int]) -> None:
        """Note that a backward may give these a gradient, on this rank or another."""
        self.with_gradient |= self._reduction.expect(indices)

    def before_prologue(self) -> None:
        """Get ready for DeepSpeed's backward prologue."""

    @contextmanager
    def reducing(self) -> Iterator[None]:
        """Follow a reduction that DeepSpeed makes within, at the end of a backward."""
        self.open()
        boundary = bool(self._engine.is_gradient_accumulation_boundary())
        self._reduction.tell_boundary(boundary)
        with self._in_epilogue(boundary):
            yield
        self.state = State.REDUCED if boundary else State.UNREDUCED
        self.close()

    def close(self) -> None:
        """End the backward."""
        if self.is_open:
            self.state = State.UNREDUCED
        self._reduction.backward_ended()

    # Reads and edits.

    @native_grads
    def collect(self, among: Collection[int] | None = None) -> Shards:
        """This rank's shards of the reduced gradient. It may communicate, so all ranks call it.

        A caller that will look only at those `among` some parameters says so, and pays for no others.
        """
        if self.with_gradient:
            self._wrapper.require_reloaded("lp_grads")
        if not self.state.is_deepspeeds:
            if self._shards is not None or not self.with_gradient:
                return self._held()
            self.open()  # Gradients that are zero without any backward need buffers too.
        if is_early := self.state.is_unreduced:
            unfinished, self.state = self.is_open, State.ACCUMULATING
            with overridden(self._engine, _is_gradient_accumulation_boundary=True), torch.no_grad():
                self._finish_reduction(unfinished=unfinished)
            self._reduction.tell_boundary(self._engine.is_gradient_accumulation_boundary())
            self.close()
        is_due = self.state.is_deepspeeds  # Unless that reduction has collected.
        self.state = State.COLLECTED_EARLY if is_early else State.COLLECTED
        if is_due:
            self._shards = self._take()
        return self._held() if self._shards is None else self._shards

    def apply_usage_flags(self, flags: Sequence[float]) -> bool:
        """Take in the ranks' `usage_flags()`, and reduce any late gradients. True if there were some."""
        if late := self._reduction.apply_usage_flags(flags):
            self.open()
            self.expect(late)
            self._reduction.decide(late)
            self.collect()
        return bool(late)

    def drop_unused(self) -> None:
        """Discard the zeros of the parameters that no rank has used, once the ranks have compared."""
        unused = self._reduction.take_unused()
        self.with_gradient -= unused
        if self._shards:
            for index in unused:
                self._shards.pop(index, None)

    def ensure_gradients(self, indices: Collection[int]) -> Shards:
        """Collect, for the caller to overwrite these parameters' gradients, which need not exist."""
        self._decide(indices)
        missing = set(indices) - self.with_gradient
        if not missing <= self._room.keys():
            self.open()
        self.with_gradient |= missing
        for index in missing & self._room.keys():
            if (shard := self._room.pop(index)) is not None:
                self._collected()[index] = shard
        return self.collect()

    def drop(self, indices: Collection[int]) -> None:
        """Discard the gradients of some parameters."""
        shards = self.collect()
        self._decide(indices)
        for index in self.with_gradient.intersection(indices):
            self.with_gradient.remove(index)
            self._room[index] = shard = shards.pop(index, None)
            if shard is not None:
                shard.data.zero_()
                shard.factor, shard.data_norm = self.inverse_scale, None

    def forget_room(self) -> None:
        """Let go of the dropped gradients' shards, whose buffers may have moved."""
        self._room = {}

    def zero(self, indices: Collection[int]) -> None:
        """Make zeros of those of these parameters' gradients that exist."""
        shards = self.collect(indices)
        self._reduction.drop_late(indices)
        for index in indices:
            if (shard := shards.get(index)) is not None:
                shard.data.zero_()
                shard.factor, shard.data_norm = self.inverse_scale, None

    def unscale(self) -> None:
        """Take the loss scale out of `.grad`, where that is the gradient."""

    def fold_factors(self) -> None:
        """Collect, and make DeepSpeed's buffers hold what its accessors take them to hold."""
        rebase_all(self.collect().values(), self.inverse_scale)

    def reading(self, param: Tensor) -> AbstractContextManager[None]:
        """Mend DeepSpeed's accessor of this parameter's gradient, which runs within."""
        return nullcontext()

    def note_written(self, shard: Shard) -> None:
        """Renew what DeepSpeed has derived from this shard, which one of its setters has changed."""

    def follow_buffers(self) -> None:
        """Follow `offload_states()` or `reload_states()` with the shards, each of which keeps its factor."""
        self.forget_room()
        if self._shards:
            # A view that stayed behind would keep the device's memory, and edits of it would be lost.
            moved = {} if "lp_grads" in self._wrapper.offloaded() else self._take()
            for index, shard in self._shards.items():
                shard.data = moved[index].data if moved else shard.data.new_empty(0)

    # For the optimizer. The gradient has been collected.

    def aligned(self) -> Shards:
        """The part of each shard that this rank's masters stand for."""
        return self._collected()

    def shards_of(self, master: Master) -> list[Shard]:
        """The gradient of one master, in its order."""
        return master.shards_among(self._collected())

    def of(self, batch: Sequence[Master]) -> list[Tensor]:
        """The gradient of each of these masters, laid out as the master and free of any factor."""
        return assemble({master: self.shards_of(master) for master in batch})

    def lend(self, master: Master) -> Tensor | None:
        """A master's gradient in DeepSpeed's own buffer, if that is laid out as `of()` would give it.

        All of the master's parameters have a gradient, and the caller keeps no reference to it.
        """
        return None

    def adopt(self, master: Master, gradient: Tensor) -> None:
        """Keep what `of()` has given in place of the shards, where that saves holding it twice."""

    # The end of a window.

    @native_grads
    def discard(self, *, set_to_none: bool) -> None:
        """Drop every gradient, in whatever state a backward has left it."""
        as_zeros, usage = set(self.with_gradient), self._reduction.usage
        self._clear()
        self.forget()
        if not set_to_none:
            self.with_gradient = as_zeros
            self._reduction.restore_usage(usage)

    def forget(self) -> None:
        """Drop what is known of the gradient, which DeepSpeed has used up."""
        self.disown()

    def disown(self) -> None:
        """Drop what is known of the gradient, and leave DeepSpeed's buffers as they are."""
        self.with_gradient.clear()
        self._reduction.forget()
        self._shards, self._room, self.state = None, {}, State.EMPTY
        self.close()

    # Stock loops.

    def require_can_drive(self) -> None:
        """Raise if what a stock loop has left here cannot become PyTorch's gradient."""
        self._reduction.require_can_drive()

    def start_driving(self) -> None:
        """Take over the gradient of a stock loop, at the first phase call."""
        self._reduction.start_driving(self.with_gradient if self.state.is_unreduced else set())

    @native_grads
    def find_stock_gradient(self) -> bool:
        """Whether a backward that the layer has not seen has left one. It stays stock's to apply."""
        if not self._stock_has_gradient():
            return False
        self.disown()
        self._scale, self.state = self._wrapper.loss_scale.value(), State.UNREDUCED
        return True

    def restore_for_stock(self) -> None:
        """Leave the gradient as stock's update expects it."""
        if self.state is State.REDUCED and not self._has_set_aside():
            return
        if self.state.is_deepspeeds or self.has_gradient():
            self.fold_factors()
            self._publish()

    def lost_edit(self) -> str | None:
        """What to tell a stock loop that has edited a `.grad` which no update reads."""
        return None

    def survives_stock_zero_grad(self, *, of_optimizer: bool) -> bool:
        """Whether stock's `zero_grad()`, the engine's or the optimizer's, keeps the gradient now."""
        return not self.uses_dot_grad and not of_optimizer

    # What a wrapper's subclass fills in.

    @abstractmethod
    def _resume(self, held: Shards) -> None:
        """Let DeepSpeed accumulate on top of these shards, of which there may be none."""

    @abstractmethod
    def _take(self) -> Shards:
        """Describe DeepSpeed's reduced gradient as shards."""

    @abstractmethod
    def _clear(self) -> None:
        """Empty DeepSpeed's buffers."""

    def _in_epilogue(self, boundary: bool) -> AbstractContextManager[None]:
        return self._reduction.in_epilogue(boundary)

    def _finish_reduction(self, *, unfinished: bool) -> None:
        """Reduce, although the last backward did not know that it was the last.

        It is `unfinished` if it went past the engine, so that DeepSpeed's epilogue has not run.
        """
        self._engine.allreduce_gradients()

    def _publish(self) -> None:
        """Renew whatever DeepSpeed has derived from the gradient."""

    def _held(self) -> Shards:
        return self._collected()

    def _stock_has_gradient(self) -> bool:
        return any(param.grad is not None and param.grad.any() for param in self._wrapper.params)

    def _has_set_aside(self) -> bool:
        return False

    def _collected(self) -> Shards:
        return self._shards if self._shards is not None else {}

    def _decide(self, indices: Collection[int]) -> None:
        self._reduction.decide(indices)
        self._reduction.drop_late(indices)

    def _as_shards(self, tensors_of: Callable[[Master], Iterable[Tensor]]) -> Shards:
        """Shards of the parameters with a gradient, from one tensor for each slot of each master."""
        factor = self.inverse_scale
        return {
            slot.index: Shard(slot, data, factor)
            for master in self._masters
            for slot, data in zip(master.slots, tensors_of(master), strict=False)
            if slot.index in self.with_gradient
        }
