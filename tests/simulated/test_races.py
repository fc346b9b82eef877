"""Loops in which nothing happens to make the host wait. An unordered access fails any test on the device."""

import deepspeed
import pytest
import torch
from torch import nn

from tests.harness import models
from tests.harness.parity import batch, check, check_many, update
from tests.harness.reference import Reference
from tests.simulated.test_counts import WITHOUT_TIMER

pytestmark = pytest.mark.simulated


def plain():
    """Unlike `Net`, it reads no parameter outside its own module, which would wait for the gather."""
    return nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 7), nn.Tanh(), nn.Linear(7, 3))


OPTIONS = {"model": plain, "optimizer": models.plain_sgd, "timers": WITHOUT_TIMER}


def batches(engine):
    """All moved beforehand, since a blocking copy waits."""
    dtype = next(engine.parameters()).dtype
    return [batch(engine, number).to(dtype) for number in range(4)]


def backward(engine, x):
    engine.backward((engine(x).float() - 1).square().mean())


@pytest.mark.parametrize("setup", ["z2-bf16", "z3", "z3-bf16", "z2-offload", "z3-bf16-offload-params"])
@pytest.mark.parametrize("threshold", [0, 10])
def test_a_forward_right_after_an_update(setup, threshold):
    def loop(engine):
        for x in batches(engine):
            backward(engine, x)
            update(engine, 0.5)

    check(loop, setup, zero={"stage3_param_persistence_threshold": threshold}, **OPTIONS)


class WithLeaf(nn.Module):
    """A leaf module's gradients go into the bucket too early if its input needs none, or if it runs twice."""

    def __init__(self, calls):
        super().__init__()
        self.leaf, self.calls = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 5)), calls
        deepspeed.utils.set_z3_leaf_module(self.leaf, True)

    def forward(self, x):
        for _ in range(self.calls):
            x = self.leaf(x)
        return x


@pytest.mark.parametrize("calls", [1, 3])
def test_a_gradient_that_is_added_to_one_in_the_bucket(calls):
    def loop(engine):
        for x in batches(engine):
            backward(engine, x)
            update(engine)

    zero = {"reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 100}
    check(loop, "z3", zero=zero, **{**OPTIONS, "model": lambda: WithLeaf(calls)})


@pytest.mark.parametrize("block", ["keep_gathered", "GatheredParameters"])
def test_a_forward_right_after_an_edit(block):
    def gathered(engine):
        if block == "keep_gathered" or isinstance(engine, Reference):
            return engine.keep_gathered()
        return deepspeed.zero.GatheredParameters(list(engine.parameters()), modifier_rank=0)

    def loop(student, teacher):
        for x in batches(student):
            with torch.no_grad():
                for engine in (student, teacher):
                    with gathered(engine):
                        for param in engine.parameters():
                            param.clamp_(-0.3, 0.3).mul_(0.9)
                    target = engine(x)
            student.backward((student(x) - target).square().mean())
            update(student)

    check_many(loop, ("z3", OPTIONS), ("z3", {**OPTIONS, "optimizer": None, "seed": 1}))
