"""The protocol between the layer and one DeepSpeed optimizer wrapper.

DeepSpeed owns the gradient, in whatever form it likes, until `collect()` finishes the reduction and returns
it as shards, which are views of DeepSpeed's buffers. The next backward gives it back through `open()`.
"""

# ruff: noqa: B027 (A store overrides only those of the empty methods that its wrapper needs.)

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dsdecouple.backend.loss_scale import loss_scale_of
from dsdecouple.backend.param_groups import second_optimizer, share_groups
from dsdecouple.backend.params import name_in
from dsdecouple.backend.usage import FlagLayout, Usage
from dsdecouple.devices import device_of
from dsdecouple.devices.plain import GradientsOf, assemble
from dsdecouple.errors import PhaseOrderError
from dsdecouple.overrides import added, overridden
from dsdecouple.requirements import require
from dsdecouple.shards import Master, Placement, Run, Shard, Shards, rebase_all

if TYPE_CHECKING:
    from dsdecouple.backend.zero12_buckets import OrderedBuckets


class Store(ABC):
    """Where one engine's gradients are, and how to finish, apply and discard them."""

    params: list[Tensor]
    """The trained parameters. Everything else names a parameter by its index here."""
    index_of: dict[int, int]
    """By the `id` of a parameter."""
    placements: list[Placement]
    masters: list[Master]

    uses = ""
    """What this class relies on in the wrapper, besides what its bases do. See `requirements`."""
    uses_dot_grad = False
    """The shards are the parameters' `.grad`, which the loop can read and edit unnoticed."""
    updates_in_place = False
    """The optimizer updates the parameters themselves, not a copy or a flattening of them."""
    has_whole_masters = False
    """Each parameter has a master of its own shape."""
    empties_groups = False
    """Between its calls of the optimizer, the wrapper leaves nothing in the groups."""
    frees_gradient_in_step = False
    """Stock's step gives the gradient up as it goes, and not only once it has succeeded."""
    bucketed_on_arrival: Container[int] = ()
    """The parameters whose gradient DeepSpeed takes as it arrives, and only once per backward."""
    reduces_zeros = True
    """A parameter that no rank has used costs as much to reduce as any other."""
    remedy_for_branches = "Ranks may use different parameters once engine.start_phases() has been called."
    buckets: "OrderedBuckets | None" = None
    """ZeRO-1's and ZeRO-2's, on several ranks, from the first phase call on."""
    _restarts_after_boundary = True
    """DeepSpeed cannot be relied on to go on accumulating after it has closed a window."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        require(engine.optimizer, " ".join(vars(base).get("uses", "") for base in type(self).__mro__))
        self.engine = engine
        self.optimizer = engine.optimizer
        self.loss_scale = loss_scale_of(engine)
        self.with_gradient: set[int] = set()
        """The parameters whose `.grad` would not be None in PyTorch, and any that `usage` has in doubt."""
        self.usage = Usage()
        self.in_phases = False
        self.every_rank_freezes = False
        """Each has had a frozen parameter in a backward before they last compared."""
        self.has_frozen = False
        """This rank has had one since."""
        self.dormant: set[int] = set()
        """Frozen from the start, and given no gradient by any rank so far. No zeros are reduced for these."""
        self.arrived: set[int] = set()
        """The parameters that DeepSpeed has taken in the running backward."""
        self.reduction_checksum = 0
        """Of the parameters that this rank has reduced. Ranks that differ in it have mixed gradients up."""
        self.foreign_params: list[Tensor] = []
        """Parameters of the module that another engine trains."""
        self.cleanup = ExitStack()
        """Takes the layer's hooks off the parameters and the optimizer."""
        self.is_open = False
        self.takes_gradients_as_they_come = False
        """The running backward has nothing for the hook on each parameter to do."""
        self._closed_late = False
        self._scale = 1.0
        self._deepspeed_owns = False
        self._reduced = False
        self._shards: Shards | None = None

    @property
    def inverse_scale(self) -> float:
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

    @cached_property
    def masters_by_group(self) -> list[list[Master]]:
        by_group: list[list[Master]] = [[] for _ in self.inner_optimizer.param_groups]
        for master in self.masters:
            by_group[master.group].append(master)
        return by_group

    def adapt_counts(self, master: Master, counts: dict[str, Any]) -> dict[str, Any]:
        """torch keeps a count of steps in a tensor, and DeepSpeed's optimizers in a number."""
        library = type(self.optimizer_of(master)).__module__.partition(".")[0]
        if "step" not in counts or library not in ("torch", "deepspeed"):
            return counts
        step = float(counts["step"])
        return {**counts, "step": torch.tensor(step, device="cpu") if library == "torch" else int(step)}

    @property
    def has_been_read(self) -> bool:
        """Whether this window's gradient has been collected, and so is no longer where stock has it."""
        return self._shards is not None or self._has_set_aside()

    def has_gradient(self) -> bool:
        return bool(self.with_gradient)

    def name_of(self, index: int) -> str:
        return name_in(self.engine, self.params[index])

    def names_of(self, indices: Collection[int]) -> list[str]:
        """In the model's order."""
        places = {id(param): at for at, param in enumerate(self.engine.param_names)} if indices else {}
        return [*map(self.name_of, sorted(indices, key=lambda at: places.get(id(self.params[at]), -1)))]

    def trainable(self) -> list[int]:
        return [index for index, param in enumerate(self.params) if param.requires_grad]

    def hook_parameters(self, hook: Callable[[int, Tensor | None], Tensor | None], start: int = 0) -> None:
        """Call `hook(index, grad)` before a gradient is accumulated, however the backward was started."""
        self._hook = hook
        for index, param in enumerate(self.params[start:], start):
            if param.is_floating_point() or param.is_complex():
                trainable = param.requires_grad  # torch registers no hook on a frozen tensor, but keeps one.
                handle = param.requires_grad_(True).register_hook(unserializable_hook(partial(hook, index)))
                self.cleanup.callback(handle.remove)
                param.requires_grad_(trainable)

    def follow_new_groups(self) -> bool:
        """Follow `optimizer.add_param_group()`, as only an unwrapped optimizer can. True if it had to."""
        return False

    def before_backward(self) -> None:
        """A backward is called, for whichever engines, and has set no `.grad` aside yet."""

    def open(self) -> None:
        """Get ready for gradients that add to what is there."""
        if self.is_open:
            return
        if self._shards:
            self.require_reloaded("lp_grads")
        scale = self.loss_scale.value()
        has_closed = self._reduced and self._restarts_after_boundary
        if self._deepspeed_owns and (has_closed or scale != self._scale):
            self.collect()
        if not self._deepspeed_owns:
            held = self._held()
            self._scale = scale
            self._resume(held)
        self._shards = None
        self._deepspeed_owns = self.is_open = True
        self._reduced = self._closed_late = False
        self._tell_boundary(self.engine.is_gradient_accumulation_boundary())

    def expect(self, indices: Iterable[int]) -> None:
        """A backward may give these a gradient, on this rank or another."""
        expected = set(indices) - self.dormant if self.in_phases else set(indices)
        self.usage.expect(expected, self.with_gradient)
        self.with_gradient |= expected
        if self.buckets is not None:
            self.buckets.unreduced |= expected

    def streaming_buckets(self) -> "OrderedBuckets | None":
        """If the backward that begins now reduces as it goes, and has no order yet."""
        return None

    def reduce_finished_leaves(self) -> None:
        """The backward has come to another ZeRO-3 module, as it does on every rank."""

    def gate_leaf_hooks(self, gate: Callable[..., None]) -> None:
        """Send each ZeRO-3 leaf module's hook, which reduces whoever the backward is for, to `gate(hook)`."""

    def prepare_leaf(self, hook: object) -> bool:
        """Whether that hook can run now."""
        return True

    def before_accumulation(self, index: int, grad: Tensor | None) -> None:
        """This gradient is about to be added to the parameter."""
        if index in self.bucketed_on_arrival:
            self._before_bucketing(index)

    def _before_bucketing(self, index: int) -> None:
        engine = self.engine
        if index in self.arrived and not engine.inside_no_sync_ctxt:
            self.restart_backward()  # A reentrant checkpoint delivers a gradient once for each use.
        if getattr(self.params[index], "ds_grad_is_ready", True):
            self.arrived.add(index)
            if engine.zero_optimization_partition_gradients() or engine.is_gradient_accumulation_boundary():
                self._note_reduced(index)

    def restart_backward(self) -> None:
        """DeepSpeed takes one gradient of a parameter per backward, so for it another backward begins."""
        self.engine.allreduce_gradients()
        self.open()

    def note_arrived(self, index: int) -> None:
        self.arrived.add(index)
        self._note_reduced(index)

    def _note_reduced(self, index: int) -> None:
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

    def collect(self, among: Collection[int] | None = None) -> Shards:
        """This rank's shards of the reduced gradient. It may communicate, so all ranks call it.

        A caller that will look only at those `among` some parameters says so, and pays for no others.
        """
        if self.with_gradient:
            self.require_reloaded("lp_grads")
        if not self._deepspeed_owns:
            if self._shards is not None or not self.with_gradient:
                return self._held()
            self.open()  # Gradients that are zero without any backward need buffers too.
        if not self._reduced:
            unfinished, self.is_open = self.is_open, True
            with overridden(self.engine, _is_gradient_accumulation_boundary=True), torch.no_grad():
                self._close_late(unfinished=unfinished)
            self._tell_boundary(self.engine.is_gradient_accumulation_boundary())
            self.close()
            self._closed_late = True
        if self._deepspeed_owns:  # Unless that reduction has collected.
            self._deepspeed_owns = False
            self._shards = self._take()
        return self._held() if self._shards is None else self._shards

    @property
    def is_settled(self) -> bool:
        """No rank has anything left to tell the others about this gradient."""
        return not self.usage.in_doubt and (self.buckets is None or self.buckets.is_settled)

    @property
    def late(self) -> Shards:
        """Whole gradients of this rank alone, which the collected shards still lack."""
        return {} if self.buckets is None else self.buckets.late

    def flags(self) -> list[float]:
        """To be summed over the ranks, or their maximum taken, and given to `hear()`."""
        return [*self._layout.write(self.usage.reached), not self.has_frozen]

    def hear(self, flags: Sequence[float]) -> bool:
        """True if that has added to the gradient."""
        doubted = self.usage.in_doubt
        self.usage.hear(doubted, self._layout.unset(doubted - self.usage.reached, flags))
        self.every_rank_freezes, self.has_frozen = not flags[self._layout.size], False
        return False

    def wake(self, flags: Sequence[float]) -> list[int]:
        """The dormant parameters that some rank has a gradient of, which the reduction has left out."""
        woken = self.dormant.difference(self._layout.unset(self.dormant, flags))
        left_out = sorted(woken - self.with_gradient)
        self.dormant -= woken
        self.with_gradient |= woken
        return left_out

    def drop_unused(self) -> None:
        """After the ranks have compared."""
        unused, self.usage.unused = self.usage.unused, set()
        self.with_gradient -= unused
        if self._shards:
            for index in unused:
                self._shards.pop(index, None)

    def ensure_gradients(self, indices: Collection[int]) -> Shards:
        """Collect, for the caller to overwrite these parameters' gradients, which need not exist."""
        self._decide(indices)
        missing = set(indices) - self.with_gradient
        if missing:
            self.open()
            self.with_gradient |= missing
        return self.collect()

    def drop(self, indices: Collection[int]) -> None:
        """Discard the gradients of some parameters."""
        shards = self.collect()
        self._decide(indices)
        for index in indices:
            self.with_gradient.discard(index)
            if index in shards:
                shards.pop(index).data.zero_()

    def discard(self, *, set_to_none: bool) -> None:
        """Drop every gradient, in whatever state a backward has left it."""
        as_zeros, usage = set(self.with_gradient), self.usage
        self._clear()
        self.forget()
        if not set_to_none:
            self.with_gradient, self.usage = as_zeros, usage

    def zero(self, indices: Collection[int]) -> None:
        """Make zeros of those of these parameters' gradients that exist."""
        shards = self.collect(indices)
        for index in indices:
            self.late.pop(index, None)
            if (shard := shards.get(index)) is not None:
                shard.data.zero_()
                shard.factor, shard.data_norm = self.inverse_scale, None

    def unscale(self) -> None:
        """Take the loss scale out of `.grad`, where that is the gradient."""

    def forget(self) -> None:
        """DeepSpeed has used the gradient up."""
        self.disown()

    def disown(self) -> None:
        """Drop what is known of the gradient, and leave DeepSpeed's buffers as they are."""
        self.with_gradient.clear()
        self.usage = Usage()
        if self.buckets is not None:
            self.buckets.forget()
        self.reduction_checksum = 0
        self._shards = None
        self._deepspeed_owns = self._reduced = False
        self.close()

    def stock_moved(self) -> None:
        """While the layer was off, stock has stepped or has loaded a checkpoint."""

    def find_stock_gradient(self) -> bool:
        """Whether a backward that the layer has not seen has left one. It stays stock's to apply."""
        if not self._stock_has_gradient():
            return False
        self.disown()
        self._scale, self._deepspeed_owns = self.loss_scale.value(), True
        return True

    def restore_for_stock(self) -> None:
        """Leave the gradient as stock's update expects it."""
        if self._deepspeed_owns and self._reduced and not self._has_set_aside():
            return
        if self._deepspeed_owns or self.has_gradient():
            self.fold_factors()
            self._publish()

    def fold_factors(self) -> None:
        """Collect, and make DeepSpeed's buffers hold what its accessors take them to hold."""
        rebase_all(self.collect().values(), self.inverse_scale)

    def follow_buffers(self) -> None:
        """`offload_states()` or `reload_states()` has moved the buffers. Each shard keeps its factor."""
        if self._shards:
            # A view that stayed behind would keep the device's memory, and edits of it would be lost.
            moved = {} if "lp_grads" in self.offloaded() else self._take()
            for index, shard in self._shards.items():
                shard.data = moved[index].data if moved else shard.data.new_empty(0)

    def offloaded(self) -> set[str]:
        return {kind.name for kind in getattr(self.optimizer, "offloaded_states", ())}

    def require_reloaded(self, *kinds: str) -> None:
        """Refuse to go on without these of `OffloadStateTypeEnum`'s kinds of state."""
        if away := sorted(self.offloaded().intersection(kinds)):
            raise PhaseOrderError(
                f"This call needs {', '.join(away)}, which offload_states() has moved away. "
                "Call engine.reload_states() first."
            )

    def note_written(self, shard: Shard) -> None:
        """One of DeepSpeed's setters has changed this shard. Renew what DeepSpeed has derived from it."""

    def copied_weights(self) -> dict[int, Run]:
        """This rank's run of each of the model's weights that an update overwrites from a master."""
        return {
            slot.index: Run(param, slot.start, slot.numel)
            for master in self.masters
            for slot in master.slots
            if slot.numel and (param := self.params[slot.index]).numel()  # Empty after offload_states().
        }

    def forget_weight_buffers(self) -> None:
        """DeepSpeed is about to release or move the model's weights, and their memory is to be freed."""

    def reattach_weights(self) -> None:
        """After an update, point any parameter that was given new `.data` at the updated weights."""

    def threshold_in_stock_step(self) -> float:
        return float(self.engine.gradient_clipping() if self.updates_in_place else self.optimizer.clip_grad)

    def in_stock_update(self, on_overflow: Callable[[], None]) -> AbstractContextManager[None]:
        """Around the wrapper's step in a loop that makes no phase call."""
        return self.loss_scale.in_stock_update(on_overflow)

    def watch(self) -> None:
        """Intercept what else this store has to hear of, until `cleanup` is closed."""
        if (second := second_optimizer(self.engine)) is not None:
            given = self.engine.basic_optimizer
            self.cleanup.callback(share_groups(given, second, range(len(given.param_groups))).remove)

    def lost_edit(self) -> str | None:
        """What to tell a stock loop that has edited a `.grad` which no update reads."""
        return None

    def start_phases(self) -> None:
        """From here on the result is to be PyTorch's, and need not have stock's bits."""
        self.in_phases = True
        self.drop_unused()
        self.undo_dummy_step()

    def undo_dummy_step(self) -> None:
        """Undo what DeepSpeed's set-up has done to the optimizer, unless training has begun."""

    def relink_moments(self) -> None:
        """After moments have been made or replaced past the wrapper."""

    def before_prologue(self) -> None:
        """DeepSpeed's backward prologue is about to run."""

    def survives_stock_zero_grad(self, *, of_optimizer: bool) -> bool:
        """Whether stock's `zero_grad()`, the engine's or the optimizer's, keeps the gradient now."""
        return not self.uses_dot_grad and not of_optimizer

    @abstractmethod
    def applying(self, shards: Shards) -> AbstractContextManager[None]:
        """Make the wrapper's step apply these shards as they are, and leave them in place."""

    def stepping_by(self, step: Callable[[], None]) -> AbstractContextManager[None]:
        """Have `step` update the masters in place of the wrapper's own step."""

        def replacement() -> None:
            step()
            self.write_weights()
            if hasattr(self.optimizer, "_update_scale"):
                self.optimizer._update_scale(False)

        return added(self.optimizer, step=replacement, overflow=False)

    def aligned(self, shards: Shards) -> Shards:
        """The part of each that this rank's masters stand for."""
        return shards

    def gradients_of(self, masters: Sequence[Master], shards: Shards) -> list[Tensor]:
        """Each laid out as its master, and free of any factor."""
        shards = self.aligned(shards)
        return assemble({master: master.shards_among(shards) for master in masters})

    @abstractmethod
    def write_weights(self) -> None:
        """Give the model the values of the masters, as the wrapper's step does. All ranks call this."""

    @abstractmethod
    def _resume(self, held: Shards) -> None:
        """Let DeepSpeed accumulate on top of these shards, of which there may be none."""

    @abstractmethod
    def _take(self) -> Shards:
        """Describe DeepSpeed's reduced gradient as shards."""

    @abstractmethod
    def _clear(self) -> None: ...

    def _decide(self, indices: Collection[int]) -> None:
        self.usage.decide(indices)
        for index in indices if self.late else ():
            self.late.pop(index, None)

    def _around_reduction(self, boundary: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def _close_late(self, *, unfinished: bool) -> None:
        """Reduce, although the last backward did not know that it was the last.

        It is `unfinished` if it went past the engine, so that DeepSpeed's epilogue has not run.
        """
        self.engine.allreduce_gradients()

    def _publish(self) -> None:
        """Renew whatever DeepSpeed has derived from the gradient."""

    def _held(self) -> Shards:
        return self._shards if self._shards is not None else {}

    def _stock_has_gradient(self) -> bool:
        return any(param.grad is not None and param.grad.any() for param in self.params)

    def _has_set_aside(self) -> bool:
        return False

    def _tell_boundary(self, boundary: bool) -> None:
        """A ZeRO wrapper keeps its own copy of the engine's flag."""

    def _master_gradients(self) -> AbstractContextManager[GradientsOf]:
        return device_of(self.masters[0].tensor).master_gradients(self.inner_optimizer)

    def _index(self, groups: Sequence[Sequence[Tensor]]) -> list[list[int]]:
        """Number the parameters of the wrapper's groups, and give each group's numbers."""
        self.params = [param for group in groups for param in group]
        self.index_of = {id(param): index for index, param in enumerate(self.params)}
        self._layout = FlagLayout(self.engine, self.params)
        return [[self.index_of[id(param)] for param in group] for group in groups]

    def _as_shards(self, tensor_of: Callable[[Master], Iterable[Tensor]]) -> Shards:
        """Shards of the parameters with a gradient, from one tensor for each slot of each master."""
        factor = self.inverse_scale
        return {
            slot.index: Shard(slot, data, factor)
            for master in self.masters
            for slot, data in zip(master.slots, tensor_of(master), strict=False)
            if slot.index in self.with_gradient
        }
