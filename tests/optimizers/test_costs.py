"""What an optimizer that needs whole tensors costs in memory and collectives."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from dsdecouple.optimizers import owners
from tests.harness.parity import make_engine
from tests.harness.traffic import Traffic

WIDTH = 16


def engine_with(setup, layers):
    def model():
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))

    return make_engine(setup, model, lambda model: torch.optim.Muon(model.parameters()))


def traffic_of_update(engine):
    engine.backward(engine(torch.ones(2, WIDTH, device=engine.device)).sum())
    engine.accumulation_boundary()
    with Traffic() as traffic:
        assert engine.optimizer_step()
    return traffic


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_collectives_follow_buckets_and_not_tensors(setup):
    few, many = (len(traffic_of_update(engine_with(setup, layers)).collectives) for layers in (4, 40))
    assert few == many
    with mock.patch.object(owners, "_BUCKET", 5 * WIDTH**2):
        assert len(traffic_of_update(engine_with(setup, 40)).collectives) == few + 2 * 3


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_a_rank_holds_its_share_of_the_state_and_does_its_share_of_the_work(setup, world):
    engine = engine_with(setup, 12)
    with mock.patch.object(owners, "_BUCKET", WIDTH**2):
        traffic = traffic_of_update(engine)
    held = sum(state["momentum_buffer"].numel() for state in engine.basic_optimizer.state.values())
    assert held == 12 * WIDTH**2 // dist.get_world_size()
    assert traffic.products == 3 * 5 * 12 // world  # Five iterations of three products, for each matrix.
    if setup == "z3":
        assert traffic.largest_allocation <= 2 * WIDTH**2 + 2 * world  # A bucket's weights and gradients.
