"""A parameter that no rank has used has no gradient."""

import math

import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import nn

from dsdecouple.requirements import is_before
from tests.branches import routes
from tests.branches.routes import TOGETHER, Routed, loss_on
from tests.gradients import test_experts
from tests.harness import models
from tests.harness.parity import (
    assert_as_stock,
    assert_identical,
    backward_on,
    check,
    make_engine,
    update,
    weights_of,
)
from tests.harness.setups import BASIC, STAGES
from tests.optimizers import zoo

on_two_ranks = pytest.mark.ranks(2)
unless_stock_reuses_gradients = pytest.mark.skipif(
    is_before("0.20"), reason="that release applies an old gradient, which the layer mends"
)
STORES = [*STAGES, "z0-bf16", "z1-bf16-accum32", "z2-offload", "z3-offload"]


def plain():
    return Routed(leaves=False)


@on_two_ranks
@pytest.mark.parametrize(
    "setup",
    [*BASIC, "z0-fp16", "z2-fp16", "z3-fp16", "z1-bf16-accum32", "z1-offload", "z2-offload", "z3-offload"],
)
def test_it_keeps_its_value_its_moments_and_its_count(setup):
    check(lambda engine: routes.train(engine, TOGETHER), setup, model=plain, optimizer=models.adamw)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("setup", STAGES)
def test_on_one_rank(setup):
    check(lambda engine: routes.train(engine, TOGETHER), setup, model=Routed, gas=2)


@on_two_ranks
@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3"])
@pytest.mark.parametrize("name", zoo.ONE_OF_EACH)
def test_each_kind_of_optimizer_leaves_it_alone(name, setup):
    engine = make_engine(setup, plain, zoo.make(name))
    routes.train(engine, [["vab"]])
    before = weights_of(engine)
    routes.train(engine, [["a"], ["a"]])
    for key, weight in weights_of(engine).items():
        assert torch.equal(weight, before[key]) == key.startswith(
            ("eyes", "experts.b", "experts.c", "heads.y")
        )


@on_two_ranks
@pytest.mark.parametrize("setup", STORES)
@pytest.mark.parametrize("first_call", ["boundary", "clip", "update", "read", "edit"])
def test_from_the_first_backward_of_a_loop_that_has_made_no_phase_call(first_call, setup):
    def loop(engine):
        seen = []
        engine.backward(loss_on(engine, 0, ["a"]))
        if first_call == "boundary":
            engine.accumulation_boundary()
            seen += [param.grad is None for param in engine.parameters() if setup == "z0"]
        elif first_call == "clip":
            engine.clip_grad_value_(0.1)
        elif first_call == "read":
            seen += routes.gradients(engine)
        elif first_call == "edit":
            with engine.gathered_grads():
                for grad in (param.grad for param in engine.parameters() if param.grad is not None):
                    grad.add_(0.25)
        engine.optimizer_step()
        return seen

    check(loop, setup, model=plain)


@on_two_ranks
@pytest.mark.parametrize("setup", STORES)
def test_zeros_are_a_gradient(setup):
    def loop(engine):
        module, seen = engine.module, []
        engine.start_phases()
        engine.backward(loss_on(engine, 0, ["vb"]) * 0)
        seen += routes.gradients(engine)
        engine.optimizer_step()
        engine.zero_grad()
        for number, zero in enumerate([engine.zero_grad, module.experts.zero_grad]):
            engine.backward(
                loss_on(engine, number, ["a", "ay"])
            )  # No rank knows yet what the other has used.
            zero(set_to_none=False)
            engine.backward(loss_on(engine, 3, [""]))
            seen += routes.gradients(engine)
            engine.optimizer_step()
            engine.zero_grad()
        engine.backward(loss_on(engine, 4, ["b", "v"]))
        engine.zero_grad(set_to_none=False)
        engine.optimizer_step()
        return seen

    check(loop, setup, model=Routed, gas=2)


@on_two_ranks
@pytest.mark.parametrize("setup", STORES)
def test_reads_and_edits_agree_that_it_has_none(setup):
    def loop(engine):
        module, seen = engine.module, []
        engine.start_phases()
        for number, look in enumerate(
            [
                lambda: engine.get_grad(module.eyes.vision.bias),
                lambda: engine.grad_norms(math.inf),
                lambda: engine.scale_grads_(3),
                lambda: engine.set_grad(module.experts.b.bias, torch.ones(7)),
                lambda: engine.set_grad(module.experts.a.bias, None),
            ]
        ):
            engine.backward(loss_on(engine, number, ["a"]))
            seen += [look(), routes.gradients(engine)]
            engine.backward(loss_on(engine, number, ["v" * (number % 2)]))
            engine.optimizer_step()
            engine.zero_grad()
        return seen

    check(loop, setup, model=plain)


@on_two_ranks
@pytest.mark.parametrize("setup", STAGES)
def test_a_loss_that_reaches_nothing_leaves_nothing_to_apply(setup):
    engine = make_engine(setup, scheduler=models.decaying)
    engine.start_phases()
    start = weights_of(engine)
    engine.backward(torch.ones((), requires_grad=True, device=engine.device) * 2)
    assert update(engine) == (0, False)
    assert_identical(weights_of(engine), start)
    assert (engine.global_steps, engine.skipped_steps, engine.lr_scheduler.last_epoch) == (0, 0, 0)


@on_two_ranks
@pytest.mark.parametrize(
    "setup", ["z0", "z1", "z2", "z1-bf16-accum32", pytest.param("z3", marks=unless_stock_reuses_gradients)]
)
@pytest.mark.parametrize("make", [plain, Routed])
def test_a_stock_loop_keeps_its_bits_also_if_it_looks(make, setup):
    def loop(engine):
        for number, route in enumerate(["va", "a", "by", "b"]):
            engine.backward(loss_on(engine, number, [route]))
            if hasattr(engine, "get_grad"):
                assert (engine.get_grad(engine.module.eyes.vision.bias) is None) == ("v" not in route)
                engine.grad_norm()
            engine.step()

    if setup == "z3" and make is Routed:  # Stock fails on a leaf module whose input needs no gradient.
        make = lambda: with_leaf_experts(plain())  # noqa: E731
    assert_as_stock(loop, setup, model=make)


@on_two_ranks
@pytest.mark.oldest
@pytest.mark.parametrize("setup", ["z3", "z2-offload", "z3-offload"])
def test_a_stock_loop_never_applies_an_old_gradient(setup):
    engine = make_engine(setup, plain, models.plain_sgd)
    for number, route in enumerate(["va", "a"]):
        before = weights_of(engine)["eyes.vision.weight"]
        engine.backward(loss_on(engine, number, [route]))
        engine.step()
        assert torch.equal(weights_of(engine)["eyes.vision.weight"], before) == ("v" not in route)


def with_leaf_experts(model):
    routes.set_z3_leaf_modules(model, [routes.Experts])
    return model


class Forked(nn.Linear):
    def forward(self, x):
        return x @ self.weight if dist.get_rank() else super().forward(x)


@on_two_ranks
@pytest.mark.parametrize("setup", ["z0", "z2"])
def test_experts_of_one_name_on_two_ranks_are_two_parameters(setup):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.moe = MoE(5, Forked(5, 5), 2, 2, k=2, drop_tokens=False, top2_2nd_expert_sampling=False)

        def forward(self, x):
            return self.moe(x)[0].sum(1, keepdim=True)

    engine = make_engine(setup, Mixture, test_experts.sgd)
    [bias] = [param for name, param in engine.module.named_parameters() if name.endswith("bias")]
    engine.start_phases()
    for number in range(2):
        before = bias.detach().clone()
        backward_on(engine, number)
        update(engine)
        assert torch.equal(bias, before) == (dist.get_rank() == 1)
