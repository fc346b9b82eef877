"""ZeRO-0 in fp16 and bf16, where a wrapper keeps fp32 master weights on every rank."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from deepspeed import DeepSpeedEngine
from torch import Tensor

from dsdecouple.backend.zero0 import GradStore
from dsdecouple.devices.plain import assemble
from dsdecouple.overrides import Stock, added, do_nothing, intercept, overridden, while_alive
from dsdecouple.requirements import require_in_code
from dsdecouple.shards import Master, Shards, Slot

UNDO_COUNTS = "_dsdecouple_undo_counts"
"""An attribute of the wrapper, if the layer was on when that was made."""


def weights_of(wrapper: Any) -> list[Tensor]:
    return [param for group in wrapper.fp16_groups for param in group]


class _LowPrecisionStore(GradStore):
    """These wrappers take a step with a zero gradient when they are made, to allocate the moments.

    That decays the master weights and counts as Adam's first step, so it is undone for the phases.
    """

    uses = """
        _global_grad_norm clip_grad fp16_groups loss_scale_config.cur_iter overflow
        overflow_checker.has_overflow refresh_fp32_params unscale_and_clip_grads
    """

    def __init__(self, engine: DeepSpeedEngine) -> None:
        super().__init__(engine)
        self.stock_moved()

    def stock_moved(self) -> None:
        self._dummy_step_stands = True
        self._masters_are_loaded = False
        """A checkpoint has replaced the master weights, but not the moments."""
        self._counted_by_engine = bool(self.engine.global_steps)
        """A checkpoint can restore `global_steps` without the optimizer that took them."""

    def watch(self) -> None:
        load = while_alive(self, _LowPrecisionStore._load)
        self.cleanup.callback(intercept(self.optimizer, "load_state_dict", load))
        if self.loss_scale.value() != 1.0:  # Stock's updates are wrong here, so there are no bits to keep.
            self.undo_dummy_step()

    def _load(self, stock: Stock, state_dict: object, load_optimizer_states: bool = True) -> None:
        self._masters_are_loaded = not load_optimizer_states and self._is_untrained()
        self._counted_by_engine |= load_optimizer_states
        self._dummy_step_stands |= load_optimizer_states
        stock(state_dict, load_optimizer_states)

    def undo_dummy_step(self) -> None:
        if self._dummy_step_stands and (self._masters_are_loaded or self._is_untrained()):
            for master in self.masters:
                self.inner_optimizer.state.pop(master.tensor, None)
            vars(self.optimizer).pop(UNDO_COUNTS, do_nothing)()
            if not self._masters_are_loaded:
                self.optimizer.refresh_fp32_params()
        self._dummy_step_stands = self._masters_are_loaded = False

    @contextmanager
    def in_stock_update(self, on_overflow: Callable[[], None]) -> Iterator[None]:
        with super().in_stock_update(on_overflow):
            yield
        self._dummy_step_stands &= bool(self.optimizer.overflow)

    def _is_untrained(self) -> bool:
        counts = (
            float(self.inner_optimizer.state.get(each.tensor, {}).get("step", 0)) for each in self.masters
        )
        by_engine = self._counted_by_engine and self.engine.global_steps
        stepped = by_engine or self.optimizer.loss_scale_config.cur_iter
        return not stepped and max(counts, default=0) <= 1

    @contextmanager
    def _hiding_parameters(self, *, then: Callable[[], None]) -> Iterator[None]:
        """The wrapper has nothing to scan or to cast, up to where it would unscale and clip."""
        groups = self.optimizer.fp16_groups

        def reveal(*_: object) -> None:
            self.optimizer.fp16_groups = groups
            then()

        with (
            overridden(self.optimizer, fp16_groups=[[] for _ in groups], unscale_and_clip_grads=reveal),
            overridden(self.optimizer.overflow_checker, has_overflow=lambda *_, **__: False),
        ):
            yield


class UnfusedStore(_LowPrecisionStore):
    """`FP16_UnfusedOptimizer`, in fp16 or bf16: a master copy of each parameter."""

    has_whole_masters = True
    uses = "_shared_grads_norm>=0.20.4 fp32_groups fused_lamb_legacy"

    def _find_masters(self) -> list[Master]:
        self._index(self.optimizer.fp16_groups)
        return self._master_each(self.optimizer.fp32_groups)

    @contextmanager
    def applying(self, shards: Shards) -> Iterator[None]:
        def fill() -> None:
            gradients = gradients_of({master: master.shards_among(shards) for master in self.masters})
            for master, gradient in zip(self.masters, gradients, strict=True):
                master.tensor.grad = gradient

        with (
            self._hiding_parameters(then=fill),
            added(self.optimizer, _shared_grads_norm=lambda _: 0.0),  # It makes the host wait, even for none.
            self._master_gradients() as gradients_of,
        ):
            yield

    @contextmanager
    def in_stock_update(self, on_overflow: Callable[[], None]) -> Iterator[None]:
        scale = self.loss_scale.value()
        with super().in_stock_update(on_overflow):
            yield
        # This wrapper alone reports its norm without unscaling it.
        self.optimizer._global_grad_norm /= scale


class FusedStore(_LowPrecisionStore):
    """`FP16_Optimizer`, in fp16 or bf16: one flat master copy of each group."""

    uses = "fp32_groups_flat fused_adam_legacy has_executed_step has_moe_layers"

    def __init__(self, engine: DeepSpeedEngine) -> None:
        require_in_code(type(engine.optimizer).__module__, "_flatten_dense_tensors get_flattened_grad_norm")
        super().__init__(engine)

    def _find_masters(self) -> list[Master]:
        masters = []
        numbered = self._index(self.optimizer.fp16_groups)
        for position, indices in enumerate(numbered):
            master, offset = Master(self.optimizer.fp32_groups_flat[position], indices, position), 0
            for index in indices:
                master.slots.append(Slot(index, 0, self.params[index].numel(), offset))
                offset += self.params[index].numel()
            masters.append(master)
        return masters

    @contextmanager
    def applying(self, shards: Shards) -> Iterator[None]:
        # It takes each group's gradient from this flattening, of no parameters while they are hidden.
        gradients = (assemble({master: master.shards_among(shards)})[0] for master in self.masters)
        with (
            overridden(
                sys.modules[type(self.optimizer).__module__],
                _flatten_dense_tensors=lambda _: next(gradients),
                get_flattened_grad_norm=lambda *_, **__: 0.0,
            ),
            # Its first step caches norm masks, which it would now derive from hidden parameters.
            overridden(self.optimizer, has_executed_step=True, has_moe_layers=False),
            self._hiding_parameters(then=do_nothing),
        ):
            yield
