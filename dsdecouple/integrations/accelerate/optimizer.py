"""The optimizer that `prepare()` returns."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper
from torch import Tensor

import dsdecouple
from dsdecouple.engine.api import Engine
from dsdecouple.engine.closures import check_closure
from dsdecouple.integrations.accelerate import stock_scripts
from dsdecouple.integrations.accelerate.prepared import Prepared, is_on
from dsdecouple.integrations.core.user_optimizer import UserOptimizer, check_can_load
from dsdecouple.optimizers import hooks, new_groups
from dsdecouple.optimizers.methods import own_methods
from dsdecouple.optimizers.parts import Part, following
from dsdecouple.overrides import Stock, intercept
from dsdecouple.state.registry import controller_of, trainers_of


class PhasedOptimizer(DeepSpeedOptimizerWrapper):  # type: ignore[misc]
    """A prepared optimizer that steps and zeroes when Accelerate's optimizer on DDP would.

    It is a subclass because a torch scheduler takes `step` apart, and would drop a patch on stock's.
    """

    source: Any
    """What the program passed to `prepare()`."""
    params: list[Tensor]
    models: list[Prepared]
    """The prepared models that have its parameters, which may be none."""
    engines: list[Any]
    """This optimizer's engine in each of `models`."""
    parts: list[Part]
    """The optimizer's part for each engine, if there are several."""

    @classmethod
    def take_over(cls, wrapper: Any, source: object, params: Iterable[Tensor]) -> PhasedOptimizer:
        """Convert stock's wrapper in place, since schedulers and the program may hold it."""
        wrapper.__class__ = cls
        vars(wrapper).pop("step", None)  # A scheduler's copy of stock's.
        wrapper.source, wrapper.params, wrapper.models, wrapper.parts = source, list(params), [], []
        wrapper.engines = []
        wrapper._is_accelerate_prepared = True
        taken: PhasedOptimizer = wrapper
        return taken

    def bind(self, models: list[Prepared], engines: list[Any], parts: list[Part]) -> None:
        self.models, self.engines, self.parts = models, engines, parts
        self.optimizer = self.source if parts else engines[0].optimizer
        self.__has_overflow__ = hasattr(self.optimizer, "overflow")
        if parts:  # The program may go on calling its own, which no engine has.
            intercept(self.source, "step", lambda _, closure=None: self._step(closure))
            intercept(self.source, "zero_grad", lambda _, set_to_none=True: self._zero_grad(set_to_none))
            intercept(self.source, "add_param_group", self._add_to_parts)
            for name in own_methods(self.source):
                intercept(self.source, name, partial(self._call_parts, name))

    @property
    def param_groups(self) -> Any:
        """The parameter groups of the program's optimizer, which keeps those that DeepSpeed drops."""
        given = self._given()
        return (given.source if given else self.optimizer).param_groups

    @param_groups.setter
    def param_groups(self, groups: Any) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        given = self._given()
        return (given.source if given and given.outside else self.optimizer).state

    @state.setter
    def state(self, state: Any) -> None:
        if (given := self._given()) and given.outside:
            entries = dict(state)
            given.source.state.clear()
            given.source.state.update(entries)
        else:
            self.optimizer.state = state

    @property
    def defaults(self) -> Any:
        """The inner optimizer's defaults. DeepSpeed's wrappers have none, and `OneCycleLR` looks there."""
        return (self.engines[0].basic_optimizer if self.engines else self.optimizer).defaults

    @defaults.setter
    def defaults(self, defaults: Any) -> None:
        self.optimizer.defaults = defaults

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if not self.models:
            AcceleratedOptimizer.zero_grad(self, set_to_none)
        elif self._is_due():
            self._zero_grad(set_to_none)

    def step(self, closure: Callable[[], object] | None = None) -> None:
        if not self.models:
            self._step_outside_engines(closure)
        elif self._is_due():
            self._step(closure)

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last `step()` met a gradient that was not finite."""
        return bool(self._is_overflow if is_on() else super().step_was_skipped)

    def state_dict(self) -> Any:
        self._require_one_state("state_dict()")
        given = self._given()
        return given.source.state_dict() if given and given.outside else super().state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self._require_one_state("load_state_dict()")
        for engine in self.engines:
            remedy = "Use accelerator.save_state() and load_state(), or load torch's state before prepare()."
            check_can_load(engine, state_dict, remedy)
        super().load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.parts:
            self.source.add_param_group(param_group)
            return
        for model in self.models:
            model.start_phases()
        params = new_groups.tensors_of(param_group)
        (self.engines[0].basic_optimizer if self.models else self.optimizer).add_param_group(param_group)
        self.params += params

    def _add_to_parts(self, stock: Stock, param_group: dict[str, Any]) -> None:
        params, modules = new_groups.tensors_of(param_group), [model.module for model in self.models]
        new_groups.require_inside(modules, params)
        stock(param_group)
        self.params += params
        left = set(map(id, params))
        for part, module in zip(self.parts, modules, strict=True):
            own = left.intersection(map(id, module.parameters()))
            part.add_last_group(own)
            left -= own

    def _given(self) -> UserOptimizer | None:
        return None if self.parts or not self.models else self.models[0].optimizers.get(self.engines[0])

    def _is_due(self) -> bool:
        return is_on() and bool(self.gradient_state.sync_gradients)

    def _zero_grad(self, set_to_none: bool | None) -> None:
        for model, engine in zip(self.models, self.engines, strict=True):
            model.start_phases()
            engine.optimizer.zero_grad(set_to_none=set_to_none is None or set_to_none)

    def _step(self, closure: Callable[[], object] | None) -> None:
        if closure is not None:
            check_closure(self.engines[0])
            with torch.enable_grad():
                closure()
        self._is_overflow = not self._update()
        for model in self.models:
            # In place of DDP's broadcast before an evaluation, which would hang one on a single rank.
            model.broadcast_due_buffers()

    def _update(self) -> bool:
        """Update the weights, and return False if the gradient was not finite.

        A step with no gradient is not a skipped one on DDP.
        """
        first, engines = self.models[0], self.engines
        skipped_before = [engine.skipped_steps for engine in engines]
        if self.parts:
            self._update_parts()
        elif engines[0] is first.front and stock_scripts.has_stepped_itself(first):
            return bool(first.front.was_step_applied())
        else:
            first.update(engines[0])
        return skipped_before == [engine.skipped_steps for engine in engines]

    def _update_parts(self) -> None:
        """Update every engine of an optimizer over several models, with one clip, skip and set of hooks."""
        threshold, engines = self.models[0].threshold, self.engines
        if threshold is not None and not any(engine.was_clipped() for engine in engines):
            dsdecouple.clip_grad_norm_([param for param in self.params if trainers_of(param)], threshold)
        overflowed = [engine for engine in engines if not math.isfinite(Engine.grad_norm(engine))]
        if overflowed := overflowed or ([] if controller_of(engines[0]).check_outside() else engines[:1]):
            for engine in overflowed:
                Engine.optimizer_step(engine)
            return
        hooks.fire(self.source, "pre")
        with hooks.silenced(*(engine.basic_optimizer for engine in engines)), following(self.parts):
            for engine in engines:
                Engine.optimizer_step(engine)
        hooks.fire(self.source, "post")

    def _call_parts(self, name: str, _stock: object, /, *args: Any, **kwargs: Any) -> Any:
        with following(self.parts):
            return [getattr(part.optimizer, name)(*args, **kwargs) for part in self.parts][-1]

    def _step_outside_engines(self, closure: Callable[[], object] | None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        grads = [param.grad for param in self.params if param.grad is not None]
        # These gradients have been through the engines' loss scale, and no GradScaler checks them.
        self._is_overflow = closure is None and not torch.nn.utils.get_total_norm(grads, math.inf).isfinite()
        if not self._is_overflow:
            AcceleratedOptimizer.step(self, closure)
        elif self.accelerator_state.is_main_process and self.accelerator_state.mixed_precision != "fp16":
            warnings.warn(
                f"dsdecouple skipped an update of {type(self.source).__name__}, whose parameters are in no "
                "prepared model, because a gradient was not finite.",
                stacklevel=2,
            )

    def _require_one_state(self, call: str) -> None:
        if self.parts:
            raise Prepared.refusal(
                f"optimizer.{call} does not support an optimizer over several models, whose state is in "
                "their engines. Use accelerator.save_state() and load_state()."
            )


def of(accelerator: Any) -> list[PhasedOptimizer]:
    return [optimizer for optimizer in accelerator._optimizers if isinstance(optimizer, PhasedOptimizer)]
