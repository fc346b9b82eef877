"""Turns the arguments of torch's backward functions into the one loss that the layer takes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class AutogradCall(NamedTuple):
    """The arguments of `torch.autograd.backward`."""

    tensors: Any
    grad_tensors: Any = None
    retain_graph: bool | None = None
    create_graph: bool = False
    grad_variables: Any = None
    inputs: Any = None

    @property
    def roots(self) -> list[Any]:
        return _listed(self.tensors)

    def as_tensor_backward(self) -> tuple[Tensor, None, bool | None, bool, Any]:
        """The loss, and the arguments of `Tensor.backward` that do the same."""
        given = self.grad_variables if self.grad_tensors is None else self.grad_tensors
        gradients = [None] * len(self.roots) if given is None else _listed(given)
        first, *others = (weighted(*pair) for pair in zip(self.roots, gradients, strict=True))
        with torch.enable_grad():
            return sum(others, first), None, self.retain_graph, self.create_graph, self.inputs


def weighted(loss: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        return loss
    if gradient.shape != loss.shape:
        raise ValueError(f"gradient has the shape {tuple(gradient.shape)}, and the loss {tuple(loss.shape)}.")
    with torch.enable_grad():
        return (loss * gradient.detach()).sum()


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]
