"""`loss.backward()`, which DeepSpeed refuses on ZeRO-0 and in fp16, and elsewhere divides by the steps."""

from typing import Any

import torch

from dsdecouple.activation.patches import method
from dsdecouple.backend.patch_points import OTHER_BACKWARDS
from dsdecouple.backprop import autograd
from dsdecouple.backprop.graph import Graph
from dsdecouple.callers import as_deepspeed, is_deepspeeds_call
from dsdecouple.integrations.accelerate.prepared import Prepared
from dsdecouple.integrations.core.backward import AutogradCall
from dsdecouple.overrides import Stock
from dsdecouple.state.registry import controller_of


def _autograd_backward(stock: Stock, _instance: None, *args: Any, **kwargs: Any) -> None:
    call = AutogradCall(*args, **kwargs)
    if is_deepspeeds_call() or not _reaches_a_prepared_engine(call.roots):
        stock(*args, **kwargs)
    else:
        call.run(Prepared)


def _reaches_a_prepared_engine(roots: list[Any]) -> bool:
    engines = [model.front for model in Prepared.alive()]
    is_scaled_by_hand = any(controller_of(engine).backend.is_scaled_by_hand for engine in engines)
    is_part_of_another = autograd.current_pass() is not None or autograd.current_task() != -1
    if not engines or is_scaled_by_hand or is_part_of_another or not all(map(torch.is_tensor, roots)):
        return False
    behind = Graph.behind(root.grad_fn for root in roots)
    leaves = behind.leaves.values()
    return bool(behind.reentrant) or any(leaf in engine.param_names for engine in engines for leaf in leaves)


# Applied only once there is an engine, so that every other program with Accelerate keeps torch's function.
_PATCHES = [
    *(method(*point, as_deepspeed) for point in OTHER_BACKWARDS),
    method("torch.autograd", "backward", _autograd_backward),
]


def switch_on() -> None:
    for patch in _PATCHES:
        patch.apply()


def switch_off() -> None:
    for patch in _PATCHES:
        patch.remove()
