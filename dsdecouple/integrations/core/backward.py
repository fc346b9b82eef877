"""A backward as torch makes it on DDP: into all that the loss reaches, and divided by nothing."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dsdecouple
from dsdecouple.integrations.core import untrained
from dsdecouple.integrations.core.model import ManagedModel


def backward(
    kind: type[ManagedModel],
    loss: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
    *,
    scale_wrt_gas: bool = False,
) -> None:
    """Backpropagate through the engines, given the arguments of `Tensor.backward`."""
    if create_graph:
        raise kind.refusal(
            "A backward cannot take create_graph=True under DeepSpeed, whose gradients keep no graph. Use "
            "torch.autograd.grad(..., create_graph=True) for the inner gradient."
        )
    inputs = list(inputs.values()) if isinstance(inputs, Mapping) else inputs
    loss = _weighted(loss, gradient)
    if torch.is_tensor(loss) and loss.requires_grad and loss.grad_fn is None:
        loss = loss.clone()  # A loop's stand-in for a batch with nothing to learn from.
    models = kind.alive()
    for model in models:
        model.before_backward()
    with untrained.averaging(models):
        dsdecouple.backward(loss, inputs=inputs, retain_graph=bool(retain_graph), scale_wrt_gas=scale_wrt_gas)


class AutogradCall(NamedTuple):
    """The arguments of `torch.autograd.backward`."""

    tensors: Any
    grad_tensors: Any = None
    retain_graph: bool | None = None
    create_graph: bool = False
    grad_variables: Any = None
    inputs: Any = None
    disallow_implicit_grad_accumulation: bool = False

    @property
    def roots(self) -> list[Any]:
        return _listed(self.tensors)

    def run(self, kind: type[ManagedModel]) -> None:
        if self.disallow_implicit_grad_accumulation:
            raise kind.refusal(
                "A backward cannot take disallow_implicit_grad_accumulation=True under DeepSpeed. Make that "
                "check with torch.autograd.grad()."
            )
        given = self.grad_variables if self.grad_tensors is None else self.grad_tensors
        gradients = [None] * len(self.roots) if given is None else _listed(given)
        first, *others = (_weighted(*pair) for pair in zip(self.roots, gradients, strict=True))
        with torch.enable_grad():
            loss = sum(others, first)
        backward(kind, loss, None, self.retain_graph, self.create_graph, self.inputs)


def _weighted(loss: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        return loss
    if gradient.shape != loss.shape:
        raise ValueError(f"gradient has the shape {tuple(gradient.shape)}, and the loss {tuple(loss.shape)}.")
    with torch.enable_grad():
        return (loss * gradient.detach()).sum()


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]
