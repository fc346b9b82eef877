"""What a frozen parameter and a new layout cost."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.loading import watching_host
from dsdecouple.engine import relayout
from dsdecouple.gradients import gathering
from tests.changes import loops
from tests.checkpoints.test_other_ranks import deep
from tests.harness import models
from tests.harness.parity import make_engine
from tests.harness.setups import device
from tests.harness.traffic import Traffic

pytestmark = pytest.mark.ranks(2)
WEIGHT = 64 * 64


def half_frozen():
    model = deep()
    model[:20].requires_grad_(False)
    return model


def iterate(engine):
    engine.backward(engine(torch.ones(64, device=device())).sum())
    engine.step()


def driven(setup):
    engine = make_engine(setup, half_frozen, models.adamw)
    engine.start_phases()
    iterate(engine)
    return engine


def moments(engine):
    states = dict.values(engine.basic_optimizer.state)
    return sum(state["exp_avg"].numel() for state in states)


@pytest.mark.parametrize("setup", ["z1", "z2", "z3"])
def test_a_frozen_parameter_has_no_moments_until_it_trains(setup):
    engine = driven(setup)
    assert moments(engine) == 20 * WEIGHT / dist.get_world_size()
    engine.module.requires_grad_(True)
    iterate(engine)
    assert moments(engine) == 40 * WEIGHT / dist.get_world_size()


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_the_traffic_and_the_host_memory_of_a_new_layout(setup):
    with watching_host() as peak_of, mock.patch.object(gathering, "GATHER_BUCKET", WEIGHT):
        engine = driven(setup)
        engine.module.requires_grad_(True)
        with Traffic() as traffic:
            peak = peak_of(engine.grad_norm)
        iterate(engine)
        assert peak <= peak_of(lambda: iterate(engine)) + 4 * 4 * WEIGHT
    assert traffic.bytes <= 4 * (3 * 20 + 1) * WEIGHT  # The weights and two moments.


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_a_deleted_module_that_the_optimizer_still_has_costs_one_layout(setup, tmp_path):
    engine = make_engine(setup, optimizer=loops.trained_only)
    loops.adding_a_module(engine)
    with mock.patch.object(relayout, "lay_out", wraps=relayout.lay_out) as lay_out:
        engine.save_checkpoint(tmp_path)
        loops.train(engine, range(2))
    assert lay_out.call_count == 1
