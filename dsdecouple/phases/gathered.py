"""`engine.gathered_grads()`: for a while, parameters and `.grad` are as they are in PyTorch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

from dsdecouple import arguments
from dsdecouple.arguments import Tensors
from dsdecouple.gradients.shards import assign_grad
from dsdecouple.phases.gradient_methods import check_gradient
from dsdecouple.phases.phases import ready


@contextmanager
def gathered_grads(self: DeepSpeedEngine, params: Tensors | None = None) -> Iterator[None]:
    """Inside, each parameter is whole and its `.grad` is whole and fp32, on every rank.

    Edits to `.grad` are written back on a clean exit. Every rank must make the same ones.
    """
    state = ready(self, "gathered_grads()")
    listed = arguments.parameters(state, params)
    selection = arguments.selection(state, listed)
    indices = range(len(state.store.params)) if selection is None else sorted(selection)
    chosen = {index: state.store.params[index] for index in indices}
    lent = state.ledger.gather(indices)
    versions = {index: grad._version for index, grad in lent.items()}
    was_clipped = state.window.clipped

    with ExitStack() as stack:
        stack.enter_context(state.weight_edits.keeping_those_to(indices))
        if state.partitioning is not None:
            stack.enter_context(state.partitioning.holding(listed))
        for index, param in chosen.items():
            stack.enter_context(_lending(param, lent.get(index)))
        state.in_gathered_grads = True
        try:
            yield
            edited = {index: param.grad for index, param in chosen.items() if param.grad is not None}
            for index, grad in edited.items():
                check_gradient(f"The .grad of {state.name_of(chosen[index])}", grad, chosen[index])
        except BaseException:
            state.window.clipped = was_clipped
            raise
        finally:
            state.in_gathered_grads = False

    dropped = lent.keys() - edited.keys()
    if dropped:
        state.ledger.drop(dropped)
    state.ledger.assign(edited)
    state.window.decoupled |= bool(dropped) or any(
        grad is not lent.get(index) or grad._version != versions[index] for index, grad in edited.items()
    )


@contextmanager
def _lending(param: Tensor, grad: Tensor | None) -> Iterator[None]:
    own_grad, own_dtype = param.grad, param.grad_dtype
    widens = own_dtype != torch.float32
    param.grad = None
    if widens:
        param.grad_dtype = torch.float32
    try:
        param.grad = grad
        yield
    finally:
        param.grad = None
        if widens:
            param.grad_dtype = own_dtype
        assign_grad(param, own_grad)
