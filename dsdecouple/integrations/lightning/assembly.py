"""The engines behind one module that the Trainer or Fabric has set up, and how to find them again."""

import gc
from collections.abc import Sequence
from typing import Any

from dsdecouple.backend import parallelism
from dsdecouple.integrations.core.model import ManagedModel, written_threshold


class Assembly(ManagedModel):
    """A module that Lightning or Fabric has set up, with its engines."""

    opt_in = "lightning"

    def __init__(self, front: Any, engines: Sequence[Any]) -> None:
        super().__init__(front, engines)
        self.buffers_are_due = True
        self.skipped_batches: list[int] = []
        """Those for which `training_step` has returned None on this rank, since the ranks last compared."""

    def start_phases(self) -> None:
        feature = "Ulysses" if self.front.sequence_parallel_size > 1 else parallelism.splitter_of(self.front)
        if feature is not None and self.engines:
            raise self.refusal(
                f"The lightning opt-in does not support {feature}, since Lightning's samplers and "
                "checkpoints take every rank for a data-parallel one. Use Accelerate, or the engine itself."
            )
        super().start_phases()

    @property
    def has_single_engine(self) -> bool:
        return self.engines == [self.front]


def forget_dropped() -> None:
    """Garbage-collect the assemblies that the program has dropped, so that all ranks have the same ones."""
    if Assembly.alive():
        gc.collect()


def assembly_training(module: Any) -> Assembly | None:
    return None if module._trainer is None else Assembly.find(module._trainer.strategy.model)


def assembly_with(engine: Any) -> Assembly:
    return next(assembly for assembly in Assembly.alive() if engine in assembly.engines)


def engine_behind(optimizer: object) -> Any:
    """The engine of the user's optimizer, of DeepSpeed's wrapper around it, or of Lightning's, or None."""
    inner = getattr(optimizer, "__dict__", {}).get("_optimizer", optimizer)
    for assembly in Assembly.alive():
        for engine in assembly.engines:
            is_users = engine in assembly.optimizers and inner is assembly.optimizers[engine].source
            if is_users or inner is engine.optimizer or inner is engine.basic_optimizer:
                return engine
    return None


def with_written_threshold(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of the config in which neither Lightning nor DeepSpeed will fill in a clipping threshold."""
    return {**config, "gradient_clipping": written_threshold(config) or 0.0}


def started() -> None:
    forget_dropped()
    for assembly in Assembly.alive():
        assembly.start_phases()
