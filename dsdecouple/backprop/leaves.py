"""Makes the backward of a ZeRO-3 leaf module look alike on every rank, whichever branch its forward took.

ZeRO-3 gathers, releases and reduces where the graph leads it. So the outputs are tied to all of the module's
parameters and inputs, by edges that carry no gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import unserializable_hook

from dsdecouple.backend.params import has_partition
from dsdecouple.backend.partitioning import map_tensors
from dsdecouple.backprop import autograd
from dsdecouple.backprop.reentrant import is_zero3_function
from dsdecouple.requirements import uses
from dsdecouple.state import registry

uses("torch", "Tensor._backward_hooks")


def tie_outputs(module: nn.Module, inputs: object, output: object) -> object:
    ends = [*module.parameters(), *filter(torch.is_tensor, tree_leaves(inputs))]
    ends = [tensor for tensor in ends if tensor.requires_grad]
    if not ends:
        return output
    anchor = _Anchor.apply(*ends)  # type: ignore[no-untyped-call]
    floats: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        if _can_be_tied(tensor):
            floats.append(tensor)
        return tensor

    map_tensors(note, output)
    # Any other output without a graph is taken for a statistic, which the program may keep or convert.
    main = min(floats, key=lambda tensor: tensor.dim() == 0, default=None)

    def tie(tensor: Tensor) -> Tensor:
        is_tied = tensor is main or (tensor.requires_grad and _can_be_tied(tensor))
        return _Tie.apply(tensor, anchor) if is_tied else tensor  # type: ignore[no-untyped-call]

    return map_tensors(tie, output)


def _can_be_tied(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not has_partition(tensor)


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
        for following, _ in context.next_functions:
            hooks = getattr(getattr(following, "variable", None), "_backward_hooks", None) or {}
            for key, hook in hooks.items():
                if not hasattr(hook, "__torch_unserializable__"):  # The layer's own has that, and takes None.
                    hooks[key] = unserializable_hook(partial(_unless_none, hook))
        return (None,) * len(context.needs_input_grad)


def _unless_none(hook: Callable[[Tensor], Tensor | None], grad: Tensor | None) -> Tensor | None:
    """Call a gradient hook only if there is a gradient, as PyTorch calls none for an unused parameter."""
    return None if grad is None else hook(grad)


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
    function = getattr(node, "_forward_cls", None)
    is_custom = function is not None if through_all else is_zero3_function(function)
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
        if controller.is_supported:
            controller.store.reduction.mute(is_muted)
