"""How often an update makes the host wait, and how many operations it gives the device."""

import pytest
import torch
from torch import nn

from tests.harness.parity import make_engine, stock, update
from tests.harness.setups import device
from tests.harness.simulated import counting

pytestmark = pytest.mark.simulated

WITHOUT_TIMER = {"throughput": {"enabled": False}}  # It waits for the device at each step.


def engine_with(tensors, setup, width=16, **options):
    """Half of the tensors are matrices, and on ZeRO-3 the other half is persistent."""

    def model():
        pairs = (
            (nn.Linear(width, width, bias=False), nn.LayerNorm(width, bias=False))
            for _ in range(tensors // 2)
        )
        return nn.Sequential(*(layer for pair in pairs for layer in pair))

    zero = {
        "reduce_bucket_size": 10**7,
        "stage3_prefetch_bucket_size": 10**7,
        "stage3_param_persistence_threshold": width,
    }
    return make_engine(
        setup,
        model=model,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=1e-4, foreach=True),
        zero=zero,
        timers=WITHOUT_TIMER,
        **options,
    )


def counts_of(work, engine):
    """In the second iteration, since the first sets things up."""
    first = engine.module[1]
    x = torch.randn(2, *first.normalized_shape).to(device(), first.weight.dtype)
    for _ in range(2):
        engine.backward(engine(x).float().pow(3).mean())
        with counting() as counts:
            work(engine)
    engine.destroy()
    return counts


def phases(engine):
    _, applied = update(engine, 1e-3)
    assert applied


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-bf16"])
def test_two_hundred_tensors_take_two_syncs_and_half_of_stocks_operations(setup):
    with stock():
        stocks = counts_of(lambda engine: engine.step(), engine_with(200, setup, gradient_clipping=1e-3))
    ours = counts_of(phases, engine_with(200, setup))
    assert ours.syncs <= 2, ours.where("syncs")
    assert ours.operations <= stocks.operations / 2, f"{stocks}, and\n{ours.where('operations')}"


@pytest.mark.parametrize("setup", ["z0", "z1", "z2-fp16", "z1-bf16-accum32", "z3", "z3-bf16", "z3-fp16"])
def test_more_tensors_take_no_more_of_anything(setup):
    """The matrices are large enough for their checksums to be sums, and not copies."""
    few, many = (counts_of(phases, engine_with(tensors, setup, width=256)) for tensors in (4, 12))
    assert many.syncs <= 2, many.where("syncs")
    assert many.operations <= few.operations, many.where("operations")
    assert many.collectives <= few.collectives, many.where("collectives")


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-bf16"])
def test_a_micro_batch_ends_without_a_sync_or_an_operation(setup):
    counts = counts_of(lambda engine: engine.accumulation_boundary(), engine_with(4, setup, gas=3))
    assert (counts.syncs, counts.operations, counts.collectives) == (0, 0, 0), counts
