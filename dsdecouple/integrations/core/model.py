"""A model that a framework trains through DeepSpeed, from its start to its release."""

import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
import wrapt
from torch import Tensor, nn

from dsdecouple.backend import lifetime
from dsdecouple.engine import precision
from dsdecouple.engine.api import Engine
from dsdecouple.engine.opt_in import log_start
from dsdecouple.errors import UnsupportedError
from dsdecouple.integrations.core.buffers import broadcast_buffers
from dsdecouple.integrations.core.user_optimizer import UserOptimizer
from dsdecouple.state import registry

if TYPE_CHECKING:
    from dsdecouple.engine import changes
else:  # It would import DeepSpeed.
    changes = wrapt.lazy_import("dsdecouple.engine.changes")

_Kind = TypeVar("_Kind", bound="ManagedModel")
_ATTRIBUTE = "_dsdecouple_model"
_numbers = count()
_models: weakref.WeakValueDictionary[int, "ManagedModel"] = weakref.WeakValueDictionary()


class ManagedModel:
    """A module, the `front` engine that runs its forward, and one of `engines` for each optimizer.

    With one optimizer the front is that optimizer's engine, as in stock. This object lives on the front.
    """

    opt_in: ClassVar[str]

    def __init__(self, front: Any, engines: Sequence[Any]) -> None:
        self.front, self.engines = front, list(engines)
        self.module: nn.Module = front.module
        self.optimizers: dict[Any, UserOptimizer] = {}
        """The program's optimizer for each engine, where it has passed one."""
        self.buffers_are_due = False
        self.is_reached = False
        """Whether the running backward goes through this module."""
        self._no_sync_depth = 0
        self._untrained: list[nn.Parameter] = []
        self.find_untrained(trained_ids())
        vars(front)[_ATTRIBUTE] = _models[next(_numbers)] = self
        if (controller := registry.find(front)) is not None:  # Also without an optimizer.
            controller.track_weight_edits()
        if precision.is_as_on_ddp(front):
            self._first_forward = front.register_forward_pre_hook(self._log_extra_memory)

    def _log_extra_memory(self, _engine: object, _inputs: object) -> None:
        """By the first forward it is settled what trains, also among models that get no engine."""
        self._first_forward.remove()
        precision.log_extra_memory()

    @classmethod
    def find(cls: type[_Kind], front: object) -> _Kind | None:
        # Not getattr: an engine forwards unknown attributes to its module.
        model = vars(front).get(_ATTRIBUTE) if lifetime.is_engine(front) else None
        return model if isinstance(model, cls) and not lifetime.is_destroyed(front) else None

    @classmethod
    def alive(cls: type[_Kind]) -> list[_Kind]:
        """The live models of this class, oldest first. A dropped one may linger on some ranks only."""
        return [found for model in list(_models.values()) if (found := cls.find(model.front)) is model]

    @classmethod
    def refusal(cls, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"{reason} To run as stock {cls.opt_in.title()} does, leave the {cls.opt_in} opt-in out: unset "
            "DSDECOUPLE or set DSDECOUPLE=engine, and do not name it in dsdecouple.enable()."
        )

    def start_phases(self) -> None:
        """Switch this model's engines from stock's loop to the phases.

        Engines that stock has set up, before the opt-in was on, may get here only at a backward.
        """
        controllers = list(filter(None, map(registry.find, self.engines)))
        for controller in controllers:
            if not controller.stock_loop.is_over:
                if (refusal := controller.refusal) is not None:
                    raise self.refusal(refusal.message(f"The {self.opt_in} opt-in", "Turn that off."))
                controller.engine.start_phases()
        controllers += filter(None, [registry.find(self.front)])
        for controller in controllers:
            controller.model_shared(controllers)

    def start(self, optimizers: Mapping[Any, UserOptimizer]) -> None:
        """Start the phases on new engines, and destroy them if the opt-in cannot drive them."""
        self.optimizers.update(optimizers)
        try:
            self.start_phases()
            for engine, optimizer in optimizers.items():
                optimizer.finish(engine)
        except BaseException:
            self.release()
            raise

    def add_engine(self, engine: Any, optimizer: UserOptimizer) -> None:
        """Add and start a further optimizer's engine, which wraps a skeleton of the module."""
        self.engines.append(engine)
        self.find_untrained(trained_ids())
        self.start({engine: optimizer})

    def log_start(self, *, loss: str, scheduler: str, clipping: str | None = None) -> None:
        """Say on rank 0 which threshold applies, who divides the loss and who steps the scheduler."""
        if clipping is None and self.threshold is None:
            clipping = "only the loop's own call clips, since no threshold is written in the DeepSpeed config"
        elif clipping is None:
            clipping = f"the loop's own call, or else the DeepSpeed config's threshold of {self.threshold:g}"
        log_start(self.opt_in, self.front, clipping=clipping, loss=loss, scheduler=scheduler)

    def follow_changes(self, call: str) -> None:
        """Lay the engines out for what the program has unfrozen or added. All ranks call this."""
        for controller in filter(None, map(registry.find, dict.fromkeys([self.front, *self.engines]))):
            changes.follow(controller, call, of_module=True)

    def trained_by(self, engine: Any) -> dict[str, nn.Parameter]:
        """The parameters that an engine trains, by name."""
        return registry.controller_of(engine).named_trained()

    def optimized_with(self, engine: Any) -> list[Tensor]:
        """All that this engine's optimizer trains, also outside the module."""
        controller = registry.controller_of(engine)
        known = self.trained_by(engine).values()
        unfrozen = (
            param for params in controller.layout.groups_now() for param in params if param.requires_grad
        )
        return list(
            dict.fromkeys([*known, *unfrozen, *(controller.outside.params if controller.outside else ())])
        )

    def trained(self) -> dict[nn.Parameter, str]:
        return {param: name for engine in self.engines for name, param in self.trained_by(engine).items()}

    @property
    def averages_untrained(self) -> bool:
        """Whether the layer has to average the gradients that no optimizer has.

        On ZeRO-0, an engine with an optimizer averages all of its module's gradients itself.
        """
        is_left_to_us = self.front.zero_optimization() or self.front not in self.engines
        return bool(is_left_to_us and self.front.world_size > 1)

    def find_untrained(self, trained: Container[int]) -> None:
        """Record the parameters that no engine trains. `trained` has the ids of what any engine trains."""
        if self.averages_untrained:
            self._untrained = [param for param in self.module.parameters() if id(param) not in trained]

    def untrained_to_average(self) -> list[nn.Parameter]:
        return [param for param in self._untrained if param.requires_grad]

    def note_reached(self, _gradient: object = None) -> None:
        self.is_reached = True

    @property
    def threshold(self) -> float | None:
        return written_threshold(self.front.config)

    @property
    def syncs(self) -> bool:
        """Whether a backward communicates. Whatever needs the gradient reduces it first in any case."""
        return not self._no_sync_depth

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Put off the gradient's reduction, as DDP's `no_sync()` does.

        The engine's own refuses ZeRO-2 and 3, nesting, and any look at the gradient.
        """
        self._no_sync_depth += 1
        try:
            yield
        finally:
            self._no_sync_depth -= 1

    def before_backward(self) -> None:
        self.start_phases()
        for engine in self.engines:
            if engine.managed_gradient_accumulation():
                engine.set_gradient_accumulation_boundary(self.syncs)

    def update(self, engine: Any, **options: Any) -> None:
        """Clip to the config's threshold, unless the loop has clipped, and step the engine's optimizer."""
        if engine in self.optimizers:
            self.optimizers[engine].require_known_groups()
        if self.threshold is not None and not engine.was_clipped():
            Engine.clip_grad_norm_(engine, self.threshold)
        Engine.optimizer_step(engine, **options)

    def share_buffers(self, when: Callable[[], bool], *, every_update: bool = True) -> None:
        """Give all ranks rank 0's buffers now, and as DDP does before the forwards where `when()` holds."""

        def before_forward(_engine: object, _inputs: object) -> None:
            if when():
                self.broadcast_due_buffers()
                self.buffers_are_due = every_update and self.syncs and torch.is_grad_enabled()

        if dist.get_world_size() > 1:
            broadcast_buffers(self.module, self.front.device)
            self.front.register_forward_pre_hook(before_forward)

    def broadcast_due_buffers(self) -> None:
        if self.buffers_are_due:
            broadcast_buffers(self.module, self.front.device)

    def release(self) -> None:
        destroy(self.front, [engine for engine in self.engines if engine is not self.front])


def trained_ids() -> set[int]:
    return {key for controller in registry.controllers() for key in controller.trained}


def destroy(front: Any, others: Sequence[Any] = ()) -> None:
    """Destroy a module's engines, and leave it fit for new ones."""
    for controller in filter(None, map(registry.find, (*others, front))):
        controller.weight_edits.store_gathered()  # The release would drop the loop's last edits.
    lifetime.release_gathered(front)
    for engine in (*others, front):
        engine.destroy()
    in_use = {module for each in registry.controllers() for module in each.engine.module.modules()}
    lifetime.forget_module_hooks(front, but=in_use)


def written_threshold(config: Mapping[str, object]) -> float | None:
    """The config's `gradient_clipping` if it is above 0, or None.

    The opt-ins keep frameworks from filling in one that nobody wrote.
    """
    value = config.get("gradient_clipping")
    return None if isinstance(value, bool) or not isinstance(value, Real) or value <= 0 else float(value)
