"""Branches in a model whose backward has collectives of its own, on the path of every rank."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import nn
from torch.distributed import all_reduce

from tests.branches import routes
from tests.harness import models
from tests.harness.parity import assert_close, make_engine
from tests.harness.traffic import Traffic

BATCHES = {
    "at once": [["a", ""], ["", "vb"], *routes.APART],
    "later": [["vab"], ["vab"], ["a", "b"], ["", "ab"], ["vab", ""], ["b", "v"]],
    "new branches": [[""], [""], ["ab", ""], ["", "vb"], ["ba", "a"]],
}


class Mean(torch.autograd.Function):
    """As in SyncBatchNorm."""

    @staticmethod
    def forward(_context, x):
        all_reduce(total := x.clone())
        return total / dist.get_world_size()

    backward = forward


def centred(x):
    return x - Mean.apply(x.mean(0)) / 2


class Mixing(nn.Module):
    """It has optional layers before, between and after two collectives. A `!` adds a third."""

    def __init__(self, mix, reentrant=None):
        super().__init__()
        self.vision, self.first = nn.Linear(5, 5), nn.Linear(5, 8)
        self.moe = MoE(8, nn.Linear(8, 8), 2, 2, use_rts=False, min_capacity=2) if mix == "moe" else None
        self.a, self.b, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)
        self.run = routes.runner(reentrant)

    def block(self, x, route):
        x = centred(x) if self.moe is None else x + self.moe(x)[0]
        return centred(x + self.a(x).tanh() if "a" in route else x).tanh()

    def forward(self, x, route):
        x = self.first(x + self.vision(x) if "v" in route else x).tanh()
        x = self.run(partial(self.block, route=route), x)
        x = centred(x) if "!" in route else x
        return self.last(x + self.b(x).tanh() if "b" in route else x)


def sgd(model):
    groups = split_params_into_different_moe_groups_for_optimizer(
        {"params": [*model.parameters()], "name": "all"}
    )
    return torch.optim.SGD(groups, lr=0.05, momentum=0.8)


def changes(setup, batches, model, bucket=40):
    """ZeRO-0 reduces after the backward, and is compared with PyTorch elsewhere."""
    engine = make_engine(setup, model, sgd, zero={"reduce_bucket_size": bucket})
    start = [param.detach().clone() for param in engine.module.parameters()]
    routes.train(engine, batches)
    return torch.cat(
        [(now - then).flatten() for now, then in zip(engine.module.parameters(), start, strict=True)]
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("batches", BATCHES)
@pytest.mark.parametrize("bucket", [40, 100_000])
@pytest.mark.parametrize(
    ("setup", "mix", "reentrant"),
    [("z2", "mean", None), ("z1-overlap", "mean", True), ("z2", "mean", False), ("z2", "moe", None)],
)
def test_they_do_not_meet_a_reduction(setup, mix, reentrant, bucket, batches):
    run = partial(changes, batches=BATCHES[batches], model=partial(Mixing, mix, reentrant), bucket=bucket)
    assert_close(run(setup), run("z0"), 1e-5)


@pytest.mark.ranks(3)
def test_their_number_may_change():
    batches = [["!ab"], ["a", "b", ""], ["!", "!ab"], ["!vb", "!a"], ["b", ""], ["!a", "!b"], ["v", "ab"]]
    run = partial(changes, batches=batches, model=partial(Mixing, "mean"))
    assert_close(run("z2"), run("z0"), 1e-5)


@pytest.mark.ranks(2)
def test_without_branches_they_cost_no_further_collective():
    def count(has_phases):
        engine = make_engine("z2", partial(Mixing, "mean"), models.plain_sgd)
        if has_phases:
            engine.start_phases()
        for number in range(2):
            loss = routes.loss_on(engine, number, ["vab"])
            with Traffic() as traffic:
                engine.backward(loss)
            engine.step()
        return len(traffic.collectives)

    assert count(has_phases=True) == count(has_phases=False)
