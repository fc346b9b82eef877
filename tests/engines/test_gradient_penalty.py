"""`torch.autograd.grad` through an engine."""

import pytest
import torch

import dsdecouple
from tests.engines import loops
from tests.engines.loops import pair
from tests.harness.parity import (
    backward_on,
    batch,
    check,
    check_many,
    is_released,
    loss_on,
    make_engine,
    refused,
    update,
)
from tests.harness.reference import Reference
from tests.harness.setups import BASIC, FP16, STAGES

pytestmark = pytest.mark.ranks(2)


def penalty(d, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(d(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


@pytest.mark.parametrize("setup", [*BASIC, *FP16, "z1-bf16-accum32", "z3-offload-params"])
def test_a_penalty_with_accumulation(setup):
    def loop(g, d):
        for number in range(4):
            fake = g(batch(g, number))
            with d.keep_gathered():
                loss = loops.discriminator_loss(d, fake, number) + penalty(d, fake)
                d.backward(loss, inputs=d if number % 2 else None)
                if number == 1:  # An update may come inside the block too.
                    update(d)
                    assert d.module.first.weight.shape == (7, 5)
            if number != 1:
                update(d)
            loops.train_generator(g, d, number)

    _, d = check_many(loop, *pair(setup, gas=2))
    assert not setup.startswith("z3") or all(map(is_released, d.parameters()))


def test_zero3_names_keep_gathered():
    def loop(engine):
        backward_on(engine, 0)
        refused(
            engine, dsdecouple.UnsupportedError, "keep_gathered", lambda: penalty(engine, batch(engine, 1))
        )
        update(engine)
        with engine.keep_gathered():
            loss = penalty(engine, batch(engine, 1))
        refused(engine, dsdecouple.UnsupportedError, "keep_gathered", lambda: engine.backward(loss))
        engine.zero_grad()
        backward_on(engine, 2)
        update(engine)

    check(loop, "z3")


@pytest.mark.parametrize("setup", STAGES)
def test_a_first_order_gradient_leaves_the_engine_as_it_was(setup):
    def loop(engine):
        seen = []
        for number in range(4):
            x = batch(engine, number).requires_grad_()
            score = engine(x)
            (slope,) = torch.autograd.grad(score.sum(), x, retain_graph=True)
            seen += [
                slope.chunk(2)[engine_rank()] if isinstance(engine, Reference) else slope,
                engine.grad_norm(),
            ]
            engine.backward(score.square().mean())
            update(engine)
        return seen

    check(loop, setup, gas=2)


def engine_rank():
    return torch.distributed.get_rank()


def test_keep_gathered_nests_and_releases_after_an_exception():
    engine = make_engine("z3")

    def fail():
        with engine.keep_gathered():
            with engine.keep_gathered():
                backward_on(engine, 0)
            assert not any(map(is_released, engine.parameters()))
            raise KeyError("planted")

    with pytest.raises(KeyError, match="planted"):
        fail()
    assert all(map(is_released, engine.parameters()))


@pytest.mark.parametrize("setup", ["z0", "z2", "z2-fp16", "z3"])
def test_autograd_grad_of_a_weight_is_no_backward_into_it(setup):
    def loop(engine):
        engine.start_phases()
        first = engine.module.first
        for number in range(2):
            torch.autograd.grad(loss_on(engine, number), engine.module.last.weight)
            engine.backward(loss_on(engine, number, lambda x: first(x.to(first.weight.dtype)).float()))
            engine.step()

    check(loop, setup)
