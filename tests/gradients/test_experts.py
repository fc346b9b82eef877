"""Mixture of experts, with one expert on each of two ranks."""

import math

import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import nn

from tests.harness import models
from tests.harness.parity import assert_close, backward_on, make_engine, make_reference, update, weights_of
from tests.harness.setups import tolerance_of

pytestmark = pytest.mark.ranks(2)


class Dense(nn.Module):
    """Top-2 routing over two experts sends every token to both, which plain PyTorch can say."""

    def __init__(self):
        super().__init__()
        self.first, self.gate = nn.Linear(5, 7), nn.Linear(7, 2, bias=False)
        self.experts = nn.ModuleList([nn.Linear(7, 7), nn.Linear(7, 7)])
        self.last = nn.Linear(7, 1)

    def forward(self, x):
        x = self.first(x).tanh()
        shares = self.gate(x).softmax(1)
        return self.last(sum(shares[:, [n]] * expert(x) for n, expert in enumerate(self.experts)).tanh())


class Sparse(nn.Module):
    def __init__(self, ep_size):
        super().__init__()
        dense = models.seeded(Dense)
        self.first, self.last = dense.first, dense.last
        self.moe = MoE(
            7, dense.experts[0], 2, ep_size, k=2, drop_tokens=False, top2_2nd_expert_sampling=False
        )
        self.moe.deepspeed_moe.gate.wg.load_state_dict(dense.gate.state_dict())
        self.names = {"moe.deepspeed_moe.gate.wg": "gate", "first": "first", "last": "last"}
        for local, expert in enumerate(self.moe.deepspeed_moe.experts.deepspeed_experts):
            number = dist.get_rank() if ep_size == 2 else local
            expert.load_state_dict(dense.experts[number].state_dict())
            self.names[f"moe.deepspeed_moe.experts.deepspeed_experts.{local}"] = f"experts.{number}"

    def forward(self, x):
        x = self.first(x.to(self.first.weight.dtype)).tanh()
        return self.last(self.moe(x)[0].tanh()).float()

    def dense_name(self, name):
        module, _, kind = name.rpartition(".")
        return f"{self.names[module]}.{kind}"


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
