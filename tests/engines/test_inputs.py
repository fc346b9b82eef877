"""Where `inputs=` sends gradients, in the graphs that people build."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.utils import safe_get_full_optimizer_state, set_z3_leaf_modules
from torch import nn

import dsdecouple
from tests.engines import loops
from tests.engines.loops import backward_into, generator_loss, pair
from tests.harness import models
from tests.harness.parity import (
    backward_on,
    batch,
    check,
    check_many,
    is_released,
    loss_on,
    make_engine,
    make_reference,
    refused,
    update,
)
from tests.harness.reference import Reference
from tests.harness.setups import STAGES, device

pytestmark = pytest.mark.ranks(2)

MIXED = [
    *((stage, stage) for stage in STAGES),
    ("z3-bf16", "z0"),
    ("z1-fp16", "z3"),
    ("z0-fp16", "z2-fp16-growing"),
]


def averaged(tensor, engine):
    """A tensor outside the engines gets this rank's gradient."""
    grad = tensor.grad.clone()
    if not isinstance(engine, Reference):
        dist.all_reduce(grad)
        grad /= dist.get_world_size()
    return grad


@pytest.mark.parametrize("setups", MIXED, ids="+".join)
@pytest.mark.parametrize("how", ["first", "second", "function", "everything"])
def test_one_loss_into_two_engines_and_a_tensor(how, setups):
    def loop(g, d):
        temperature = torch.tensor(1.5, device=device(), requires_grad=True)
        for number in range(6):
            loss = F.softplus(-d(g(batch(g, number))) * temperature).mean()
            caller = {"first": g, "second": d}.get(how)
            backward_into(loss, [g, d], caller=caller, tensors=[temperature], name_inputs=how != "everything")
            update(g, 0.5)
            update(d, 0.5)
        return averaged(temperature, g)

    check_many(loop, *pair(*setups, g={"gas": 2}, d={"gas": 3}))


@pytest.mark.parametrize("setups", MIXED, ids="+".join)
def test_a_bare_backward_reaches_everything(setups):
    def loop(g, d):
        temperature = torch.tensor(1.5, device=device(), requires_grad=True)
        for number in range(3):
            g.backward(F.softplus(-d.module(g(batch(g, number))) * temperature).mean())
            g.step()
            d.step()
        return averaged(temperature, g)

    check_many(loop, *pair(*setups, gas=1))


@pytest.mark.parametrize("setups", MIXED, ids="+".join)
def test_one_retained_graph_and_a_backward_for_each_engine(setups):
    def loop(g, d):
        for number in range(4):
            score = d(g(batch(g, number)))
            d.backward(F.softplus(score).mean(), retain_graph=True, inputs=d)
            d.backward(score.square().mean(), retain_graph=True, inputs=d.module.parameters())
            g.backward(F.softplus(-score).mean(), inputs=g.module)
            update(g)
            update(d)

    check_many(loop, *pair(*setups, gas=2))


@pytest.mark.parametrize("setup", [*STAGES, "z1-bf16-accum32", "z2-offload"])
def test_calls_straight_to_the_modules(setup):
    def loop(g, d):
        for number in range(4):
            loss = generator_loss(g, d.module, number)
            g.backward(loss, inputs=g)
            d.backward(loops.discriminator_loss(d, g.module(batch(g, 9)), number), inputs=d)
            d.backward(loss_on(d, number, d.module))
            update(g)
            update(d)

    check_many(loop, *pair(setup, gas=2))


@pytest.mark.parametrize("setup", [*STAGES, "z1-bf16-accum32"])
def test_torchs_own_backward_past_the_engine(setup):
    def loop(engine):
        for number in range(4):
            loss_on(engine, number, engine.module).backward()
            if number % 2:
                backward_on(engine, 10 + number)
            update(engine, 0.5)

    check(loop, setup)


@pytest.mark.parametrize("setup", ["z1", "z2", "z3"])
def test_a_gradient_that_stock_divides_twice_is_refused(setup):
    g, d = (make_engine(setup, **options) for setup, options in pair(setup, gas=2))
    generator_loss(g, d, 0).backward()
    with pytest.raises(dsdecouple.PhaseOrderError, match="divided the gradient"):
        g.accumulation_boundary()
    assert d.accumulation_boundary() is False


@pytest.mark.parametrize("setup", STAGES)
@pytest.mark.parametrize("reward_setup", ["z0", "z0-bf16", "z3"])
@pytest.mark.parametrize("with_inputs", [False, True])
def test_a_frozen_reward_engine_in_the_path(with_inputs, reward_setup, setup):
    def loop(g):
        frozen = {"model": lambda: models.Net().requires_grad_(False), "optimizer": None, "seed": 2}
        reward = (make_reference if isinstance(g, Reference) else make_engine)(reward_setup, gas=3, **frozen)
        for number in range(4):
            g.backward(generator_loss(g, reward, number), inputs=g if with_inputs else None)
            update(g)
        assert reward_setup != "z3" or isinstance(g, Reference) or all(map(is_released, reward.parameters()))

    check(loop, setup + "-bf16" * ("bf16" in reward_setup), model=loops.generator, gas=2)


@pytest.mark.parametrize("setup", [*STAGES, "z2-fp16"])
def test_input_tensors_alone(setup):
    def loop(engine):
        x = torch.ones(1, 5, device=device(), requires_grad=True)
        other = torch.ones(1, device=device(), requires_grad=True)
        hidden = x * 2
        engine.backward((engine(hidden) * other).sum(), inputs=[x, hidden])
        assert other.grad is None
        seen = [x.grad, hidden.grad, engine.grad_norm(), engine.optimizer_step()]
        backward_on(engine, 0)
        return [*seen, engine.optimizer_step()]

    check(loop, setup, gas=4)


@pytest.mark.parametrize("setup", ["z1", "z2-bf16", "z2-offload", "z3", "z3-offload"])
def test_what_is_left_out_keeps_its_moments(setup):
    engine = make_engine(setup, optimizer=models.adamw)
    weight = engine.module.first.weight

    def moments():
        return [safe_get_full_optimizer_state(weight, key) for key in ("exp_avg", "exp_avg_sq")]

    backward_on(engine, 0, inputs=engine.module.last)
    engine.step()
    assert not any(moment.any() for moment in moments())
    backward_on(engine, 1)
    engine.step()
    before = moments()
    backward_on(engine, 2, inputs=engine.module.last)
    engine.step()
    assert all(old.any() and torch.equal(old, new) for old, new in zip(before, moments(), strict=True))


@pytest.mark.parametrize("setup", STAGES)
def test_ranks_that_pass_different_subsets(setup):
    def loop(engine):
        backward_on(engine, 0)
        part = [engine.module.first, engine.module.last][dist.get_rank()]
        loss = loss_on(engine, 1)
        refused(
            engine,
            dsdecouple.DecoupleError,
            "inputs differs between ranks",
            lambda: engine.backward(loss, inputs=part),
        )
        engine.backward(loss, inputs=engine.module.last)
        update(engine)

    check(loop, setup)


@pytest.mark.parametrize("stage", STAGES)
def test_an_overflow_skips_only_its_own_engine(stage):
    def loop(g, d):
        for number in range(2):
            backward_into(generator_loss(g, d, number), [g, d])
            update(d)
            assert isinstance(g, Reference) or not update(g)[1]

    huge = {"fp16": {"enabled": True, "initial_scale_power": 30, "hysteresis": 1}}
    g, d = check_many(loop, *pair(f"{stage}-fp16", g=huge))
    assert (g.skipped_steps, g.optimizer.loss_scale, d.skipped_steps) == (2, 2**28, 0)


@pytest.mark.parametrize("setups", [("z0", "z3"), ("z2", "z1-bf16")], ids="+".join)
def test_one_clip_over_two_engines(setups):
    def loop(g, d):
        clips = nn.utils if isinstance(g, Reference) else dsdecouple
        backward_into(generator_loss(g, d, 0), [g, d])
        seen = [clips.clip_grad_norm_([*g.parameters(), *d.parameters()], 0.1), g.grad_norm(), d.grad_norm()]
        clips.clip_grad_value_([*g.parameters(), *d.module.last.parameters()], 0.005)
        assert isinstance(g, Reference) or (g.was_clipped() and d.was_clipped())
        seen += [
            clips.clip_grad_norm_(d.parameters(), 0.01, math.inf),
            g.optimizer_step(),
            d.optimizer_step(),
        ]
        return seen

    check_many(loop, *pair(*setups))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.up, self.down = nn.Linear(inputs, 7), nn.Linear(7, outputs)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def leaves(outputs=1):
    model = nn.Sequential(Block(5, 6), nn.Tanh(), Block(6, outputs))
    set_z3_leaf_modules(model, [Block])
    return model


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("loop", [loops.discriminator_first, loops.dcgan_tutorial])
@pytest.mark.parametrize("bucket", [40, 10_000])
def test_leaf_modules(bucket, loop):
    zero = {"reduce_bucket_size": bucket}
    check_many(loop, *pair("z3", zero=zero, g={"model": lambda: leaves(5)}, d={"model": leaves}))
