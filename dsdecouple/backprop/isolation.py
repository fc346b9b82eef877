"""The `isolate` opt-in: a bare `engine.backward(loss)` gives other engines nothing."""

import logging

from dsdecouple import activation
from dsdecouple.backprop.graph import Graph
from dsdecouple.callers import package_calling_the_engine
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller

_log = logging.getLogger("dsdecouple")
_FRAMEWORKS = {"accelerate", "lightning", "lightning_fabric", "pytorch_lightning"}


def applies_to(controller: Controller) -> bool:
    if (
        not activation.is_enabled("isolate")
        or not controller.backend.has_optimizer
        or controller.engine.pipeline_parallelism
    ):
        return False
    # Frameworks call engine.backward(loss) to mean loss.backward(), with or without their opt-ins.
    return package_calling_the_engine() not in _FRAMEWORKS


def may_reach_another_engine(controller: Controller, graph: Graph) -> bool:
    others = [other for other in registry.controllers() if other is not controller and other.trained]
    leaves = {id(leaf) for leaf in graph.leaves.values()} - controller.trained.keys()
    may_hide_one = graph.has_custom and controller.is_supported
    return any(may_hide_one or not leaves.isdisjoint(other.trained) for other in others)


def note_withheld(controller: Controller) -> None:
    controller.gradient_withheld()
    firsts = [each.is_first("isolation") for each in registry.controllers()]
    if all(firsts) and controller.engine.global_rank == 0:
        _log.warning(
            "dsdecouple: isolate keeps another engine's backward from giving gradients to the engine of %s. "
            "To train both with one loss, name both in inputs=.",
            type(controller.engine.module).__name__,
        )
