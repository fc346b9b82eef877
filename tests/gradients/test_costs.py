"""What reading and editing costs: collectives, and whether anything as large as a gradient is made."""

import math

import pytest
import torch
from torch import nn

from dsdecouple.gradients import norms as two_norms
from tests.harness import models
from tests.harness.parity import assert_close, backward_on, batch, check, make_engine, update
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
    assert two_norms.two_norms([shard])[0].item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_tensors_that_share_a_pass_keep_their_own_norms(dtype):
    sizes = [5000, 3, 8192, 2**19, 2**19 + 1, 4097, 3 * 2**19 + 1024, 6000, 6144]
    tensors = [(at + 1) * torch.randn(size, device=device()).to(dtype) for at, size in enumerate(sizes)]
    tensors += [tensors[2].view(64, 128).t(), tensors[3][::2]]
    tensors[5][-1], tensors[7][0] = math.inf, math.nan
    expected = [tensor.double().norm().item() for tensor in tensors]
    actual = [norm.item() for norm in two_norms.two_norms(tensors)]
    assert actual == pytest.approx(expected, rel=1e-6, nan_ok=True)


@pytest.mark.ranks(1)
def test_the_norm_of_an_offloaded_shard_ignores_the_default_device():
    shard = torch.ones(10_000, dtype=torch.bfloat16, device="cpu")
    with torch.device("meta"):
        [norm] = two_norms.two_norms([shard])
    assert norm.item() == pytest.approx(100, rel=1e-6)


def wide():
    return nn.Sequential(nn.Linear(5, 1500), nn.Tanh(), nn.Linear(1500, 1501), nn.Linear(1501, 1))


def backward_through_wide(engine, number):
    x = batch(engine, number).to(next(engine.parameters()).dtype)
    engine.backward((engine(x).float() - 1).square().mean())


@pytest.mark.skipif(torch.accelerator.is_available(), reason="only gloo's all-gather makes a copy")
@pytest.mark.parametrize(
    ("world", "setup"), [(2, "z2"), (3, "z1"), (2, "z2-offload"), (2, "z1-bf16-accum32")]
)
def test_large_weights_are_exchanged_in_place(world, setup):
    def loop(engine):
        for number in range(2):
            backward_through_wide(engine, number)
            with Traffic() as traffic:
                update(engine)
            assert not any("gather" in name for name, _ in traffic.collectives)

    check(loop, setup, model=wide, optimizer=models.plain_sgd, zero={"reduce_bucket_size": 10**7})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["z0", "z0-bf16", "z0-fp16"])
def test_an_update_on_stage_0_sees_edits_that_came_after_the_clip(setup):
    engine = make_engine(setup, model=wide, optimizer=models.plain_sgd)
    weight = engine.module[2].weight

    for number, edit in enumerate([None, "data", "numpy"]):
        backward_through_wide(engine, number)
        engine.accumulation_boundary()
        if edit == "numpy":
            engine.unscale_grads_()
        alias = weight.grad.data
        if edit == "numpy" and alias.is_cpu:
            alias = torch.from_numpy(alias.view(torch.uint8).numpy()).view(alias.dtype)
        before = engine.clip_grad_norm_(0.1)
        if edit:
            alias.mul_(64 if edit == "data" else math.nan)
        expected = (
            torch.cat([engine.get_grad(param).flatten() for param in engine.parameters()]).double().norm()
        )
        assert engine.optimizer_step() == bool(expected.isfinite())
        assert_close(engine.get_global_grad_norm(), expected if edit else before, 1e-3)
        engine.zero_grad()


@pytest.mark.ranks(2)
def test_no_norm_on_stage_0_is_stale_after_another_engine_or_another_tensor():
    module = models.seeded(wide).to(device())
    first, second = (make_engine("z0", model=lambda: module, optimizer=models.plain_sgd) for _ in range(2))
    backward_through_wide(first, 0)
    second.grad_norm()
    first.clip_grad_norm_(0.1)
    assert second.grad_norm().item() == pytest.approx(0.1, rel=1e-4)
    first.scale_grads_(0.5)
    second.optimizer_step()
    assert second.get_global_grad_norm() == pytest.approx(0.05, rel=1e-4)

    first.grad_norm()
    module[2].bias.grad.data = module[3].weight.grad.data.view(-1)
    expected = torch.cat([param.grad.flatten() for param in module.parameters()]).double().norm().item()
    first.optimizer_step()
    assert first.get_global_grad_norm() == pytest.approx(expected, rel=1e-5)
