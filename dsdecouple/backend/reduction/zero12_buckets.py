"""The buckets of `DeepSpeedZeroOptimizer`, which stock fills in order of arrival."""

import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import deepspeed.comm as dist
import torch
from torch import Tensor

from dsdecouple.backend.masters.base import MasterWeights
from dsdecouple.backend.reduction.base import Reduction
from dsdecouple.backend.reduction.bucket_order import NOWHERE, Schedule, Stream
from dsdecouple.backend.wrapper import Wrapper
from dsdecouple.devices.transfers import upload
from dsdecouple.overrides import Stock, added, overridden
from dsdecouple.shards import Shard, Slot

_numbers = itertools.count()


class OrderedBuckets:
    """Holds each gradient, outside `.grad`, until its turn. DeepSpeed takes what is in `.grad` as reduced."""

    def __init__(self, wrapper: Wrapper, masters: MasterWeights, reduction: Reduction) -> None:
        self._wrapper, self._reduction, self._optimizer = wrapper, reduction, wrapper.optimizer
        self.number = next(_numbers)
        self.params: Sequence[Tensor] = wrapper.params
        self.sizes: Sequence[int] = [param.numel() for param in wrapper.params]
        self.bucket_size = int(wrapper.optimizer.reduce_bucket_size)
        self.group, self.device = wrapper.engine.seq_data_parallel_group, wrapper.engine.device
        self.schedules: dict[tuple[int, ...], Schedule] = {}
        self.stream: Stream | None = None
        self.unreduced: set[int] = set()
        """What some rank may have a gradient of that it has not handed over. The same on every rank."""
        self.late: dict[int, Shard] = {}
        """This rank's own whole gradients that wait. Between backwards, those that came after their turn."""
        self.is_settled = True
        """No rank has a late gradient that the others have not heard of."""
        self.has_branches = False
        """Some rank has told the others that one of its backwards left a parameter out."""
        self._was_late = False
        self._groups = [position for position, master in enumerate(masters) for _ in master.indices]
        self._attribute = "grad_accum" if wrapper.optimizer.use_grad_accum_attribute else "grad"
        self.incoming: dict[int, Tensor | None] = {}
        """What DeepSpeed has in the `.grad` of each parameter whose gradient is accumulating now."""

    def backward_order(self) -> list[int]:
        """The likely order of arrival: as on DDP, the reverse of the model's."""
        index_of = self._wrapper.index_of
        return [
            index_of[id(each)] for each in reversed(self._wrapper.engine.param_names) if id(each) in index_of
        ]

    def held(self) -> Collection[int]:
        return self.late

    # A backward.

    def expect(self, indices: set[int]) -> None:
        self.unreduced |= indices

    def hold_local_gradients(self) -> None:
        """Take over the gradients of earlier backwards that made no reduction."""
        for index in self.unreduced.difference(self._reduction.arrived):
            self._hold(index)

    def before_accumulation(self, index: int) -> None:
        self.incoming[index] = None
        if index in self._reduction.arrived:  # Its `.grad` may be in a bucket.
            self.incoming[index], self.params[index].grad = self.params[index].grad, None

    def gradient_hook(self) -> Callable[[Tensor, int], None]:
        """What takes a parameter's new gradient, in place of the wrapper's `process_gradients`.

        It does without `intercept()` and `while_alive()`, whose calls every gradient would pay for.
        """
        reference, stock = weakref.ref(self), self._optimizer.process_gradients  # The model outlives this.

        def hook(param: Tensor, group: int) -> None:
            if (alive := reference()) is None:
                stock(param, group)
            elif (stream := alive.stream) is None:
                alive._take(stock, param, group)
            else:
                stream.is_reducing, stream.paused_at = True, NOWHERE
                try:
                    alive._take(stock, param, group)
                finally:
                    stream.is_reducing = False

        return hook

    @contextmanager
    def interrupting(self, leaf: object) -> Iterator[None]:
        """Give a leaf the `.grad` that DeepSpeed has put there, for a pause within one of its hooks."""
        index = self._wrapper.index_of.get(id(leaf))
        if index not in self.incoming:
            yield
            return
        param = self.params[index]
        incoming, param.grad = param.grad, self.incoming[index]
        yield
        self.incoming[index], param.grad = param.grad, incoming

    def _take(self, stock: Stock, param: Any, group: int) -> None:
        index, stream = self._wrapper.index_of[id(param)], self.stream
        if index not in self.incoming:  # It has been frozen since the forward, or the engine is refused.
            if param.requires_grad:
                stock(param, group)
            return
        in_bucket = self.incoming.pop(index)
        is_whole = getattr(param, "ds_grad_is_ready", True)  # A tiled layer delivers it in parts.
        if index in self._reduction.arrived:
            self._add_to_late(index, param.grad)
            param.grad = in_bucket
        elif stream is None:
            self._widen(param)
        elif is_whole and param.grad is not None and index not in self.late and stream.takes(self, index):
            self._reduction.note_arrived(index)
            stock(param, group)
            return
        else:
            self._hold(index)
        if stream is not None and is_whole:
            stream.arrived(self, index)

    def hand_over(self, indices: Sequence[int]) -> None:
        """Put these gradients in DeepSpeed's buckets, with zeros for what this rank does not have."""
        reduction, optimizer = self._reduction, self._optimizer
        for index in indices:
            if index in reduction.arrived:  # DeepSpeed takes each once per backward.
                with overridden(self, stream=None, unreduced=set()):
                    reduction.restart_backward()
            param = self.params[index]
            self._widen(param)
            if index in self.late or getattr(param, self._attribute) is None:
                self._hold(index)
                setattr(param, self._attribute, self._release(index))
            reduction.note_arrived(index)
            optimizer.setup_buckets()
            is_whole = getattr(param, "ds_grad_is_ready", True)
            with nullcontext() if is_whole else added(param, ds_grad_is_ready=True):
                optimizer.reduce_independent_p_g_buckets_and_remove_grads(param, self._groups[index])

    def backward_ended(self, *, was_negotiated: bool, was_off: bool) -> None:
        """Note the end of a backward, which `was_off` if it had other pauses than the schedule."""
        self.stream, self.unreduced = None, set()
        self._was_late |= was_off or bool(self.late)
        self.is_settled &= was_negotiated

    def flush(self) -> None:
        self._optimizer.setup_buckets()
        self._optimizer.reduce_ipg_grads()

    def finish(self) -> None:
        """Hand over the rest, before DeepSpeed's epilogue. With no stream, that is all, from `.grad`."""
        if self.stream is not None:
            self.stream.finish()
        due, self.unreduced = sorted(self.unreduced), set()
        self.hand_over(due)

    # Late gradients.

    def flags(self) -> list[float]:
        has_branches = any(schedule.optional for schedule in self.schedules.values())
        return [self._was_late, has_branches]

    def apply_flags(self, flags: Sequence[float]) -> set[int]:
        """Take in the ranks' `flags()`. Returns the parameters of which some rank has a late gradient."""
        was_late, has_branches = flags
        self.has_branches |= bool(has_branches)
        self.is_settled, self._was_late = True, False
        if not was_late:
            return set()
        for schedule in self.schedules.values():
            schedule.renegotiate()
        held = upload([index in self.late for index in range(len(self.params))], torch.int32, self.device)
        dist.all_reduce(held, op=dist.ReduceOp.MAX, group=self.group)
        return {index for index, flag in enumerate(held.tolist()) if flag}

    def drop_late(self, indices: Collection[int]) -> None:
        for index in indices if self.late else ():
            self.late.pop(index, None)

    def forget(self) -> None:
        if self.stream is not None:
            self.stream.abandon()
        self.late, self.incoming, self.unreduced = {}, {}, set()
        self.is_settled = True

    def _widen(self, param: Tensor) -> None:
        if self._attribute != "grad":
            self._optimizer._fill_param_grad_accum_attribute(param)

    def _hold(self, index: int) -> None:
        param = self.params[index]
        self._widen(param)
        self._add_to_late(index, getattr(param, self._attribute))
        setattr(param, self._attribute, None)

    def _add_to_late(self, index: int, grad: Tensor | None) -> None:
        if grad is None:
            return
        factor = self._reduction.buffer.inverse_scale
        if index in self.late:
            self.late[index].rebase(factor)
            self.late[index].data.add_(grad)
        else:
            self.late[index] = Shard(Slot(index, 0, grad.numel(), 0), grad.to(self._dtype(index)), factor)

    def _release(self, index: int) -> Tensor:
        if (shard := self.late.pop(index, None)) is None:
            return torch.zeros_like(self.params[index], dtype=self._dtype(index))
        shard.rebase(self._reduction.buffer.inverse_scale)
        return shard.data

    def _dtype(self, index: int) -> torch.dtype:
        is_wide = self._attribute != "grad"
        return self._optimizer.gradient_accumulation_dtype if is_wide else self.params[index].dtype
