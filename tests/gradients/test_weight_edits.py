"""Weights that the loop edits in place, although DeepSpeed updates master copies of them."""

import contextlib

import deepspeed
import pytest
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param

from tests.harness import models
from tests.harness.parity import (
    assert_as_stock,
    assert_identical,
    backward_on,
    batch,
    check,
    check_many,
    loss_on,
    make_engine,
    refused,
    update,
    weights_of,
)
from tests.harness.reference import Reference
from tests.harness.setups import BASIC, EVERY, STAGES

pytestmark = pytest.mark.ranks(2)


def clamp(engine, bound=0.25):
    with engine.keep_gathered():
        for param in engine.parameters():
            param.data.clamp_(-bound, bound)


def clamping(engine):
    clamp(engine, 0.375)
    for number in range(3):
        backward_on(engine, number)
        update(engine)
        if number < 2:
            clamp(engine)


@pytest.mark.parametrize("setup", EVERY)
def test_a_clamp_after_each_update(setup):
    check(clamping, setup)


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("setup", ["z1", "z2-bf16", "z3-bf16"])
def test_on_one_and_three_ranks(world, setup):
    check(clamping, setup)


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3-bf16-persistent", "z3-persistent"])
def test_other_ways_to_edit_a_parameter_that_is_whole(setup):
    def loop(engine):
        module = engine.module
        edits = [
            lambda: module.first.weight.copy_(module.first.weight.flip(0)),
            module.middle.weight.neg_,
            lambda: setattr(module.first.bias, "data", module.first.bias.data * 2),
            lambda: module.frozen.weight.data.mul_(2),
            lambda: module.last.bias.data.fill_(0),
        ]
        for number, edit in enumerate(edits):
            backward_on(engine, number)
            with torch.no_grad():
                edit()
            update(engine)

    check(loop, setup)


@pytest.mark.parametrize("setup", ["z2-bf16", "z3", "z3-bf16"])
def test_edits_in_the_other_blocks_that_gather(setup):
    def loop(engine):
        weight = engine.module.first.weight
        backward_on(engine, 0)
        with engine.gathered_grads():
            weight.data.mul_(2)
        update(engine)
        with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
            weight.data.neg_()
        with engine.keep_gathered():
            backward_on(engine, 1)
            engine.module.frozen.weight.data.mul_(2)
            engine.module.middle.weight.data.zero_()
            update(engine)
            engine.module.last.weight.data.neg_()
        backward_on(engine, 2)
        update(engine)

    check(loop, setup)


@pytest.mark.parametrize("rows", [[0, 1], [0, 2048]])
def test_an_edit_that_keeps_the_sum_of_a_large_weight(rows):
    def loop(engine):
        weight = engine.module.weight
        for number in range(2):
            if number:
                weight.data[rows, 1] *= -1
            else:
                weight.data[rows] = weight.data[rows[::-1]]
            engine.backward(engine(batch(engine, number, 4)).square().sum(1).mean())
            update(engine)

    check(loop, "z2", model=lambda: torch.nn.Linear(4, 5000))


@pytest.mark.parametrize("setup", BASIC)
def test_a_critic_that_stock_steps_beside_a_generator_with_inputs(setup):
    def loop(critic, other):
        for number in range(3):
            backward_on(other, number, inputs=other)
            other.step()
            clamp(critic)
            backward_on(critic, number)
            critic.step()

    check_many(loop, (setup, {"optimizer": models.plain_sgd}), "z1")


@pytest.mark.parametrize("setup", STAGES)
def test_a_target_network_follows_by_soft_updates(setup):
    def loop(online, target):
        for number in range(3):
            with torch.no_grad():
                wanted = target(batch(target, number))
            online.backward(
                loss_on(online, number) + (online(batch(online, number)) - wanted).square().mean()
            )
            update(online)
            with online.keep_gathered(), target.keep_gathered():
                for own, followed in zip(target.parameters(), online.parameters(), strict=True):
                    own.data.lerp_(followed.data, 0.5)

    check_many(loop, setup, ("z3", {"optimizer": None, "seed": 1}))


@pytest.mark.parametrize("setup", ["z1-bf16", "z1-bf16-accum32", "z3", "z3-persistent", "z3-bf16-persistent"])
def test_an_edit_of_the_master_weights_counts_too(setup, tmp_path):
    def loop(engine):
        weight = engine.module.first.weight
        for number in range(3):
            backward_on(engine, number)
            update(engine)
            if isinstance(engine, Reference):
                weight.data[:3] *= -1
            else:
                if number == 1:
                    engine.save_checkpoint(tmp_path)
                    backward_on(engine, 9)
                    update(engine)
                    engine.load_checkpoint(tmp_path)
                with engine.keep_gathered() if number else contextlib.nullcontext():
                    value = safe_get_full_fp32_param(weight)
                    value[:3] *= -1
                    safe_set_full_fp32_param(weight, value)
            with engine.keep_gathered():
                engine.module.last.weight.data.mul_(0.5)
            # The forward would not see the master weights before the next update.
            engine.set_grad(weight, torch.zeros(6, 6))
            engine.set_grad(engine.module.last.weight, torch.zeros(1, 6))
            update(engine)

    check(loop, setup, model=EvenNet, optimizer=models.plain_sgd)


class EvenNet(torch.nn.Module):
    """DeepSpeed's setter fails on ZeRO-3 for a weight that needs padding."""

    def __init__(self):
        super().__init__()
        self.stem, self.first, self.last = torch.nn.Linear(5, 6), torch.nn.Linear(6, 6), torch.nn.Linear(6, 1)

    def forward(self, x):
        return self.last(self.first(self.stem(x.to(self.stem.weight.dtype))).tanh()).float()


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-bf16"])
def test_elements_that_an_edit_leaves_keep_their_fp32_bits(setup):
    def run(edit):
        engine = make_engine(setup)
        backward_on(engine, 0)
        update(engine)
        backward_on(engine, 1)
        with engine.keep_gathered():
            edit(engine.module.first.weight.data)
        update(engine)
        return weights_of(engine)["first.weight"]

    edited, unedited = run(lambda weight: weight[0].zero_()), run(lambda _: None)
    assert torch.equal(edited[1:], unedited[1:])
    assert not torch.equal(edited[0], unedited[0])


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-bf16", "z3-persistent"])
def test_a_checkpoint_holds_the_edit(setup, tmp_path):
    unbroken, resumed = make_engine(setup), make_engine(setup)
    backward_on(unbroken, 0)
    update(unbroken)
    clamp(unbroken)
    unbroken.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    assert max(weight.abs().max() for weight in weights_of(resumed).values()) < 0.26
    for engine in (unbroken, resumed):
        backward_on(engine, 1)
        update(engine)
    assert_identical(weights_of(resumed), weights_of(unbroken))


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3-persistent"])
def test_a_stock_loop_keeps_its_bits(setup):
    def loop(engine):
        for number in range(3):
            backward_on(engine, number)
            engine.step()
            for param in engine.parameters():
                param.data.clamp_(-0.25, 0.25)

    assert_as_stock(loop, setup)


@pytest.mark.parametrize("setup", ["z2", "z3-bf16"])
def test_keep_gathered_keeps_edits_between_stock_steps(setup):
    def loop(engine):
        for number in range(3):
            if number:
                clamp(engine)
            backward_on(engine, number)
            engine.step()

    check(loop, setup)


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_keep_gathered_holds_only_what_it_is_given(setup):
    def loop(engine):
        module = engine.module
        for params, error in [([], ValueError), (torch.ones(1), ValueError), ("first", TypeError)]:
            refused(engine, error, "params", lambda params=params: engine.keep_gathered(params).__enter__())
        with engine.keep_gathered(module.first):
            assert (module.last.weight.numel() == 0) == (setup == "z3" and not isinstance(engine, Reference))
            module.first.weight.data.neg_()
        backward_on(engine, 0)
        update(engine)

    check(loop, setup)
