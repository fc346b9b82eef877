"""Mixture of experts, with one expert on each of two ranks."""

import math

import pytest
import torch
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

from tests.harness.experts import Dense, Sparse
from tests.harness.parity import assert_close, backward_on, make_engine, make_reference, update, weights_of
from tests.harness.setups import tolerance_of

pytestmark = pytest.mark.ranks(2)


def sgd(model):
    groups = split_params_into_different_moe_groups_for_optimizer(
        {"params": list(model.parameters()), "name": "all"}
    )
    return torch.optim.SGD(groups, lr=0.05, momentum=0.8, weight_decay=0.01)


def loop(engine):
    seen = []
    for number in range(6):
        backward_on(engine, number)
        if number in (0, 3):
            seen += [engine.grad_norm(), engine.grad_norm(math.inf)]
            engine.scale_grads_(0.5)
            backward_on(engine, 10 + number)
        seen.append(update(engine, 0.5))
    backward_on(engine, 6)
    return seen


@pytest.mark.parametrize(
    ("setup", "ep_size"),
    [
        *((setup, 2) for setup in ("z0", "z0-bf16", "z1", "z1-bf16-accum32", "z2", "z2-fp16", "z2-offload")),
        ("z2", 1),
    ],
)
def test_experts(setup, ep_size):
    tolerance = tolerance_of(setup)
    reference = make_reference(setup, model=Dense, optimizer=sgd, gas=2)
    engine = make_engine(setup, model=lambda: Sparse(ep_size), optimizer=sgd, gas=2)
    start, rename = weights_of(reference), engine.module.dense_name
    assert_close(loop(engine), loop(reference), tolerance)

    expected, dense = weights_of(reference), dict(reference.module.named_parameters())
    changes = {rename(name): weight - start[rename(name)] for name, weight in weights_of(engine).items()}
    assert_close(changes, {name: expected[name] - start[name] for name in changes}, tolerance)
    grads = {rename(name): engine.get_grad(param) for name, param in engine.module.named_parameters()}
    assert_close(grads, {name: dense[name].grad for name in grads}, tolerance)
    # One name stands for an expert on each rank, and its norm is that of all of them.
    assert_close(torch.stack(list(engine.grad_norms().values())).norm(), reference.grad_norm(), tolerance)
