"""Loops that mix the layer's calls with stock's and with torch's."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsdecouple
from tests.engines.loops import backward_into, generator_loss, pair
from tests.harness import models
from tests.harness.parity import (
    assert_as_stock,
    backward_on,
    check,
    check_many,
    loss_on,
    make_engine,
    update,
)
from tests.harness.setups import STAGES

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("setup", STAGES)
@pytest.mark.parametrize("logs", [False, True])
def test_a_stock_loop_that_zeroes_the_model_and_the_engine(logs, setup):
    def loop(engine):
        for number in range(6):
            engine.module.zero_grad()
            if not logs:
                engine.zero_grad()
            backward_on(engine, number)
            if logs and hasattr(engine, "grad_norm"):
                engine.grad_norm()
            engine.step()

    assert_as_stock(loop, setup, gas=3)


@pytest.mark.parametrize("setup", ["z0", "z1"])
def test_a_stock_loop_that_drops_a_micro_batch(setup):
    def loop(engine):
        for number in range(4):
            backward_on(engine, number)
            if number == 1:
                engine.zero_grad()
            engine.step()

    assert_as_stock(loop, setup, gas=4)


@pytest.mark.parametrize("setup", ["z0-bf16", "z2"])
def test_a_stock_loop_with_a_second_torch_optimizer(setup):
    def loop(engine):
        other = models.plain_sgd(engine.module.last)
        for number in range(2):
            backward_on(engine, number)
            engine.step()
            engine.optimizer.zero_grad()
            other.step()
            other.zero_grad()

    assert_as_stock(loop, setup, optimizer=lambda model: models.sgd(model.first))


def test_a_stock_loop_with_a_closure():
    def loop(engine):
        for number in range(2):
            engine.optimizer.step(
                lambda number=number: (engine.optimizer.zero_grad(), backward_on(engine, number))
            )

    assert_as_stock(loop, "z0", wall_clock_breakdown=True)


@pytest.mark.parametrize("setup", [*STAGES, "z0-bf16", "z2-offload"])
def test_stepping_an_engine_that_inputs_has_left_out(setup):
    def loop(g, d):
        for number in range(4):
            g.backward(generator_loss(g, d, number), inputs=g if number % 2 else [g, d])
            g.step()
            d.step()

    check_many(loop, *pair(setup))


@pytest.mark.parametrize("setup", [*STAGES, "z0-bf16"])
def test_inputs_and_then_the_optimizers_step(setup):
    def loop(engine):
        backward_on(engine, 0, inputs=engine.module.last)
        engine.optimizer.step()

    check(loop, setup)


@pytest.mark.parametrize("setup", ["z0", "z0-fp16", "z0-autocast16"])
def test_torchs_clip_on_zero_0(setup):
    def loop(engine):
        seen = []
        for number in range(4):
            backward_on(engine, number)
            boundary = engine.accumulation_boundary()
            seen.append(nn.utils.clip_grad_norm_(engine.parameters(), 0.2))
            if boundary:
                engine.optimizer_step()
                engine.zero_grad()
        return seen

    check(loop, setup, gas=2)


def test_setting_grad_to_none_ends_an_overflow_on_zero_0():
    engine, applied = make_engine("z0-fp16-growing"), []
    for factor in (math.inf, 1.0):
        engine.backward(loss_on(engine, 0) * factor)
        applied.append(engine.optimizer_step())
        for param in engine.parameters():
            param.grad = None
    assert applied == [False, True]


def test_a_group_that_is_added_before_a_short_window():
    def loop(engine):
        engine.optimizer.add_param_group({"params": list(engine.module.first.parameters())})
        backward_on(engine, 0)
        engine.optimizer_step()

    check(loop, "z0", gas=2, optimizer=lambda model: models.sgd(model.last))


def test_the_count_starts_again_when_the_batch_size_changes():
    engine = make_engine("z2", gas=2)
    assert [engine.accumulation_boundary() for _ in range(2)] == [False, True]
    engine.set_train_batch_size(engine.train_batch_size() // 2 * 3)
    assert [engine.accumulation_boundary() for _ in range(3)] == [False, False, True]


class Heads(nn.Module):
    """Each rank's rows go through a head of their own."""

    def __init__(self):
        super().__init__()
        self.body, self.heads = nn.Linear(5, 4), nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])

    def forward(self, x):
        parts = self.body(x).tanh().split(models.ROWS)
        heads = self.heads if len(parts) > 1 else [self.heads[dist.get_rank()]]
        return torch.cat([head(part) for head, part in zip(heads, parts, strict=True)])


@pytest.mark.parametrize("setup", ["z0", "z1"])
def test_ranks_may_use_different_parameters(setup):
    def loop(engine):
        for number in range(4):
            backward_on(engine, number)
            update(engine)

    check(loop, setup, model=Heads, gas=2)


@pytest.mark.parametrize("setup", ["z1", "z1-overlap", "z2"])
def test_ranks_that_zero_has_mixed_up_are_refused(setup):
    engine = make_engine(setup, model=Heads, zero={"reduce_bucket_size": 1000})
    backward_on(engine, 0)
    with pytest.raises(dsdecouple.DecoupleError, match="reached different parameters"):
        update(engine)


class Recomputed(torch.autograd.Function):
    """A checkpoint as diffusion models write it, with `torch.autograd.grad` in its backward."""

    @staticmethod
    def forward(context, layer, x, *_params):
        context.layer, context.x = layer, x
        return layer(x)

    @staticmethod
    def backward(context, grad):
        x = context.x.detach().requires_grad_()
        with torch.enable_grad():
            y = context.layer(x)
        return None, *torch.autograd.grad(y, [x, *context.layer.parameters()], grad)


class WithRecomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 3), nn.Linear(3, 1)

    def forward(self, x):
        return self.last(Recomputed.apply(self.first, x, *self.first.parameters()).tanh())


@pytest.mark.parametrize("setup", ["z0", "z2"])
def test_a_custom_backward_that_calls_autograd_grad(setup):
    def loop(g, d):
        g.backward(generator_loss(g, d, 0), inputs=g)
        assert not d.optimizer_step()
        for number in range(2):
            backward_into(generator_loss(g, d, number), [g, d])
            update(g)
            update(d)

    check_many(loop, *pair(setup, d={"model": WithRecomputed, "gas": 2}))


@pytest.mark.parametrize("how", ["no_sync", "enable_backward_allreduce"])
def test_a_stock_loop_that_steps_on_its_own_gradient(how):
    def loop(engine):
        engine.enable_backward_allreduce = how == "no_sync"
        with engine.no_sync() if how == "no_sync" else contextlib.nullcontext():
            backward_on(engine, 0)
        engine.step()

    assert_as_stock(loop, "z0")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["z1", "z2-fp16", "z2-offload", "z3"])
def test_torchs_clips_go_through_a_driven_engine_with_the_import_alone(setup):
    def loop(engine):
        engine.start_phases()
        norms = []
        for number in range(3):
            backward_on(engine, number)
            nn.utils.clip_grad_value_(engine.module.parameters(), 0.1)
            norms.append(nn.utils.clip_grad_norm_(engine.module.parameters(), 0.2))
            engine.step()
        return norms

    check(loop, setup)
