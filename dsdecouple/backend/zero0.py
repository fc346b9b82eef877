"""ZeRO-0: every rank has the whole gradient, in `.grad`."""

import itertools
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from deepspeed import DeepSpeedEngine
from deepspeed.moe.utils import is_moe_param
from torch import Tensor

from dsdecouple.backend import experts
from dsdecouple.backend.params import assign_grad, fill_missing_grads, requires_grad_flipped
from dsdecouple.backend.replicated import ReplicaGroups, comparing_usage
from dsdecouple.backend.store import Store
from dsdecouple.errors import UnsupportedError
from dsdecouple.shards import Master, Shard, Shards, Slot, rebase_all


class GradStore(Store):
    uses_dot_grad = True

    def __init__(self, engine: DeepSpeedEngine) -> None:
        super().__init__(engine)
        self._made_up: dict[int, Tensor | None] = {}
        """The zeros in `.grad` where this rank had nothing, until the ranks have compared."""
        self.takes_true_values = False
        """A `.grad` that the loop assigns where there is no gradient is free of the loss scale."""
        self._untrained_experts: dict[Tensor, Tensor | None] = {}
        """With their reduced gradients, which another reduction would shrink."""
        self._lay_out()
        if engine.seq_dp_world_size > 1:
            frozen = set(range(len(self.params))).difference(self.trainable())
            self.dormant = {index for index in frozen if not is_moe_param(self.params[index])}

    def _lay_out(self) -> None:
        self.masters = self._find_masters()
        self._slots = {slot.index: slot for master in self.masters for slot in master.slots}
        self._replicas = ReplicaGroups(self.engine, self.params)
        self.placements = self._replicas.placements

    @abstractmethod
    def _find_masters(self) -> list[Master]: ...

    def _master_each(self, groups: Iterable[Iterable[Tensor]]) -> list[Master]:
        tensors = ((position, tensor) for position, group in enumerate(groups) for tensor in group)
        return [
            Master(tensor, [index], position, slots=[Slot(index, 0, tensor.numel(), 0)])
            for index, (position, tensor) in enumerate(tensors)
        ]

    def write_weights(self) -> None:
        for master in [] if self.updates_in_place else self.masters:
            flat = master.tensor.detach()
            for slot, values in zip(
                master.slots, [flat] if self.has_whole_masters else master.views_of(flat), strict=True
            ):
                weight = self.params[slot.index].data
                weight.copy_(values.view(weight.shape))

    def has_gradient(self) -> bool:
        # Not from `with_gradient`: the loop can assign or clear `.grad` itself.
        likely_first = itertools.chain(map(self.params.__getitem__, self.with_gradient), self.params)
        return self.is_open or any(param.grad is not None for param in likely_first) or self._awaits_zeros()

    def before_backward(self) -> None:
        self._untrained_experts = {param: param.grad for param in self._untrained_experts}

    def open(self) -> None:
        super().open()
        while self._untrained_experts:
            param, set_aside = self._untrained_experts.popitem()
            if param.requires_grad and (grad := set_aside if param.grad is None else param.grad) is not None:
                grad.div_(experts.gain_of(self.engine, param))

    def _awaits_zeros(self) -> bool:
        return self._deepspeed_owns and not self._reduced and bool(self.with_gradient)

    def collect(self, among: Collection[int] | None = None) -> Shards:
        if self._deepspeed_owns:
            return super().collect()
        if among is None or self._shards is None:
            self._shards = self._take()
            return self._shards
        found = self._held(among)
        for index in set(among).difference(found):
            self._shards.pop(index, None)
            self.with_gradient.discard(index)
        self._shards.update(found)
        self.with_gradient.update(found)
        return self._shards

    def ensure_gradients(self, indices: Collection[int]) -> Shards:
        self.collect(indices)
        self._decide(indices)
        fill_missing_grads(self.params[index] for index in indices)
        return self.collect(indices)

    def flags(self) -> list[float]:
        self._look_at_grads()
        return super().flags()

    def drop_unused(self) -> None:
        for index in self.usage.unused:
            self.params[index].grad = None
        super().drop_unused()

    def drop(self, indices: Collection[int]) -> None:
        self._decide(indices)
        for index in indices:
            self.with_gradient.discard(index)
            self.params[index].grad = None

    def unscale(self) -> None:
        for shard in self.collect().values():
            if (shard.factor, self._scale) != (1.0, 1.0):
                # In fp32, since fp16 would lose what the scale is there to keep.
                shard.data.data, shard.factor = shard.read().view(shard.data.shape), 1.0
        self._scale = 1.0

    def discard(self, *, set_to_none: bool) -> None:
        if set_to_none:
            super().discard(set_to_none=True)
            return
        self._look_at_grads()
        grads = [(param, param.grad) for param in self.params if param.grad is not None]
        super().discard(set_to_none=False)
        for param, grad in grads:  # The same tensors, which the loop may have kept.
            if not grad.is_sparse:
                grad.data.zero_()
                assign_grad(param, grad)
        fill_missing_grads(
            [*(param for param, _ in grads), *map(self.params.__getitem__, self.usage.in_doubt)]
        )
        self.with_gradient.clear()
        self.collect()
        self._note_made_up()

    def forget(self) -> None:
        self._made_up = {}
        super().forget()

    def _look_at_grads(self) -> None:
        """The loop can assign or clear `.grad` itself."""
        usage = self.usage
        for index in usage.in_doubt:
            if (grad := self.params[index].grad) is None:
                usage.reached.discard(index)
            elif grad is not self._made_up.get(index):
                usage.reached.add(index)
        usage.reached -= self.dormant - usage.in_doubt
        usage.reached.update(at for at in self.dormant - usage.in_doubt if self.params[at].grad is not None)

    def _note_made_up(self) -> None:
        self._made_up = {index: self.params[index].grad for index in self.usage.in_doubt - self.usage.reached}

    def _held(self, among: Iterable[int] | None = None) -> Shards:
        known = self._shards or {}
        if not known and not self._deepspeed_owns and not self.with_gradient:
            self._scale = 1.0 if self.takes_true_values else self.loss_scale.value()
        shards, factor = {}, self.inverse_scale
        for index in range(len(self.params)) if among is None else among:
            param = self.params[index]
            grad = param.grad
            if grad is None or not grad.numel():
                continue
            shard = known.get(index)
            if shard is None or shard.data is not grad:
                if grad.is_sparse:
                    raise UnsupportedError(
                        f"{self.engine.param_names[param]} has a sparse gradient, which the phases cannot "
                        "handle. Make it dense (sparse=False), or use engine.step()."
                    )
                shard = Shard(self._slots[index], grad, factor)
            shards[index] = shard
        return shards

    def _take(self) -> Shards:
        shards = self._held()
        self.with_gradient = set(shards)
        return shards

    def _resume(self, held: Shards) -> None:
        self.with_gradient = set(held)
        self._replicas.ready_for_another_reduction(held.values(), self.inverse_scale)
        for shard in held.values():
            dtype = self.params[shard.slot.index].grad_dtype or shard.data.dtype
            if shard.data.dtype != dtype:  # It has been unscaled.
                shard.data.data = shard.data.to(dtype)

    @contextmanager
    def _around_reduction(self, boundary: bool) -> Iterator[None]:
        if not boundary:
            yield
            return
        if not self.in_phases:
            self._look_at_grads()
        # Stock reduces whatever requires a gradient now, and makes up zeros where there is none.
        flipped = [param for param in self.foreign_params if param.requires_grad]
        flipped += [
            param
            for index, param in enumerate(self.params)
            if param.requires_grad != (index in self.with_gradient)
        ]
        with comparing_usage(self), requires_grad_flipped(flipped):
            yield
            if self.engine.has_moe_layers:
                self._untrained_experts = dict.fromkeys(
                    param
                    for param in filter(is_moe_param, self.engine.param_names)
                    if param.requires_grad and id(param) not in self.index_of
                )
        self._note_made_up()

    def _clear(self) -> None:
        for param in self.params:
            param.grad = None


class PlainStore(GradStore):
    """A torch optimizer with no wrapper around it."""

    updates_in_place = True

    @property
    def inner_optimizer(self) -> Any:
        return self.optimizer

    def _find_masters(self) -> list[Master]:
        groups = [group["params"] for group in self.optimizer.param_groups]
        self._index(groups)
        return self._master_each(groups)

    def follow_new_groups(self) -> bool:
        known = len(self.params)
        if sum(len(group["params"]) for group in self.optimizer.param_groups) <= known:
            return False
        self._lay_out()
        self.hook_parameters(self._hook, known)
        return True

    def applying(self, shards: Shards) -> AbstractContextManager[None]:
        rebase_all(shards.values())
        return nullcontext()
