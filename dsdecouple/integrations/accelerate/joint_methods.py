"""Makes a prepared model's methods cover the engines of all its optimizers, though it is the first's."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

import dsdecouple
from dsdecouple import arguments
from dsdecouple.arguments import Tensors
from dsdecouple.engine.api import Engine
from dsdecouple.errors import UnsupportedError
from dsdecouple.overrides import Stock
from dsdecouple.state.registry import controller_of


class JointMethods:
    """The engine's public methods over several engines. Each replaces the first engine's of that name."""

    def __init__(self, engines: Sequence[Any]) -> None:
        self._engines, self._front = engines, engines[0]

    def handlers(self) -> dict[str, Callable[..., Any]]:
        names = [name for name in vars(JointMethods) if name in vars(Engine) and not name.startswith("_")]
        return {name: partial(self._call, name) for name in names}

    def step(self, *_args: object, **_kwargs: object) -> None:
        raise UnsupportedError(
            "This model has several optimizers, and its own step would update only the first one's "
            "parameters. Call step() on each optimizer."
        )

    optimizer_step = step

    def clip_grad_norm_(
        self, max_norm: float | Tensor | None = None, norm_type: float = 2.0, *, params: Tensors | None = None
    ) -> Tensor:
        stated = controller_of(self._front).backend.stated_threshold() or math.inf
        threshold = stated if max_norm is None else arguments.max_norm(max_norm)
        if not (trained := [param for own in self._split(params).values() for param in own]):
            return self.grad_norm(norm_type, params=params)
        return dsdecouple.clip_grad_norm_(trained, threshold, norm_type)

    def clip_grad_value_(self, clip_value: float | Tensor, *, params: Tensors | None = None) -> None:
        for engine, own in self._split(params).items():
            Engine.clip_grad_value_(engine, clip_value, params=own)

    def scale_grads_(self, factor: float | Tensor, *, params: Tensors | None = None) -> None:
        for engine, own in self._split(params).items():
            Engine.scale_grads_(engine, factor, params=own)

    def unscale_grads_(self) -> None:
        for engine in self._engines:
            Engine.unscale_grads_(engine)

    def grad_norm(self, norm_type: float = 2.0, *, params: Tensors | None = None) -> Tensor:
        norms = [Engine.grad_norm(each, norm_type, params=own) for each, own in self._split(params).items()]
        stacked = torch.stack([torch.zeros((), device=self._front.device), *norms])
        norm: Tensor = stacked.double().norm(arguments.norm_type(norm_type)).float()
        return norm

    def grad_norms(self, norm_type: float = 2.0) -> dict[str, Tensor]:
        norms = {
            name: norm for each in self._engines for name, norm in Engine.grad_norms(each, norm_type).items()
        }
        return {name: norms[name] for name, _ in self._front.module.named_parameters() if name in norms}

    def get_grad(self, param: Tensor) -> Tensor | None:
        return Engine.get_grad(self._engine_of(param), param)

    def set_grad(self, param: Tensor, value: Tensor | None) -> None:
        Engine.set_grad(self._engine_of(param), param, value)

    @contextmanager
    def gathered_grads(self, params: Tensors | None = None) -> Iterator[None]:
        listed = self._listed(params)
        with ExitStack() as stack:
            stack.enter_context(Engine.keep_gathered(self._front, listed))
            for engine, own in self._split(listed).items():
                stack.enter_context(Engine.gathered_grads(engine, own))
            yield

    @contextmanager
    def gathered_optimizer_state(self, params: Tensors | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            for engine, own in self._split(params).items():
                stack.enter_context(Engine.gathered_optimizer_state(engine, own))
            yield

    def _call(self, name: str, _stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, name)(*args, **kwargs)

    def _listed(self, params: Tensors | None) -> list[Tensor]:
        from dsdecouple.engine import gradient_access  # It imports DeepSpeed.

        return gradient_access.parameters(controller_of(self._front), params)

    def _split(self, params: Tensors | None) -> dict[Any, list[Tensor]]:
        """These parameters, by the engine that trains them. An engine that trains none is left out."""
        listed = self._listed(params)
        by_engine = {
            each: [p for p in listed if id(p) in controller_of(each).trained] for each in self._engines
        }
        return {engine: own for engine, own in by_engine.items() if own}

    def _engine_of(self, param: Tensor) -> Any:
        return next((each for each in self._engines if id(param) in controller_of(each).trained), self._front)
