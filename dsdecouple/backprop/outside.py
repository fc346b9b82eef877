"""Gradients of tensors that no engine trains, which must not keep the engines' scaling."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dsdecouple.backend.params import assign_grad


class OutsideGradients:
    """Sets each tensor's `.grad` aside for a backward, and then adds the new gradient, rescaled.

    It holds the tensors weakly. Inside a reentrant checkpoint, the stand-ins for the checkpoint's
    inputs look like any other leaf and need their gradient as it comes, but they are gone by the end.
    """

    def __init__(self) -> None:
        self._earlier = WeakIdKeyDictionary()

    def watch(self, tensor: Tensor, factor: float | None) -> None:
        """With no factor, the tensor is to get nothing."""
        if factor != 1.0 and tensor not in self._earlier:
            if not tensor.is_leaf:
                tensor.retain_grad()
            self._earlier[tensor] = (tensor.grad, factor)
            tensor.grad = None

    @torch.no_grad()
    def settle(self) -> None:
        for tensor, (earlier, factor) in list(self._earlier.items()):
            grad = earlier
            if tensor.grad is not None and factor is not None:
                # Not in place: autograd may have handed the same tensor to another leaf.
                grad = tensor.grad * factor
                grad = grad if earlier is None else earlier.add_(grad)
            assign_grad(tensor, grad)
