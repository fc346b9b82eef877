"""A model that Accelerate has prepared. Its first optimizer's engine is the front."""

from functools import partial
from typing import Any

import torch

import dsdecouple
from dsdecouple import activation
from dsdecouple.integrations.accelerate import further_engines, training_arguments
from dsdecouple.integrations.accelerate.joint_methods import JointMethods
from dsdecouple.integrations.core.model import ManagedModel
from dsdecouple.integrations.core.user_optimizer import UserOptimizer
from dsdecouple.overrides import Stock, intercept
from dsdecouple.state import registry


class Prepared(ManagedModel):
    """A prepared model, with an engine for each of its optimizers."""

    opt_in = "accelerate"

    def __init__(self, accelerator: Any, engine: Any) -> None:
        super().__init__(engine, [] if engine.basic_optimizer is None else [engine])
        self.has_lost_optimizer = False
        """Whether the config names an optimizer for which no `DummyOptim` stands."""
        self.windows_without_step = 0
        self.training_arguments = training_arguments.of(accelerator)
        self._trainer_fills_clipping = training_arguments.has_filled_clipping(accelerator)
        self._gradient_state = accelerator.gradient_state
        handlers: dict[str, Any] = {"train": self._set_mode, "eval": self._set_mode}
        handlers["no_sync"] = lambda _stock: self.no_sync()
        handlers["zero_grad"] = self._zero_grad
        if self.engines:
            handlers |= {"save_checkpoint": self._save_checkpoint, "load_checkpoint": self._load_checkpoint}
        for name, handler in handlers.items():
            _intercept_while_on(engine, name, handler)
        if self.engines and getattr(accelerator.ddp_handler, "broadcast_buffers", True):
            self.share_buffers(lambda: is_on() and self.module.training and torch.is_grad_enabled())

    @property
    def syncs(self) -> bool:
        state = self._gradient_state
        return super().syncs and bool(state.sync_gradients or state.plugin_kwargs.get("sync_each_batch"))

    def start_phases(self) -> None:
        super().start_phases()
        controller, arguments = registry.find(self.front), self.training_arguments
        if controller is not None and "gradient_clipping" not in self.front.config:
            controller.default_clip_replaced(
                self.opt_in,
                lambda: 0.0 if arguments is None else float(arguments.max_grad_norm),
                warns=not self._trainer_fills_clipping,
            )

    def add_engine(self, engine: Any, optimizer: UserOptimizer) -> None:
        if len(self.engines) == 1:
            for name, handler in JointMethods(self.engines).handlers().items():
                _intercept_while_on(self.front, name, handler)
        super().add_engine(engine, optimizer)

    def update(self, engine: Any, **options: Any) -> None:
        """Clip and step one engine. The config's threshold is for the whole model, as with one optimizer."""
        if self.threshold is not None and len(self.engines) > 1 and not engine.was_clipped():
            waiting = [each for each in self.engines if each is engine or _awaits_clip(each)]
            dsdecouple.clip_grad_norm_(
                [p for each in waiting for p in self.trained_by(each).values()], self.threshold
            )
        super().update(engine, **options)

    def announce(self, accelerator: Any) -> None:
        arguments, clipping = self.training_arguments, None
        loss = f"accelerator.backward() divides it by {accelerator.gradient_accumulation_steps}"
        scheduler = "the loop steps it"
        if arguments is not None:
            loss, scheduler = "the Trainer divides it", "the Trainer steps it"
            if arguments.max_grad_norm > 0:
                clipping = f"the Trainer's max_grad_norm of {arguments.max_grad_norm:g}"
        if self.front.lr_scheduler is not None:
            scheduler = "the engine steps it, once per update"
        self.log_start(clipping=clipping, loss=loss, scheduler=scheduler)

    def _set_mode(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """Run `train()` or `eval()` as a module's. The engine's return None, and leave its `training`."""
        stock(*args, **kwargs)
        self.front.training = self.module.training
        return self.front

    def _zero_grad(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        for engine in self.engines[1:]:
            engine.zero_grad(*args, **kwargs)

    def _save_checkpoint(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        return further_engines.save(self.front, self.engines[1:], stock, *args, **kwargs)

    def _load_checkpoint(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        return further_engines.load(self.front, self.engines[1:], stock, *args, **kwargs)


def is_on() -> bool:
    return activation.is_enabled("accelerate")


def models_of(accelerator: Any) -> list[Prepared]:
    return list(filter(None, map(Prepared.find, accelerator._models)))


def _awaits_clip(engine: Any) -> bool:
    return registry.controller_of(engine).window.had_backward and not engine.was_clipped()


def _intercept_while_on(engine: Any, name: str, handler: Stock) -> None:
    is_of_class = name not in vars(engine)

    def handle(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        # Looked up anew, since `disable()` and `enable()` replace the class's patches.
        stock = partial(getattr(type(engine), name), engine) if is_of_class else stock
        return handler(stock, *args, **kwargs) if is_on() else stock(*args, **kwargs)

    intercept(engine, name, handle)
