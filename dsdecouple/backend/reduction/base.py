"""The reduction: which parameters the ranks have used, and how their gradients reach DeepSpeed's reducer."""

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from torch import Tensor

from dsdecouple.backend import parallelism
from dsdecouple.backend.masters.base import MasterWeights
from dsdecouple.backend.reduction.bucket_order import Buckets
from dsdecouple.backend.reduction.usage import FlagLayout, Usage
from dsdecouple.backend.wrapper import Wrapper
from dsdecouple.shards import Placement, Shards


class Buffer(Protocol):
    """What a reduction needs of the gradient buffer that it fills."""

    with_gradient: set[int]

    @property
    def inverse_scale(self) -> float: ...
    def open(self) -> None: ...


class Reduction:
    """One engine's reduction: has every rank give the same things to DeepSpeed's reducer, which sums."""

    uses = ""
    """What this class relies on in the wrapper, besides what its bases do. See `requirements`."""
    bucketed_on_arrival: Container[int] = ()
    """The parameters whose gradient DeepSpeed takes as it arrives, and only once per backward."""
    reduces_zeros = True
    """A parameter that no rank has used costs as much to reduce as any other."""
    remedy_for_branches = "Ranks may use different parameters once engine.start_phases() has been called."

    def __init__(self, wrapper: Wrapper, masters: MasterWeights) -> None:
        wrapper.require_uses(type(self))
        self._wrapper, self._masters = wrapper, masters
        self._engine, self._optimizer = wrapper.engine, wrapper.optimizer
        self.usage = Usage()
        self.dormant: set[int] = set()
        """Frozen from the start, and given no gradient by any rank so far. No zeros are reduced for these."""
        self.has_frozen = False
        """This rank has had a frozen parameter in a backward since the ranks last compared."""
        self.every_rank_freezes = False
        """Each rank had had one when they did."""
        self.arrived: set[int] = set()
        """The parameters that DeepSpeed has taken in the running backward."""
        self.checksum = 0
        """A checksum of the parameters that this rank has reduced. Ranks that differ have mixed them up."""
        self.plain_task: int | None = None
        """The autograd task whose gradients can go to `note_plain()`, past the checks of the first one."""
        self.lay_out()

    def lay_out(self) -> None:
        """Follow the masters' numbering of the parameters."""
        self._flags = FlagLayout(self._engine, self._wrapper.params)
        self.placements = self._place()
        """For each parameter, the ranks that share its reduced gradient, and so its norm."""

    def fill(self, buffer: Buffer) -> None:
        """Make this the buffer that the gradients go to."""
        self.buffer = buffer

    def watch(self) -> None:
        """Put hooks on the wrapper, until its `cleanup` is closed."""

    def require_can_drive(self) -> None:
        """Raise if what a stock loop has reduced so far cannot become PyTorch's gradient."""

    def start_driving(self, unreduced: set[int]) -> None:
        """Take over from a stock loop, which may have left gradients of these parameters."""

    # Which parameters were used.

    def expect(self, indices: Iterable[int]) -> set[int]:
        """Note that a backward may reach these on some rank. Returns those that will be reduced."""
        expected, usage = set(indices), self.usage
        if self._wrapper.mode.is_driven:
            expected -= self.dormant
        new = (expected - self.buffer.with_gradient) | (expected & usage.unused)
        usage.in_doubt |= new
        usage.reached -= new
        usage.unused -= new
        usage.is_muted = False
        return expected

    def note_used(self, index: int, grad: Tensor | None) -> None:
        if grad is not None and not self.usage.is_muted:
            self.usage.reached.add(index)

    def note_frozen(self) -> None:
        """Note that this backward finds a parameter frozen which another rank may train."""
        self.has_frozen |= self.reduces_zeros

    def mute(self, is_muted: bool) -> None:
        """Say whether what arrives from now on is zeros that stand for no gradient."""
        self.usage.is_muted, self.plain_task = is_muted, None

    def decide(self, indices: Collection[int]) -> None:
        """Note that the loop has given these a gradient, or taken it away."""
        self.usage.in_doubt.difference_update(indices)
        self.usage.unused.difference_update(indices)

    def lacks_any(self, indices: Collection[int]) -> bool:
        """Whether this rank has left any of these unused, and so has to wait for the others' flags."""
        return not self.usage.reached.issuperset(indices)

    @property
    def is_settled(self) -> bool:
        """Whether no rank has anything left to tell the others about this gradient."""
        return not (self.usage.in_doubt or self.may_have_late)

    def usage_flags(self) -> list[float]:
        """This rank's message. Its sum or maximum over the ranks goes to `apply_usage_flags()`."""
        return [*self._flags.write(self.usage.reached), not self.has_frozen]

    def apply_usage_flags(self, flags: Sequence[float]) -> set[int]:
        """Learn which parameters no rank has used. Returns those of which some rank has a `late` gradient."""
        doubted = self.usage.in_doubt
        self.resolve(doubted, unused=self._flags.unset(doubted - self.usage.reached, flags))
        self.every_rank_freezes, self.has_frozen = not flags[self._flags.size], False
        return set()

    def resolve(self, doubted: Collection[int], *, unused: Iterable[int]) -> None:
        """Note that the ranks have compared these parameters, and which of them none has used."""
        self.usage.unused.update(unused)
        self.usage.in_doubt.difference_update(list(doubted))

    def take_unused(self) -> set[int]:
        """The parameters that no rank has used, for the caller to drop their zeros."""
        unused, self.usage.unused = self.usage.unused, set()
        return unused

    def forget(self) -> None:
        """Forget the window, whose gradient has been dropped or used up."""
        self.usage, self.checksum = Usage(), 0

    def restore_usage(self, usage: Usage) -> None:
        """Go on with the usage from before `forget()`, since the gradients are zeros now, and not None."""
        self.usage = usage

    # A backward.

    def allow_plain(self, task: int) -> None:
        """Note that this autograd task accumulates gradients, and that they need no factor."""
        if not self.usage.is_muted:
            self.plain_task = task

    def note_plain(self, index: int, grad: Tensor) -> bool:
        """Do as `note_used()` and `before_accumulation()` would, unless that takes more than a note."""
        self.usage.reached.add(index)
        return True

    def tell_boundary(self, boundary: bool) -> None:
        """Set the wrapper's own copy of the engine's boundary flag, where it keeps one."""

    def before_accumulation(self, index: int, grad: Tensor | None) -> None:
        """Get ready for this gradient, which is about to be added to its parameter's."""
        if index in self.bucketed_on_arrival:
            self._before_bucketing(index)

    def restart_backward(self) -> None:
        """End the backward for DeepSpeed and begin another, since it takes each parameter once in each."""
        self._engine.allreduce_gradients()
        self.buffer.open()

    def note_arrived(self, index: int) -> None:
        self.arrived.add(index)
        self._note_reduced(index)

    def in_epilogue(self, boundary: bool) -> AbstractContextManager[None]:
        """Steer the reduction that DeepSpeed makes within, at the end of a backward."""
        return nullcontext()

    def backward_ended(self) -> None:
        self.arrived.clear()
        self.plain_task = None

    # The order of ZeRO-1's and ZeRO-2's buckets, on a driven engine with several ranks.

    @property
    def orders_buckets(self) -> bool:
        """Whether the gradients reach DeepSpeed's buckets in an order that the ranks have agreed on."""
        return False

    @property
    def is_streaming(self) -> bool:
        """Whether the running backward has such an order."""
        return False

    def streaming_buckets(self) -> Buckets | None:
        """The buckets to put in order, if the backward that begins now reduces as it goes."""
        return None

    @property
    def late(self) -> Shards:
        """Whole gradients of this rank alone, which came after their turn, and which the shards lack."""
        return {}

    @property
    def may_have_late(self) -> bool:
        """Whether some rank may have a `late` gradient that the others do not know of."""
        return False

    def drop_late(self, indices: Collection[int]) -> None:
        """Discard any `late` gradients of these parameters."""

    # ZeRO-3's leaf modules.

    def reduce_finished_leaves(self) -> None:
        """Reduce the leaf modules that the backward is done with, as every rank does at its next module."""

    def gate_leaf_hooks(self, gate: Callable[..., None]) -> None:
        """Send each leaf module's hook, which reduces whoever the backward is for, to `gate(hook)`."""

    def prepare_leaf(self, hook: object) -> bool:
        """Get ready for such a hook, and say whether it can run now."""
        return True

    def _place(self) -> list[Placement]:
        return [
            Placement(master.sharded_over, parallelism.is_counted(self._engine, self._wrapper.params[index]))
            for master in self._masters
            for index in master.indices
        ]

    def _before_bucketing(self, index: int) -> None:
        engine = self._engine
        if index in self.arrived and not engine.inside_no_sync_ctxt:
            self.restart_backward()  # A reentrant checkpoint delivers a gradient once for each use.
        if getattr(self._wrapper.params[index], "ds_grad_is_ready", True):
            self.arrived.add(index)
            if engine.zero_optimization_partition_gradients() or engine.is_gradient_accumulation_boundary():
                self._note_reduced(index)

    def _note_reduced(self, index: int) -> None:
        self.checksum = hash((self.checksum, index))


class ZeroReduction(Reduction):
    """What the reductions of ZeRO's wrappers have in common."""

    uses = "set_gradient_accumulation_boundary"

    def tell_boundary(self, boundary: bool) -> None:
        self._optimizer.set_gradient_accumulation_boundary(boundary)
