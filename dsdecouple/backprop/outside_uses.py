"""The gradient of a ZeRO-3 weight that a loss uses outside its module, as a penalty does.

Autograd would keep each such gradient whole until the module's own arrives: for a penalty on all weights, a
whole model. So it is summed over the ranks at once. Each keeps its shard of the sum, and adds that to its
part of the module's gradient, which comes to the same once ZeRO has summed those.
"""

from functools import partial

import torch
from torch import Tensor

from dsdecouple.backprop import autograd
from dsdecouple.overrides import while_alive
from dsdecouple.state.controller import Controller
from dsdecouple.weights.partitioned import Weight


def watch(controller: Controller) -> None:
    for weight in controller.weight_edits.partitioned:
        if id(weight.param) in controller.trained:
            weight.on_gradient = partial(while_alive(controller, _keep_shard), lambda _, grad: grad, weight)
            controller.cleanup.callback(setattr, weight, "on_gradient", None)


def _keep_shard(controller: Controller, _stock: object, weight: Weight, grad: Tensor) -> Tensor:
    param = weight.param
    is_only_the_engines = len(param._backward_hooks or ()) == 1 and autograd.accumulates_into(param)
    if not is_only_the_engines or not controller.is_supported or torch.is_grad_enabled():
        return grad
    if weight.whole() is not None or grad.is_sparse or (shard := weight.sum_over_ranks(grad)) is None:
        return grad
    controller.tasks.keep_shard(autograd.current_task(), param, shard)
    return grad.new_zeros(()).expand_as(grad)


def with_kept_shard(controller: Controller, param: Tensor, grad: Tensor | None) -> Tensor | None:
    """The gradient that has arrived, with what was kept for it."""
    shard = controller.tasks.take_shard(autograd.current_task(), param)
    if shard is None or grad is None:
        return grad
    total, span = grad.clone(memory_format=torch.contiguous_format), Weight.of(param).span
    total.view(-1)[span.start : span.stop].add_(shard[: len(span)])
    return total
