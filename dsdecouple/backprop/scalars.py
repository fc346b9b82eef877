"""Finds a loss that has used an empty ZeRO-3 parameter of one element, before the first phase call.

Autograd sums the empty gradient to the zero of such a parameter, where any other shape ends in an error.
"""

import weakref
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from dsdecouple.backend.params import is_gathered, unwatched
from dsdecouple.state.controller import Controller
from dsdecouple.state.values import Fault
from dsdecouple.weights.parameters import subclass
from dsdecouple.weights.partitioned import Weight


class _Watched:
    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unwatched():
            result = func(*args, **(kwargs or {}))
            node = result.grad_fn if isinstance(result, Tensor) else None
        for param in tree_leaves((args, kwargs)):
            if node is not None and issubclass(type(param), _Watched) and not is_gathered(param):
                node.register_prehook(partial(_report, param))
        return result


def watch(controller: Controller) -> None:
    assert controller.partitioning is not None
    for param in controller.partitioning.scalars:
        if id(param) in controller.trained and not (weight := Weight.of(param)).is_real:
            param.__class__ = subclass(_Watched, weight.own_class)
            vars(param)["_dsdecouple_trainer"] = weakref.ref(controller)
            controller.cleanup.callback(weight.refresh_class)


def _report(param: Tensor, _grads: object) -> None:
    controller = vars(param)["_dsdecouple_trainer"]()
    if controller is not None and controller.is_supported:
        controller.fault_found(Fault.EMPTY_PARAMETER, param)
