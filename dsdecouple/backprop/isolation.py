"""The `isolate` opt-in: a bare `engine.backward(loss)` gives other engines nothing."""

import logging

from dsdecouple import activation, registry
from dsdecouple.backprop.graph import Graph
from dsdecouple.callers import calling_package
from dsdecouple.state import EngineState

_log = logging.getLogger("dsdecouple")
_FRAMEWORKS = {"accelerate", "lightning", "lightning_fabric", "pytorch_lightning"}


def applies_to(state: EngineState) -> bool:
    if not activation.is_enabled("isolate") or not state.has_optimizer or state.engine.pipeline_parallelism:
        return False
    # Frameworks call engine.backward(loss) to mean loss.backward(), with or without their opt-ins.
    return calling_package(past={"deepspeed"}) not in _FRAMEWORKS


def may_reach_another_engine(state: EngineState, graph: Graph) -> bool:
    others = [other for other in registry.states() if other is not state and other.trained]
    leaves = {id(leaf) for leaf in graph.leaves.values()} - state.trained.keys()
    return any((graph.reentrant and state.driven) or not leaves.isdisjoint(other.trained) for other in others)


def note_withheld(state: EngineState) -> None:
    state.window.withheld = True
    firsts = [each.is_first("isolation") for each in registry.states()]
    if all(firsts) and state.engine.global_rank == 0:
        _log.warning(
            "dsdecouple: isolate keeps another engine's backward from giving gradients to the engine of %s. "
            "To train both with one loss, name both in inputs=.",
            type(state.engine.module).__name__,
        )
