"""ZeRO-0: every rank has the whole gradient, in `.grad`."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

from dsdecouple.errors import UnsupportedError
from dsdecouple.gradients.replicas import Replicas
from dsdecouple.gradients.shards import Master, Shard, Slot, assemble, assign_grad
from dsdecouple.gradients.store import Store, requires_grad_flipped, unscale_in_place
from dsdecouple.overrides import intercept, overridden


class GradStore(Store):
    exposed = True

    def __init__(self, engine: DeepSpeedEngine) -> None:
        super().__init__(engine)
        self.foreign_params: list[Tensor] = []
        """Parameters of the module that another engine trains."""
        self.lay_out()

    def lay_out(self) -> None:
        self.masters = self._find_masters()
        self._slots = {slot.index: slot for master in self.masters for slot in master.slots}
        self._replicas = Replicas(self.engine, self.params)
        self.placements = self._replicas.placements

    @abstractmethod
    def _find_masters(self) -> list[Master]: ...

    def _master_each(self, tensors: Iterable[Tensor]) -> list[Master]:
        return [
            Master(tensor, [index], [Slot(index, 0, tensor.numel(), 0)])
            for index, tensor in enumerate(tensors)
        ]

    def has_gradient(self) -> bool:
        # Not from `given`: the loop can assign or clear `.grad` itself.
        return self.is_open or any(param.grad is not None for param in self.params) or self._awaits_zeros()

    def _awaits_zeros(self) -> bool:
        return self._with_deepspeed and not self._reduced and bool(self.given)

    def collect(self) -> dict[int, Shard]:
        if self._with_deepspeed:
            return super().collect()
        self._shards = self._held()
        self.given = set(self._shards)
        return self._shards

    def give(self, indices: Iterable[int]) -> dict[int, Shard]:
        self.collect()
        for index in indices:
            if self.params[index].grad is None:
                self.params[index].grad = torch.zeros_like(self.params[index])
        return self.collect()

    def drop(self, indices: Iterable[int]) -> None:
        for index in indices:
            self.given.discard(index)
            self.params[index].grad = None

    def unscale(self) -> None:
        for shard in self.collect().values():
            if (shard.factor, self._scale) != (1.0, 1.0):
                # In fp32, since fp16 would lose what the scale is there to keep.
                shard.data.data, shard.factor = shard.read().view(shard.data.shape), 1.0
        self._scale = 1.0

    def keep_as_zeros(self, indices: set[int]) -> None:
        self.give(indices)

    def reported_norm(self, norm: float) -> float | Tensor:
        return norm

    def survives_stock_zero_grad(self, *, of_optimizer: bool) -> bool:
        return False

    def _held(self) -> dict[int, Shard]:
        known = self._shards or {}
        if not known and not self._with_deepspeed and not self.given:
            self._scale = self.loss_scale.value()
        shards = {}
        for index, param in enumerate(self.params):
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
                shard = Shard(self._slots[index], grad, self.unit)
            shards[index] = shard
        return shards

    def _take(self) -> dict[int, Shard]:
        shards = self._held()
        self.given = set(shards)
        return shards

    def _resume(self, held: dict[int, Shard]) -> None:
        self.given = set(held)
        for shard in held.values():
            self._replicas.ready_for_another_reduction(shard, self.unit)
            dtype = self.params[shard.slot.index].grad_dtype or shard.data.dtype
            if shard.data.dtype != dtype:  # It has been unscaled.
                shard.data.data = shard.data.to(dtype)

    def _around_reduction(self, boundary: bool) -> AbstractContextManager[None]:
        # Stock reduces whatever requires a gradient now, and makes up zeros where there is none.
        flipped = []
        if boundary:
            flipped = [param for param in self.foreign_params if param.requires_grad]
            flipped += [
                param
                for index, param in enumerate(self.params)
                if param.requires_grad != (index in self.given)
            ]
        return requires_grad_flipped(flipped)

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
        self._index([group["params"] for group in self.optimizer.param_groups])
        return self._master_each(self.params)

    def has_new_groups(self) -> bool:
        return sum(len(group["params"]) for group in self.optimizer.param_groups) > len(self.params)

    def threshold_in_stock_step(self) -> float:
        return float(self.engine.gradient_clipping())

    def applying(self, shards: dict[int, Shard]) -> AbstractContextManager[None]:
        unscale_in_place(shards.values())
        return nullcontext()


class _LowPrecisionStore(GradStore):
    """These wrappers take a step with a zero gradient when they are made, to allocate the moments.

    That decays the master weights and counts as Adam's first step, so it is undone for the phases.
    """

    def __init__(self, engine: DeepSpeedEngine) -> None:
        super().__init__(engine)
        self._dummy_step_stands = True
        self._masters_are_loaded = False
        """A checkpoint has replaced the master weights, but not the moments."""

    def watch(self, cleanup: ExitStack) -> None:
        reference = weakref.ref(self)

        def load(original: Callable[..., None], saved: object, load_optimizer_states: bool = True) -> None:
            store = reference()
            if store is not None:
                store._masters_are_loaded = not load_optimizer_states and store._is_untrained()
                store._dummy_step_stands = True
            original(saved, load_optimizer_states)

        cleanup.callback(intercept(self.optimizer, "load_state_dict", load))
        if self.loss_scale.value() != 1.0:  # Stock's updates are wrong here, so there are no bits to keep.
            self.start_as_pytorch()

    def start_as_pytorch(self) -> None:
        if self._dummy_step_stands and (self._masters_are_loaded or self._is_untrained()):
            for master in self.masters:
                self.inner_optimizer.state.pop(master.tensor, None)
            if not self._masters_are_loaded:
                self.optimizer.refresh_fp32_params()
        self._dummy_step_stands = self._masters_are_loaded = False

    @contextmanager
    def in_stock_update(self) -> Iterator[None]:
        with super().in_stock_update():
            yield
        self._dummy_step_stands &= bool(self.optimizer.overflow)

    def _is_untrained(self) -> bool:
        counts = (float(moments.get("step", 0)) for moments in self.inner_optimizer.state.values())
        stepped = self.engine.global_steps or self.optimizer.loss_scale_config.cur_iter
        return not stepped and max(counts, default=0) <= 1

    @contextmanager
    def _filling_gradients(self, fill: Callable[[], None]) -> Iterator[None]:
        """Have the wrapper call `fill` where it would unscale and clip, and not look for an overflow."""
        with (
            overridden(self.optimizer, unscale_and_clip_grads=lambda *_: fill()),
            overridden(self.optimizer.overflow_checker, has_overflow=lambda *_, **__: False),
        ):
            yield


class UnfusedStore(_LowPrecisionStore):
    """`FP16_UnfusedOptimizer`, in fp16 or bf16: a master copy of each parameter."""

    def _find_masters(self) -> list[Master]:
        self._index(self.optimizer.fp16_groups)
        return self._master_each(tensor for group in self.optimizer.fp32_groups for tensor in group)

    @contextmanager
    def applying(self, shards: dict[int, Shard]) -> Iterator[None]:
        groups = self.optimizer.fp16_groups

        def fill() -> None:
            self.optimizer.fp16_groups = groups
            for master in self.masters:
                master.tensor.grad = assemble(master, shards)

        # Until then the wrapper sees no parameters, and so has nothing to scan or to cast.
        with overridden(self.optimizer, fp16_groups=[[] for _ in groups]), self._filling_gradients(fill):
            yield

    @contextmanager
    def in_stock_update(self) -> Iterator[None]:
        scale = self.loss_scale.value()
        with super().in_stock_update():
            yield
        # This wrapper alone reports its norm without unscaling it.
        self.optimizer._global_grad_norm /= scale


class FusedStore(_LowPrecisionStore):
    """`FP16_Optimizer`, in fp16 or bf16: one flat master copy of each group."""

    def _find_masters(self) -> list[Master]:
        masters = []
        numbered = self._index(self.optimizer.fp16_groups)
        for tensor, indices in zip(self.optimizer.fp32_groups_flat, numbered, strict=True):
            master, offset = Master(tensor, indices), 0
            for index in indices:
                master.slots.append(Slot(index, 0, self.params[index].numel(), offset))
                offset += self.params[index].numel()
            masters.append(master)
        return masters

    @contextmanager
    def applying(self, shards: dict[int, Shard]) -> Iterator[None]:
        def fill() -> None:
            for master in self.masters:
                assemble(master, shards, into=master.tensor.grad)

        # With `.grad` out of sight the wrapper has nothing to scan, and allocates what we then fill.
        grads = [param.grad for param in self.params]
        self._clear()
        try:
            # Its first step caches norm masks, which it would now derive from hidden gradients.
            caches = overridden(self.optimizer, flatten_grad_norm_mask_list=[], has_executed_step=False)
            with caches, self._filling_gradients(fill):
                yield
        finally:
            for param, grad in zip(self.params, grads, strict=True):
                assign_grad(param, grad)
