"""The engines that stand behind one module, and how to find them again."""

from __future__ import annotations

import gc
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING, Any

from torch import nn

from dsdecouple.errors import UnsupportedError
from dsdecouple.integrations import common, whole_weights

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

    from dsdecouple.integrations.handover import Handover

_ATTRIBUTE = "_dsdecouple_assembly"
_numbers = count()
_assemblies: weakref.WeakValueDictionary[int, Assembly] = weakref.WeakValueDictionary()


class Assembly:
    """A module, the `front` engine that runs its forward, and one of `engines` for each optimizer.

    With one optimizer the front is that optimizer's engine, as in stock. Otherwise it has no optimizer.
    """

    def __init__(self, front: DeepSpeedEngine, engines: Sequence[DeepSpeedEngine]) -> None:
        self.front = front
        self.module: nn.Module = front.module
        self.engines = list(engines)
        self.handovers: dict[DeepSpeedEngine, Handover] = {}
        self.syncs = True
        """False where the loop has asked that backwards do not communicate."""
        self.buffers_are_due = True
        self.is_reached = False
        """The running backward goes through this module."""
        vars(front)[_ATTRIBUTE] = _assemblies[next(_numbers)] = self
        whole_weights.refuse_placeholders(front)
        try:
            for engine in self.engines:
                common.start_phases(engine)
        except UnsupportedError as error:
            self.release()
            raise UnsupportedError(
                f"The lightning opt-in cannot drive this engine: {error} For Lightning's own way of training "
                "it, leave the opt-in out, as DSDECOUPLE=engine does."
            ) from error
        self._trained = {
            engine: {name: engine.module.get_parameter(name) for name in engine.grad_norms()}
            for engine in self.engines
        }

    @property
    def is_as_stock(self) -> bool:
        return self.engines == [self.front]

    @property
    def is_alive(self) -> bool:
        return vars(self.front).get(_ATTRIBUTE) is self and not vars(self.front).get("_destroyed")

    def trained_by(self, engine: DeepSpeedEngine) -> dict[str, nn.Parameter]:
        """By their names in the module."""
        trained = self._trained[engine]
        if engine.optimizer is not engine.basic_optimizer:
            return trained
        # An unwrapped optimizer also follows add_param_group() and parameters that are unfrozen later.
        held = {param for group in engine.optimizer.param_groups for param in group["params"]}
        return {
            name: param
            for name, param in engine.module.named_parameters()
            if name in trained or (param in held and param.requires_grad)
        }

    def trained(self) -> dict[nn.Parameter, str]:
        return {param: name for engine in self.engines for name, param in self.trained_by(engine).items()}

    @contextmanager
    def not_syncing(self) -> Iterator[None]:
        before, self.syncs = self.syncs, False
        try:
            yield
        finally:
            self.syncs = before

    def release(self) -> None:
        """Destroy the engines, and leave the module fit for new ones."""
        common.release_gathered(self.front)
        for engine in self.engines:
            if engine is not self.front:
                engine.destroy()
        common.destroy(self.front)
        del vars(self.front)[_ATTRIBUTE]


def assemblies() -> list[Assembly]:
    """In the order of their creation. One that the program has dropped may linger on some ranks only."""
    return [assembly for assembly in list(_assemblies.values()) if assembly.is_alive]


def forget_dropped() -> None:
    """After this, all ranks have the same assemblies."""
    if _assemblies:
        gc.collect()


def assembly_of(front: object) -> Assembly | None:
    # Not getattr: an engine forwards unknown attributes to its module.
    assembly: Assembly | None = vars(front).get(_ATTRIBUTE) if isinstance(front, nn.Module) else None
    return assembly if assembly is not None and assembly.is_alive else None


def assembly_training(module: Any) -> Assembly | None:
    return None if module._trainer is None else assembly_of(module._trainer.strategy.model)


def assembly_with(engine: DeepSpeedEngine) -> Assembly:
    return next(assembly for assembly in assemblies() if engine in assembly.engines)


def engine_behind(optimizer: object) -> DeepSpeedEngine | None:
    """The engine of the user's optimizer, of DeepSpeed's wrapper around it, or of Lightning's."""
    inner = getattr(optimizer, "__dict__", {}).get("_optimizer", optimizer)
    for assembly in assemblies():
        for engine in assembly.engines:
            handover = assembly.handovers.get(engine)
            is_source = handover is not None and inner is handover.source
            if is_source or inner is engine.optimizer or inner is engine.basic_optimizer:
                return engine
    return None


def threshold_of(engine: DeepSpeedEngine) -> float | None:
    """The configs that the opt-in passes on state a threshold only if the user wrote it."""
    return common.written_threshold(engine.config)


def with_written_threshold(config: dict[str, Any]) -> dict[str, Any]:
    """A copy in which neither Lightning nor DeepSpeed will fill in a threshold."""
    return {**config, "gradient_clipping": common.written_threshold(config) or 0.0}


def update(engine: DeepSpeedEngine, **kwargs: Any) -> None:
    common.clip_unless_clipped(engine, threshold_of(engine))
    engine.optimizer_step(step_scheduler=False, **kwargs)


def started() -> None:
    """Engines that have lived through `dsdecouple.disable()` need a first phase call again."""
    forget_dropped()
    for assembly in assemblies():
        for engine in assembly.engines:
            engine.clip_grad_norm_(math.inf)
