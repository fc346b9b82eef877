"""The gradient of a ZeRO-3 weight that a loss uses outside its module, as a penalty does.

Autograd would keep each such gradient whole until the module's own arrives: for a penalty on all weights, a
whole model. So it goes to ZeRO at once, in a backward of its own, as from a reentrant checkpoint.
"""

from functools import partial

import torch
from torch import Tensor

from dsdecouple.backprop import autograd
from dsdecouple.overrides import overridden, while_alive
from dsdecouple.state.controller import Controller
from dsdecouple.weights.parameters import stand_in
from dsdecouple.weights.partitioned import Weight


def watch(controller: Controller) -> None:
    for weight in controller.weight_edits.partitioned:
        if id(weight.param) in controller.trained:
            weight.on_gradient = partial(while_alive(controller, _accumulate), lambda _, grad: grad, weight)
            controller.cleanup.callback(setattr, weight, "on_gradient", None)


def _accumulate(controller: Controller, _stock: object, weight: Weight, grad: Tensor) -> Tensor | None:
    """Accumulate this gradient now, and return None, unless somebody is to see the sum of all."""
    param = weight.param
    is_in_pass = controller.is_driven and autograd.current_pass() is not None and not torch.is_grad_enabled()
    has_only_the_layers_hook = len(param._backward_hooks or ()) == 1
    if weight.whole() is not None or not (
        is_in_pass and has_only_the_layers_hook and autograd.accumulates_into(param)
    ):
        return grad
    with torch.enable_grad(), overridden(weight, on_gradient=None):
        torch.autograd.backward(stand_in(param), grad)
    return None
