"""Makes the backward of a ZeRO-3 leaf module look alike on every rank, whichever branch its forward took.

ZeRO-3 gathers, releases and reduces where the graph leads it. So the outputs are tied to all of the module's
parameters and inputs, by edges that carry no gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves

from dsdecouple.backend.params import has_partition
from dsdecouple.backend.partitioning import is_zero3_function, map_tensors
from dsdecouple.backprop import autograd
from dsdecouple.state import registry


def tie_outputs(module: nn.Module, inputs: object, output: object) -> object:
    ends = [*module.parameters(), *filter(torch.is_tensor, tree_leaves(inputs))]
    ends = [tensor for tensor in ends if tensor.requires_grad]
    if not ends:
        return output
    anchor, is_first = _Anchor.apply(*ends), True  # type: ignore[no-untyped-call]

    def tie(tensor: Tensor) -> Tensor:
        nonlocal is_first
        if not tensor.is_floating_point() or has_partition(tensor):
            return tensor
        # A further output without a graph is taken for a statistic, which the program may keep or convert.
        is_tied, is_first = is_first or tensor.requires_grad, False
        return _Tie.apply(tensor, anchor) if is_tied else tensor  # type: ignore[no-untyped-call]

    return map_tensors(tie, output)


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(*ends: Tensor) -> Tensor:
        return ends[0].new_empty(0)

    @staticmethod
    def setup_context(context: Any, _inputs: object, _output: object) -> None:
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *_grads: object) -> tuple[None, ...]:
        pass_no_gradient_on(context, through_all=True)
        return (None,) * len(context.needs_input_grad)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(tensor: Tensor, _anchor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, Tensor], _output: object) -> None:
        context.set_materialize_grads(False)
        # A non-reentrant checkpoint recomputes from the first saved tensor that is needed, up to the last.
        context.save_for_backward(inputs[1])

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        _ = context.saved_tensors
        return grads[0], None


def pass_no_gradient_on(node: Any, *, through_all: bool) -> None:
    """Keep custom functions behind this node from turning no gradient into zeros, which would count as one.

    Only ZeRO-3's own, unless PyTorch's backward would not have come this way at all.
    """
    for following, _ in node.next_functions:
        key = f"dsdecouple.passes_on.{through_all}"
        if following is not None and following.next_functions and key not in following.metadata:
            following.metadata[key] = True
            _watch(following, through_all=through_all)


def _watch(node: Node, *, through_all: bool) -> None:
    is_custom = hasattr(node, "_forward_cls") if through_all else is_zero3_function(node)
    has_nothing = False

    def before(grads: Sequence[Tensor | None]) -> None:
        nonlocal has_nothing
        has_nothing = all(grad is None for grad in grads)
        if has_nothing:
            pass_no_gradient_on(autograd.current_node(), through_all=through_all)
            _mute(is_custom)  # A reentrant checkpoint gives its zeros to parameters itself.

    def after(grads: Sequence[Tensor | None], _incoming: object) -> tuple[None, ...] | None:
        if not has_nothing:
            return None
        _mute(False)
        return (None,) * len(grads)

    node.register_prehook(before)
    if is_custom:
        node.register_hook(after)


def _mute(is_muted: bool) -> None:
    for controller in registry.controllers():
        if controller.is_driven:
            controller.store.usage.is_muted = is_muted
