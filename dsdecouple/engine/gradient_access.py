"""Maps the user's parameters to the ledger's indices, and reads and writes whole gradients."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from dsdecouple import arguments
from dsdecouple.arguments import Tensors
from dsdecouple.backend.params import assign_grad, check_gradient, native_grads, set_grad_dtype
from dsdecouple.devices.transfers import upload
from dsdecouple.requirements import uses
from dsdecouple.state.controller import Controller

uses("torch", "Tensor._version")


def parameters(controller: Controller, params: Tensors | None, name: str = "params") -> list[Tensor]:
    """Parameters of this engine's model, trained or not. None stands for all."""
    if params is None:
        return list(controller.engine.module.parameters())
    listed = [tensor for tensor, _ in arguments.tensors(name, params)]
    if not listed:
        raise ValueError(f"{name} is empty. If it is a generator, it may have been used up already.")
    for tensor in listed:
        if id(tensor) not in controller.trained and tensor not in controller.engine.param_names:
            raise ValueError(
                f"{name} has a tensor that is not a parameter of this engine's model. "
                "dsdecouple.engine_of(param) gives the engine that trains a parameter."
            )
    return listed


def select(controller: Controller, params: Tensors | None) -> set[int] | None:
    """The indices of the trained parameters among `params`, or None for all of them."""
    if params is None:
        return None
    index_of = controller.store.index_of
    indices = {index_of[id(tensor)] for tensor in parameters(controller, params) if id(tensor) in index_of}
    return None if len(indices) == len(index_of) else indices


def index_of(controller: Controller, param: object) -> int | None:
    if not isinstance(param, Tensor):
        raise TypeError(f"param must be a parameter, not {type(param).__name__}.")
    parameters(controller, param, "param")
    return controller.store.index_of.get(id(param))


def as_tensor(controller: Controller, norms: float | list[float]) -> Tensor:
    return upload(norms, torch.float32, controller.engine.device)


def set_grad(controller: Controller, param: Tensor, value: Tensor | None) -> None:
    index = index_of(controller, param)
    if index is None:
        raise ValueError(f"param is {controller.name_of(param)}, which this engine does not train.")
    if value is not None:
        check_gradient("value", value, param)
    controller.dot_grads.await_reads(completes=False)
    if value is None:
        controller.ledger.drop([index])
    else:
        controller.ledger.assign({index: value})
    controller.gradient_edited(is_assigned=True)


@contextmanager
def gathered_grads(controller: Controller, params: Tensors | None) -> Iterator[None]:
    listed = parameters(controller, params)
    selection = select(controller, listed)
    indices = range(len(controller.store.params)) if selection is None else sorted(selection)
    chosen = {index: controller.store.params[index] for index in indices}
    gathered = controller.ledger.gather(indices)
    versions = {index: grad._version for index, grad in gathered.items()}

    with ExitStack() as stack:
        stack.enter_context(controller.weight_edits.tracking_edits_of(indices))
        stack.enter_context(controller.weight_edits.holding(listed))
        for index, param in chosen.items():
            stack.enter_context(_with_fp32_grad(param, gathered.get(index)))
        with controller.in_gathered_grads():
            yield
            edited = {index: param.grad for index, param in chosen.items() if param.grad is not None}
            for index, grad in edited.items():
                check_gradient(f"The .grad of {controller.name_of(chosen[index])}", grad, chosen[index])

    if dropped := gathered.keys() - edited.keys():
        controller.ledger.drop(dropped)
    controller.ledger.assign(edited)
    kept = [
        key for key, grad in edited.items() if grad is gathered.get(key) and grad._version == versions[key]
    ]
    if dropped or len(kept) < len(edited):
        controller.gradient_edited()


@contextmanager
def _with_fp32_grad(param: Tensor, grad: Tensor | None) -> Iterator[None]:
    own_dtype = param.grad_dtype
    widens = own_dtype != torch.float32
    with native_grads:
        own_grad, param.grad = param.grad, None
        if widens:
            set_grad_dtype(param, torch.float32)
        param.grad = grad
    try:
        yield
    finally:
        assign_grad(param, None)
        if widens:
            param.grad_dtype = own_dtype
        assign_grad(param, own_grad)
