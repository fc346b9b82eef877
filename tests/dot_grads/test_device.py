"""The collectives, host syncs and memory that uses of `.grad` take, on the simulated device."""

import pytest
import torch
from torch import nn

from tests.harness import models
from tests.harness.parity import make_engine, stock
from tests.harness.setups import device
from tests.harness.simulated import counting
from tests.simulated.test_counts import WITHOUT_TIMER
from tests.weights.test_costs import TENSOR, WIDTH, DeviceMemory

pytestmark = pytest.mark.simulated


def engine_with(layers, setup):
    def model():
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))

    return make_engine(setup, model=model, optimizer=models.plain_sgd, timers=WITHOUT_TIMER)


def backward(engine):
    x = torch.ones(2, WIDTH, device=device(), dtype=next(engine.parameters()).dtype)
    engine.backward(engine(x).float().square().mean())


def with_gradient(layers, setup):
    engine = engine_with(layers, setup)
    engine.start_phases()
    backward(engine)
    engine.step()
    backward(engine)
    return engine


def read(param):
    param.grad.abs().max()


def assign(param):
    param.grad = param.grad.flip(0)


@pytest.mark.parametrize("setup", ["z2", "z3"])
@pytest.mark.parametrize("work", [read, assign])
def test_ten_times_the_tensors_take_no_more_memory(work, setup):
    for layers in (4, 40):
        engine = with_gradient(layers, setup)
        with DeviceMemory() as memory:
            for param in engine.parameters():
                work(param)
        assert memory.peak <= 6 * TENSOR, layers  # Gloo's threads let go of a buffer when they get to it.
        engine.destroy()


@pytest.mark.parametrize("setup", ["z2-bf16", "z3"])
def test_a_norm_and_a_sum_gather_nothing(setup):
    engine = with_gradient(4, setup)
    grads = [param.grad for param in engine.parameters()]
    with DeviceMemory() as memory:
        totals = [[grad.norm(), grad.data.norm(1), grad.sum(), grad.mean()] for grad in grads]
        totals += [torch._foreach_norm(grads), nn.utils.get_total_norm(grads)]
    assert memory.peak <= (0 if setup == "z3" else 2 * TENSOR)  # An exact norm widens the shard.


@pytest.mark.parametrize("setup", ["z1", "z2-bf16", "z3", "z3-bf16"])
def test_shapes_and_elementwise_edits_take_no_collective_and_no_sync(setup):
    engine = with_gradient(3, setup)
    mask = torch.ones(WIDTH, WIDTH, device=device())
    with counting() as counts, torch.no_grad():
        grads = [param.grad for param in engine.parameters() if param.grad is not None]
        assert [grad.shape for grad in grads] == [(WIDTH, WIDTH)] * 3
        torch._foreach_mul_(grads, 0.5)
        for param in engine.parameters():
            param.grad *= mask
            param.grad.add_(param, alpha=0.1).clamp_(-1, 1)[:3] = 0
        for param in engine.parameters():
            param.grad = None
    assert (counts.collectives, counts.syncs) == (0, 0), counts


@pytest.mark.parametrize("setup", ["z0-fp16", "z2-bf16", "z3-bf16"])
def test_a_backward_that_nobody_looks_at_takes_no_more_collectives_or_syncs_than_stocks(setup):
    def counts_of(engine):
        for _ in range(3):
            with counting() as counts:
                backward(engine)
            engine.step()
        return counts

    with stock():
        stocks = counts_of(engine_with(4, setup))
    engine = engine_with(4, setup)
    engine.start_phases()
    ours = counts_of(engine)
    assert ours.syncs <= stocks.syncs, ours.where("syncs")
    assert ours.collectives <= stocks.collectives, ours.where("collectives")
