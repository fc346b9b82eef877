"""Parameters and losses that DeepSpeed cannot take are refused by their cause."""

import contextlib
import threading
from functools import partial

import deepspeed
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dsdecouple import DecoupleError, UnsupportedError
from tests.harness import models
from tests.harness.parity import (
    assert_as_stock,
    assert_close,
    backward_on,
    batch,
    check,
    loss_on,
    make_engine,
    make_reference,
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
def test_a_group_that_is_added_before_the_first_phase_call(setup):
    def loop(engine):
        late = {"params": list(engine.module.first.parameters())}
        if isinstance(engine, Reference):
            engine.optimizer.add_param_group(late)
        else:  # So far it is a stock program's.
            with pytest.warns(UserWarning, match="cannot train a group"):
                engine.basic_optimizer.add_param_group(late)
        for number in range(2):
            backward_on(engine, number, inputs=[engine.module.first, engine.module.last])
            update(engine)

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
def test_a_penalty_on_partitioned_parameters_before_the_first_phase_call(case):
    def iteration(engine, gathering):
        with gathering():
            engine.backward(PENALIZED[case](engine) + 0 * spare_output(engine, gathering))
        update(engine)

    def spare_output(engine, gathering):  # So that no parameter is unused, and decays.
        return (
            0 if gathering is contextlib.nullcontext else engine.module.spare(batch(engine, 0)[:, :3]).sum()
        )

    def loop(engine):
        penalized = partial(iteration, engine, contextlib.nullcontext)
        refused(engine, DecoupleError, r"outside its module's forward.*start_phases\(\)", penalized)
        engine.zero_grad()
        iteration(engine, engine.keep_gathered)

    check(loop, "z3", model=with_spare_weight)


class Scaled(nn.Module):
    """With an input that needs no gradient, ZeRO-3 keeps `scale` gathered to the end of the backward."""

    def __init__(self, net=models.Net):
        super().__init__()
        self.net, self.scale = net(), nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return self.scale * self.net(x)


def checkpointed_penalty(param):
    return checkpoint(
        lambda one: one * penalty([param]), param.new_ones(()).requires_grad_(), use_reentrant=True
    )


SCALAR_PENALIZED = {
    "after the forward": lambda engine: loss_on(engine, 0) + engine.module.scale.norm(),
    "before the forward": lambda engine: engine.module.scale.norm() + loss_on(engine, 0),
    "between forwards": lambda engine: loss_on(engine, 0) + engine.module.scale.sum() + loss_on(engine, 2),
    "in a checkpoint": lambda engine: loss_on(engine, 0) + checkpointed_penalty(engine.module.scale),
}


@pytest.mark.parametrize("case", SCALAR_PENALIZED)
@pytest.mark.parametrize("is_bare", [False, True])
def test_a_penalty_on_one_element_is_never_dropped(case, is_bare):
    """The graph of an earlier loss lives, and with it a node that expects the empty tensor's shape."""

    def iteration(engine, make_loss):
        loss = make_loss(engine)
        loss.backward() if is_bare else engine.backward(loss)
        update(engine)
        return loss

    def loop(engine):
        earlier = iteration(engine, lambda engine: loss_on(engine, 1))
        penalized = partial(iteration, engine, SCALAR_PENALIZED[case])
        penalized()
        with engine.keep_gathered():
            penalized()
        del earlier

    check(loop, "z3", model=Scaled, zero={"stage3_max_reuse_distance": 0})


def test_keep_gathered_comes_too_late_for_a_penalty_that_has_been_computed():
    engine = make_engine("z3", Scaled)
    loss = loss_on(engine, 0) + engine.module.scale.norm()
    with engine.keep_gathered():
        engine.backward(loss)
    with pytest.raises(DecoupleError, match="has used scale outside its module's forward"):
        update(engine)


def test_proper_uses_of_one_element_are_not_refused():
    """With no rows, through a parent's look-up, and in a checkpoint."""

    class Uses(Scaled):
        def forward(self, x):
            nothing = super().forward(x[:0]).sum()
            return checkpoint(super().forward, x, use_reentrant=False) * self.net.last.bias + nothing

    def loop(engine):
        for number in range(3):
            engine.backward(loss_on(engine, number) + loss_on(engine, 5))
            update(engine)

    check(loop, "z3", model=Uses)


@pytest.mark.parametrize("holder", ["keep_gathered", "GatheredParameters"])
def test_a_penalty_on_one_element_that_was_gathered_both_times(holder):
    def loop(engine):
        scale = engine.module.scale
        for number in range(3):
            with (
                engine.keep_gathered()
                if holder == "keep_gathered"
                else deepspeed.zero.GatheredParameters(scale)
            ):
                extra = scale.square()
            engine.backward(extra + loss_on(engine, number))
            update(engine)

    check(loop, "z3", model=Scaled)


def test_forwards_on_threads_that_each_number_their_nodes_anew():
    def loop(engine):
        def forward(number):
            padding = torch.ones((), requires_grad=True)
            for _ in range(12 - 3 * number):
                padding = padding * 1
            losses.append(loss_on(engine, number))

        for number in range(4):
            losses = []
            thread = threading.Thread(target=forward, args=[number])
            thread.start()
            thread.join()
            engine.backward(losses[0])
            update(engine)

    check(loop, "z3")


def test_one_element_that_another_engine_gathers():
    def loop(engine):
        return [(backward_on(engine, number), update(engine))[1] for number in range(3)]

    module = models.seeded(models.Net)
    runner, *_ = deepspeed.initialize(model=module, config=config_for("z3"))
    engine, *_ = deepspeed.initialize(model=module, optimizer=models.sgd(module), config=config_for("z3"))
    assert_close(loop(engine), loop(make_reference("z3")), 1e-5)
    runner.destroy()


def test_torchs_backward_still_takes_a_generator():
    engine, weight = make_engine("z3"), torch.ones(2, requires_grad=True)
    torch.autograd.backward((weight * factor).sum() for factor in (1, 2))
    assert weight.grad.tolist() == [3, 3]
    engine.destroy()
