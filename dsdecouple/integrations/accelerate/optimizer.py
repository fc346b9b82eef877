"""The optimizer that `prepare()` returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper
from torch import Tensor

import dsdecouple
from dsdecouple.integrations import common
from dsdecouple.integrations.accelerate import engines, stock_scripts
from dsdecouple.integrations.accelerate.engines import Prepared
from dsdecouple.integrations.accelerate.spanning import Part
from dsdecouple.integrations.handover import check_can_load, refuse_group
from dsdecouple.overrides import intercept


class PhasedOptimizer(DeepSpeedOptimizerWrapper):  # type: ignore[misc]
    """Steps and zeroes when Accelerate's optimizer on DDP would.

    It is a subclass because a torch scheduler takes `step` apart, and would drop a patch on stock's.
    """

    source: Any
    """What the program passed to `prepare()`."""
    params: list[Tensor]
    records: list[Prepared]
    """Its engines. It has none while no prepared model has its parameters."""
    parts: list[Part]
    """One for each engine, if there are several."""

    @classmethod
    def take_over(cls, wrapper: Any, source: object, params: Iterable[Tensor]) -> PhasedOptimizer:
        """Convert stock's wrapper in place, since schedulers and the program may hold it."""
        wrapper.__class__ = cls
        vars(wrapper).pop("step", None)  # A scheduler's copy of stock's.
        wrapper.source, wrapper.params, wrapper.records, wrapper.parts = source, list(params), [], []
        wrapper._is_accelerate_prepared = True
        taken: PhasedOptimizer = wrapper
        return taken

    def bind(self, records: list[Prepared], parts: list[Part]) -> None:
        self.records, self.parts = records, parts
        self.optimizer = self.source if parts else records[0].engine.optimizer
        self.__has_overflow__ = hasattr(self.optimizer, "overflow")
        if parts:  # The program may go on calling its own, which no engine has.
            intercept(self.source, "step", lambda _, closure=None: self._step(closure))
            intercept(self.source, "zero_grad", lambda _, set_to_none=True: self._zero_grad(set_to_none))
            intercept(self.source, "add_param_group", refuse_group)

    @property
    def param_groups(self) -> Any:
        return self._with_every_group().param_groups

    @param_groups.setter
    def param_groups(self, groups: Any) -> None:
        self.optimizer.param_groups = groups

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if not self.records:
            AcceleratedOptimizer.zero_grad(self, set_to_none)
        elif self._is_due():
            self._zero_grad(set_to_none)

    def step(self, closure: Callable[[], object] | None = None) -> None:
        if not self.records:
            self._step_outside_engines(closure)
        elif self._is_due():
            self._step(closure)

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last `step()` met a gradient that was not finite."""
        return bool(self._is_overflow if engines.is_on() else super().step_was_skipped)

    def state_dict(self) -> Any:
        self._require_one_state("state_dict()")
        return super().state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self._require_one_state("load_state_dict()")
        for record in self.records:
            remedy = "Use accelerator.save_state() and load_state(), or load torch's state before prepare()."
            check_can_load(record.engine, state_dict, remedy)
        super().load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.records and (self.parts or self.optimizer is not self.source):
            refuse_group()
        super().add_param_group(param_group)
        self.params += self.param_groups[-1]["params"]

    def _is_due(self) -> bool:
        return engines.is_on() and bool(self.gradient_state.sync_gradients)

    def _with_every_group(self) -> Any:
        source = self.records[0].source if self.records and not self.parts else None
        return self.optimizer if source is None else source

    def _zero_grad(self, set_to_none: bool | None) -> None:
        for record in self.records:
            record.start_phases()
            record.engine.optimizer.zero_grad(set_to_none=set_to_none is None or set_to_none)

    def _step(self, closure: Callable[[], object] | None) -> None:
        if closure is not None:
            with torch.enable_grad():
                closure()
        self._is_overflow = not (self._step_parts() if self.parts else self._step_engine())
        for record in self.records:
            record.replicas.after_update()

    def _step_engine(self) -> bool:
        [record] = self.records
        if stock_scripts.has_stepped_itself(record):
            return bool(record.engine.was_step_applied())
        common.clip_unless_clipped(record.engine, record.threshold)
        return _update(record.engine)

    def _step_parts(self) -> bool:
        """One optimizer makes one decision: the threshold and the skip are over all of its models."""
        trainers = [record.engine for record in self.records]
        threshold = self.records[0].threshold
        if threshold is not None and not any(engine.was_clipped() for engine in trainers):
            dsdecouple.clip_grad_norm_(self.params, threshold)
        overflowed = [engine for engine in trainers if not math.isfinite(engine.grad_norm())]
        for part in self.parts:
            part.push_settings()
        return all([_update(engine) for engine in overflowed or trainers])  # noqa: C419 (each has to run)

    def _step_outside_engines(self, closure: Callable[[], object] | None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        grads = [param.grad for param in self.params if param.grad is not None]
        # These gradients have been through the engines' loss scale, and no GradScaler checks them.
        self._is_overflow = closure is None and not torch.nn.utils.get_total_norm(grads, math.inf).isfinite()
        if not self._is_overflow:
            AcceleratedOptimizer.step(self, closure)

    def _require_one_state(self, call: str) -> None:
        if self.parts:
            raise engines.refusal(
                f"optimizer.{call} does not support an optimizer over several models, whose state is in "
                "their engines. Use accelerator.save_state() and load_state()."
            )


def _update(engine: Any) -> bool:
    """False for a gradient that is not finite. A step with no gradient is not a skipped one on DDP."""
    skipped_before = engine.skipped_steps
    engine.optimizer_step()
    return bool(engine.skipped_steps == skipped_before)


def of(accelerator: Any) -> list[PhasedOptimizer]:
    return [optimizer for optimizer in accelerator._optimizers if isinstance(optimizer, PhasedOptimizer)]
