"""Parameters and losses that DeepSpeed cannot take are refused by their cause."""

import contextlib

import deepspeed
import pytest
import torch
from torch import nn

from dsdecouple import DecoupleError, UnsupportedError
from tests.harness import models
from tests.harness.parity import (
    assert_as_stock,
    backward_on,
    batch,
    check,
    loss_on,
    make_engine,
    refused,
    stock,
    update,
)
from tests.harness.reference import Reference
from tests.harness.setups import config_for

pytestmark = pytest.mark.ranks(2)


def head_only(model):
    return models.sgd(model.last)


@pytest.mark.parametrize("setup", ["z0-bf16", "z1", "z1-bf16-accum32", "z2", "z3"])
def test_a_group_that_is_added_to_the_programs_own_optimizer(setup):
    def loop(engine):
        own = engine.optimizer if isinstance(engine, Reference) else engine.basic_optimizer
        late = {"params": list(engine.module.first.parameters())}
        if not isinstance(engine, Reference):  # Before a phase call, it is a stock program's.
            with pytest.warns(UserWarning, match="cannot add a group"):
                own.add_param_group(late)
            with pytest.raises(UnsupportedError, match=r"param_groups\[2\].*add_param_group"):
                engine.optimizer_step()
            own.param_groups.pop()
        for number in range(2):
            backward_on(engine, number, inputs=engine.module.last)
            update(engine)
            refused(engine, UnsupportedError, "learning rate of 0", lambda: own.add_param_group(late))
        assert len(own.param_groups) == 2

    check(loop, setup, optimizer=head_only)


def test_a_stock_loop_that_adds_a_group_keeps_its_bits():
    def loop(engine):
        for number, layer in enumerate([engine.module.first, engine.module.middle]):
            backward_on(engine, number)
            engine.step()
            engine.basic_optimizer.add_param_group({"params": list(layer.parameters())})
        del engine.basic_optimizer.param_groups[2:]  # Or destroy() fails.

    assert_as_stock(loop, "z2", optimizer=head_only)


@pytest.mark.parametrize(("setup", "trained"), [("z0", True), ("z2-bf16", True), ("z3", True), ("z3", False)])
def test_a_complex_parameter(setup, trained):
    model = nn.Linear(5, 2, dtype=torch.complex64).requires_grad_(trained)

    def train():
        engine, *_ = deepspeed.initialize(model=model, optimizer=models.sgd(model), config=config_for(setup))
        engine.optimizer_step()

    with pytest.raises(UnsupportedError, match=r"complex parameter weight.*view_as_real"):
        train()


class Convolution(nn.Module):
    def __init__(self, memory_format=torch.channels_last):
        super().__init__()
        self.conv = nn.Conv2d(3, 1, 2).to(memory_format=memory_format)

    def forward(self, x):
        image = torch.cat([x, x, x[:, :2]], 1).view(-1, 3, 2, 2).contiguous(memory_format=torch.channels_last)
        return self.conv(image).flatten(1)


@pytest.mark.parametrize("setup", ["z0", "z2", "z3"])
def test_channels_last_weights(setup):
    def loop(engine):
        for number in range(2):
            backward_on(engine, number)
            update(engine, 0.5)

    try:
        with stock():
            make_engine(setup, model=Convolution).destroy()
    except RuntimeError:
        with pytest.raises(UnsupportedError, match=r"channels_last.*conv\.weight.*contiguous\(\)"):
            make_engine(setup, model=Convolution)
        check(loop, setup, model=lambda: Convolution(torch.contiguous_format))
    else:  # This release of DeepSpeed takes them.
        check(loop, setup, model=Convolution)


def with_spare_weight():
    model = models.Net()
    model.spare = nn.Linear(3, 3)
    return model


def penalty(params):
    return sum(param.square().sum() for param in params)


PENALIZED = {
    "after the forward": lambda engine: loss_on(engine, 0) + penalty(engine.parameters()),
    "before the forward": lambda engine: penalty(engine.parameters()) + loss_on(engine, 0),
    "a norm": lambda engine: loss_on(engine, 0) + engine.module.first.weight.norm(),
    "one element": lambda engine: loss_on(engine, 0) + penalty([engine.module.last.bias]),
    "used nowhere else": lambda engine: loss_on(engine, 0) + penalty(engine.module.spare.parameters()),
}


@pytest.mark.parametrize("case", PENALIZED)
def test_a_penalty_on_partitioned_parameters(case):
    def iteration(engine, gathering):
        with gathering():
            engine.backward(PENALIZED[case](engine) + 0 * spare_output(engine, gathering))
        update(engine)

    def spare_output(engine, gathering):  # So that no parameter is unused, and decays.
        return (
            0 if gathering is contextlib.nullcontext else engine.module.spare(batch(engine, 0)[:, :3]).sum()
        )

    def loop(engine):
        for _ in range(2):
            refused(
                engine,
                DecoupleError,
                r"outside its module's forward.*keep_gathered\(\)",
                lambda: iteration(engine, contextlib.nullcontext),
            )
            engine.zero_grad()
            iteration(engine, engine.keep_gathered)

    check(loop, "z3", model=with_spare_weight)
