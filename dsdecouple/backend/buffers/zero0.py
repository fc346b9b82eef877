"""ZeRO-0: every rank has the whole gradient, in `.grad`."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from dsdecouple.backend import parallelism
from dsdecouple.backend.buffers.replicated import ReplicatedBuffer
from dsdecouple.backend.masters.base import MasterWeights
from dsdecouple.backend.params import assign_grad, fill_missing_grads, native_grads, requires_grad_flipped
from dsdecouple.backend.reduction.replicated import DotGradReduction
from dsdecouple.backend.wrapper import Wrapper
from dsdecouple.errors import UnsupportedError
from dsdecouple.shards import Shard, Shards


class DotGradBuffer(ReplicatedBuffer):
    """The parameters' `.grad`. It looks there each time, since the loop can assign or clear them itself."""

    uses_dot_grad = True
    _reduction: DotGradReduction

    def __init__(self, wrapper: Wrapper, masters: MasterWeights, reduction: DotGradReduction) -> None:
        super().__init__(wrapper, masters, reduction)
        self._is_unscaled = False
        self._untrained: dict[Tensor, Tensor | None] = {}
        """Parameters that no optimizer has, with their gradients, which another reduction would rescale."""

    @property
    def is_true_in_dot_grad(self) -> bool:
        return self._is_unscaled or not self._wrapper.loss_scale.active

    def has_room_for(self, index: int) -> bool:
        return not self.state.is_unreduced

    @native_grads
    def has_gradient(self) -> bool:
        params = self._wrapper.params
        if self.is_open or (self.state.is_unreduced and self.with_gradient):  # Zeros, if nothing else.
            return True
        likely_first = itertools.chain(map(params.__getitem__, self.with_gradient), params)
        return any(param.grad is not None for param in likely_first)

    def before_backward(self) -> None:
        self._untrained = {param: param.grad for param in self._untrained}

    def open(self) -> None:
        super().open()
        self._is_unscaled = False
        while self._untrained:
            param, set_aside = self._untrained.popitem()
            if param.requires_grad and (grad := set_aside if param.grad is None else param.grad) is not None:
                grad.div_(parallelism.second_reduction_factor(self._engine, param))

    @native_grads
    def collect(self, among: Collection[int] | None = None) -> Shards:
        if self.state.is_deepspeeds:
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
        fill_missing_grads(self._wrapper.params[index] for index in indices)
        return self.collect(indices)

    @native_grads
    def drop_unused(self) -> None:
        for index in self._reduction.usage.unused:
            self._wrapper.params[index].grad = None
        super().drop_unused()

    @native_grads
    def drop(self, indices: Collection[int]) -> None:
        self._decide(indices)
        for index in indices:
            self.with_gradient.discard(index)
            self._wrapper.params[index].grad = None

    def unscale(self) -> None:
        for shard in self.collect().values():
            if (shard.factor, self._scale) != (1.0, 1.0):
                # In fp32, since fp16 would lose what the scale is there to keep.
                shard.data.data, shard.factor = shard.read().view(shard.data.shape), 1.0
        self._scale, self._is_unscaled = 1.0, bool(self.with_gradient)

    @native_grads
    def discard(self, *, set_to_none: bool) -> None:
        if set_to_none:
            super().discard(set_to_none=True)
            return
        params, reduction = self._wrapper.params, self._reduction
        reduction.look_at_grads()
        grads = [(param, param.grad) for param in params if param.grad is not None]
        super().discard(set_to_none=False)
        for param, grad in grads:  # The same tensors, which the loop may have kept.
            if not grad.is_sparse:
                grad.data.zero_()
                assign_grad(param, grad)
        fill_missing_grads([*(param for param, _ in grads), *(params[at] for at in reduction.usage.in_doubt)])
        self.with_gradient.clear()
        self.collect()
        reduction.note_made_up()

    def forget(self) -> None:
        self._reduction.forget_made_up()
        self._is_unscaled = False
        super().forget()

    def _held(self, among: Iterable[int] | None = None) -> Shards:
        known, params = self._collected(), self._wrapper.params
        if not known and not self.state.is_deepspeeds and not self.with_gradient:
            self._scale = self._wrapper.loss_scale.value()
        shards, factor = {}, self.inverse_scale
        for index in range(len(params)) if among is None else among:
            grad = params[index].grad
            if grad is None or not grad.numel():
                continue
            shard = known.get(index)
            if shard is None or shard.data is not grad:
                if grad.is_sparse:
                    raise UnsupportedError(
                        f"{self._wrapper.name_of(index)} has a sparse gradient, which the phases cannot "
                        "handle. Make it dense (sparse=False), or use engine.step()."
                    )
                shard = Shard(self._masters.slot_of[index], grad, factor)
            shards[index] = shard
        return shards

    def _take(self) -> Shards:
        shards = self._held()
        self.with_gradient = set(shards)
        return shards

    def _resume(self, held: Shards) -> None:
        self.with_gradient = set(held)
        self._reduction.ready_for_another(held.values())
        for shard in held.values():
            param = self._wrapper.params[shard.slot.index]
            dtype = param.dtype if hasattr(param, "given_dtype") else param.grad_dtype or shard.data.dtype
            if shard.data.dtype != dtype:  # It has been unscaled.
                shard.data.data = shard.data.to(dtype)

    @contextmanager
    def _in_epilogue(self, boundary: bool) -> Iterator[None]:
        if not boundary:
            yield
            return
        wrapper = self._wrapper
        if not wrapper.mode.is_driven:
            self._reduction.look_at_grads()
        # Stock reduces whatever requires a gradient now, and makes up zeros where there is none.
        flipped = [param for param in wrapper.foreign_params if param.requires_grad]
        flipped += [
            param
            for index, param in enumerate(wrapper.params)
            if param.requires_grad != (index in self.with_gradient)
        ]
        with self._comparing_usage(), requires_grad_flipped(flipped):
            yield
            if parallelism.rescales_gradients(self._engine):
                self._untrained = dict.fromkeys(
                    param
                    for param in self._engine.param_names
                    if param.requires_grad and id(param) not in wrapper.index_of
                )
        self._reduction.note_made_up()

    def _clear(self) -> None:
        for param in self._wrapper.params:
            param.grad = None
