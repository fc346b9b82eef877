"""ZeRO-0: every rank has all master weights. In fp32 they are the parameters, and in 16 bits copies."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dsdecouple.backend.frozen_groups import shown_groups
from dsdecouple.backend.masters.base import MasterWeights
from dsdecouple.backend.wrapper import Wrapper
from dsdecouple.overrides import Stock, do_nothing, intercept, while_alive
from dsdecouple.requirements import uses
from dsdecouple.shards import Master, Slot

uses("torch", "_foreach_copy_")

UNDO_COUNTS = "_dsdecouple_undo_counts"
"""The wrapper's attribute that undoes the dummy step's counts, if the layer was on when that was taken."""


def weights_of(wrapper: Any) -> list[Tensor]:
    return [param for group in wrapper.fp16_groups for param in group]


def _master_each(groups: Iterable[Iterable[Tensor]]) -> list[Master]:
    tensors = ((position, tensor) for position, group in enumerate(groups) for tensor in group)
    return [
        Master(tensor, [index], position, slots=[Slot(index, 0, tensor.numel(), 0)])
        for index, (position, tensor) in enumerate(tensors)
    ]


class PlainMasters(MasterWeights):
    """The parameters of a torch optimizer that has no wrapper around it."""

    are_the_params = True

    def grouped_params(self) -> Sequence[Sequence[Tensor]]:
        return [group["params"] for group in self._optimizer.param_groups]

    def _find(self, groups: list[list[int]]) -> list[Master]:
        return _master_each(self.grouped_params())

    def write_back(self, batch: Sequence[Master]) -> None:
        pass


class _CopiedMasters(MasterWeights):
    """The fp32 copies that the wrappers for fp16 and bf16 keep.

    These wrappers take a step with a zero gradient when they are made, to allocate the moments. That decays
    the master weights and counts as Adam's first step, so it is undone for the phases.
    """

    uses = """
        _global_grad_norm clip_grad fp16_groups loss_scale_config.cur_iter overflow refresh_fp32_params
    """

    def __init__(self, wrapper: Wrapper) -> None:
        super().__init__(wrapper)
        self.stock_moved()

    def grouped_params(self) -> Sequence[Sequence[Tensor]]:
        return list(self._optimizer.fp16_groups)

    def write_back(self, batch: Sequence[Master]) -> None:
        params = self._wrapper.params
        weights = [params[slot.index].data for master in batch for slot in master.slots]
        parts = (part for master in batch for part in master.parts())
        values = [
            part if part.shape == weight.shape else part.view(weight.shape)
            for part, weight in zip(parts, weights, strict=True)
        ]
        if weights:
            torch._foreach_copy_(weights, values)

    def watch(self) -> None:
        load = while_alive(self, _CopiedMasters._load)
        self._wrapper.cleanup.callback(intercept(self._optimizer, "load_state_dict", load))
        if self._wrapper.loss_scale.value() != 1.0:  # Stock's updates are wrong here, so it has no bits.
            self.undo_dummy_step()

    @contextmanager
    def in_stock_update(self) -> Iterator[None]:
        yield
        self._dummy_step_stands &= bool(self._optimizer.overflow)

    def stock_moved(self) -> None:
        self._dummy_step_stands = True
        self._are_loaded = False
        """A checkpoint has replaced the master weights, but not the moments."""
        self._counted_by_engine = bool(self._wrapper.engine.global_steps)
        """`global_steps` counts this optimizer's steps. A checkpoint can restore it without the optimizer."""

    def undo_dummy_step(self) -> None:
        if self._dummy_step_stands and (self._are_loaded or self._is_untrained()):
            for master in self:
                self._wrapper.inner_optimizer.state.pop(master.tensor, None)
            vars(self._optimizer).pop(UNDO_COUNTS, do_nothing)()
            if not self._are_loaded:
                self._optimizer.refresh_fp32_params()
        self._dummy_step_stands = self._are_loaded = False

    def _load(self, stock: Stock, state_dict: object, load_optimizer_states: bool = True) -> None:
        self._are_loaded = not load_optimizer_states and self._is_untrained()
        self._counted_by_engine |= load_optimizer_states
        self._dummy_step_stands |= load_optimizer_states
        stock(state_dict, load_optimizer_states)

    def _is_untrained(self) -> bool:
        state = self._wrapper.inner_optimizer.state
        counts = (float(state.get(master.tensor, {}).get("step", 0)) for master in self)
        by_engine = self._counted_by_engine and self._wrapper.engine.global_steps
        stepped = by_engine or self._optimizer.loss_scale_config.cur_iter
        return not stepped and max(counts, default=0) <= 1


class UnfusedMasters(_CopiedMasters):
    """`FP16_UnfusedOptimizer`, in fp16 or bf16: a master copy of each parameter."""

    are_whole = True
    uses = "fp32_groups fused_lamb_legacy"

    def _find(self, groups: list[list[int]]) -> list[Master]:
        return _master_each(self._optimizer.fp32_groups)

    @contextmanager
    def in_stock_update(self) -> Iterator[None]:
        scale = self._wrapper.loss_scale.value()
        with super().in_stock_update():
            yield
        # This wrapper alone reports its norm without unscaling it.
        self._optimizer._global_grad_norm /= scale


class FusedMasters(_CopiedMasters):
    """`FP16_Optimizer`, in fp16 or bf16: one flat master copy of each group."""

    uses = "fp32_groups_flat fused_adam_legacy"

    def _find(self, groups: list[list[int]]) -> list[Master]:
        masters, shown = [], shown_groups(self._optimizer)
        for position, indices in enumerate(groups):
            master, offset = Master(self._optimizer.fp32_groups_flat[position], indices, shown[position]), 0
            for index in indices:
                numel = self._wrapper.params[index].numel()
                master.slots.append(Slot(index, 0, numel, offset))
                offset += numel
            masters.append(master)
        return masters
