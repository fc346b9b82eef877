"""What reading and editing costs: collectives, and whether anything as large as a gradient is made."""

import math

import pytest
import torch
from torch import nn

from dsdecouple.gradients import norms
from tests.harness import models
from tests.harness.parity import backward_on, batch, make_engine
from tests.harness.setups import BASIC, device
from tests.harness.traffic import Traffic

WIDTH = 90


def deep():
    return nn.Sequential(
        nn.Linear(5, WIDTH), nn.Linear(WIDTH, WIDTH), *(nn.LayerNorm(WIDTH) for _ in range(20))
    )


def after_a_backward(setup):
    engine = make_engine(setup, model=deep, optimizer=models.plain_sgd, zero={"reduce_bucket_size": 10_000})
    engine.backward(engine(batch(engine, 0).to(next(engine.parameters()).dtype)).float().sin().mean())
    engine.accumulation_boundary()
    return engine


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", [*BASIC, "z2-fp16", "z2-offload", "z3-offload", "z1-bf16-accum32"])
def test_norms_and_clips_take_one_small_collective_and_build_no_gradient(setup):
    engine = after_a_backward(setup)
    for call, collectives in [
        (engine.grad_norm, 1),
        (engine.grad_norms, 1),
        (lambda: engine.grad_norms(math.inf), 1),
        (lambda: engine.grad_norm(3, params=engine.module[1]), 1),
        (lambda: engine.clip_grad_norm_(1e-3), 1),
        (lambda: engine.clip_grad_value_(1e-5), 0),
        (lambda: engine.scale_grads_(0.5), 0),
    ]:
        with Traffic() as traffic:
            call()
        assert len(traffic.collectives) == collectives
        assert traffic.bytes < 1000
        if not setup.startswith(("z0", "z1-bf16-accum32")):  # These hold it whole anyway.
            assert traffic.largest_result < WIDTH * WIDTH


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["z1", "z2-bf16", "z2-fp16", "z3-bf16", "z3-fp16-subgroups", "z2-offload"])
def test_a_clip_and_an_update_share_one_reduction(setup):
    engine = make_engine(setup)
    backward_on(engine, 0)
    with Traffic() as traffic:
        engine.accumulation_boundary()
        engine.clip_grad_norm_(0.1)
        assert engine.optimizer_step()
        engine.zero_grad()
    assert len(traffic.reductions) == 1


@pytest.mark.ranks(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_norm_of_a_hundred_million_elements(dtype):
    # Equal elements are the worst case: every rounding goes the same way.
    shard = torch.full((10**8 + 17,), 0.1, dtype=dtype, device=device())
    expected = shard[0].item() * math.sqrt(shard.numel())
    assert norms._two_norms([shard])[0].item() == pytest.approx(expected, rel=1e-5)
