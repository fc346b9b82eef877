"""`loss.backward()`, as the Trainer and Fabric mean it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import wrapt
from torch import Tensor

import dsdecouple
from dsdecouple.errors import UnsupportedError
from dsdecouple.integrations.lightning import replicas
from dsdecouple.integrations.lightning.assembly import assemblies
from dsdecouple.integrations.torch_arguments import AutogradCall, weighted


def backward(
    loss: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
    *,
    scale_wrt_gas: bool = False,
) -> None:
    """It has the arguments of `Tensor.backward`. Lightning or the loop has divided the loss already."""
    if create_graph:
        raise UnsupportedError(
            "A backward with create_graph=True cannot go into DeepSpeed's gradients, which keep no graph. "
            "Use torch.autograd.grad(..., create_graph=True) for the inner gradient."
        )
    for assembly in assemblies():
        for engine in assembly.engines:
            if engine.managed_gradient_accumulation():
                engine.set_gradient_accumulation_boundary(assembly.syncs)
    dsdecouple.backward(
        weighted(loss, gradient), inputs=inputs, retain_graph=bool(retain_graph), scale_wrt_gas=scale_wrt_gas
    )
    replicas.average_unowned_gradients()


@contextmanager
def taking_over_torch() -> Iterator[None]:
    """Within this, the backward that a user's hook starts through torch goes through the engines."""
    running = False

    def wrapper(stock: Any, _instance: None, args: Any, kwargs: Any) -> None:
        nonlocal running
        if running:
            stock(*args, **kwargs)
            return
        running = True
        try:
            backward(*AutogradCall(*args, **kwargs).as_tensor_backward())
        finally:
            running = False

    with wrapt.scoped_function_wrapper(torch.autograd, "backward", wrapper):
        yield
