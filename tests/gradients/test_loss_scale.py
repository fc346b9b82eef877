"""fp16: the scale never shows, an overflow holds, and stock's three faults are mended for step() too."""

import math

import pytest
import torch

from tests.harness.parity import (
    assert_as_stock,
    assert_close,
    assert_identical,
    backward_on,
    check,
    loss_on,
    make_engine,
    update,
    weights_of,
)
from tests.harness.reference import Reference
from tests.harness.setups import FP16, STAGES

pytestmark = pytest.mark.ranks(2)

DYNAMIC = [f"{stage}-{kind}" for kind in ("fp16-growing", "autocast16") for stage in STAGES]
DYNAMIC += ["z2-fp16-growing-offload", "z3-fp16-growing-offload"]


def scale_of(engine):
    scaler = engine.torch_autocast_z0_gradscaler or getattr(
        engine.optimizer, "torch_autocast_gradscaler", None
    )
    return scaler.get_scale() if scaler else engine.optimizer.loss_scale


def overflow(engine):
    """In the bias alone, so that a look at other parameters sees nothing."""
    hook = engine.module.last.bias.register_hook(lambda grad: grad + math.inf)
    backward_on(engine, 1)
    hook.remove()


@pytest.mark.parametrize("setup", FP16 + DYNAMIC)
def test_a_stock_loop_gets_pytorchs_weights(setup):
    def loop(engine):
        for number in range(10):
            backward_on(engine, number)
            engine.step()

    engine = check(loop, setup, gas=2, gradient_clipping=2.0)
    assert scale_of(engine) > 64
    if setup != "z0-autocast16":  # Stock keeps no norm for an unwrapped optimizer.
        assert 0.1 < engine.get_global_grad_norm() < 10


@pytest.mark.parametrize("setup", DYNAMIC)
def test_an_overflow_holds_through_edits_and_lowers_the_scale_once(setup):
    engine = make_engine(setup)
    weights, model = weights_of(engine), engine.module

    def mend_by_hand():
        with engine.gathered_grads():
            model.last.bias.grad.nan_to_num_(0, 0, 0)

    for hide in (
        lambda: engine.clip_grad_value_(0.1),
        lambda: engine.set_grad(model.last.bias, torch.zeros(1)),
        mend_by_hand,
    ):
        before = scale_of(engine)
        overflow(engine)
        hide()
        assert engine.grad_norm().isfinite()
        assert [engine.optimizer_step(), engine.optimizer_step()] == [False, False]
        engine.zero_grad()
        assert scale_of(engine) == before / 2
    assert_identical(weights_of(engine), weights)
    backward_on(engine, 0)
    assert update(engine)[1]


@pytest.mark.parametrize("setup", DYNAMIC)
def test_an_overflow_that_the_loop_skips_itself_lowers_the_scale(setup):
    engine = make_engine(setup)
    for look in (engine.clip_grad_norm_, lambda: engine.grad_norm(params=engine.module.first)):
        before = scale_of(engine)
        overflow(engine)
        engine.accumulation_boundary()
        look()
        engine.zero_grad()
        engine.zero_grad()
        assert scale_of(engine) == before / 2


@pytest.mark.parametrize("setup", [*FP16, "z2-fp16-offload"])
def test_an_edit_may_leave_the_range_of_fp16(setup):
    def loop(engine):
        backward_on(engine, 0)
        engine.scale_grads_(1e6)
        seen = [engine.grad_norm()]
        engine.set_grad(engine.module.first.bias, torch.full((7,), 3e5))
        engine.clip_grad_value_(4e5)
        return [*seen, engine.grad_norms(), update(engine, 1.0)]

    check(loop, setup)


@pytest.mark.parametrize("setup", FP16)
def test_the_scale_keeps_a_tiny_gradient(setup):
    def loop(engine):
        engine.backward(loss_on(engine, 0) * 2.0**-26)
        engine.scale_grads_(2.0**26)
        update(engine)

    check(loop, setup, fp16={"enabled": True, "loss_scale": 2.0**30})


@pytest.mark.parametrize("setup", ["z0-fp16", "z0-fp16-growing", "z0-autocast16"])
def test_grad_can_be_unscaled_on_zero_0(setup):
    def loop(engine):
        weight, seen = engine.module.first.weight, []
        for number in range(4):
            backward_on(engine, number)
            if hasattr(engine, "unscale_grads_"):
                engine.unscale_grads_()
            with engine.gathered_grads():
                pass
            seen.append(weight.grad.clone())
            weight.grad.clamp_(-0.05, 0.05)
            engine.step()
        return seen

    check(loop, setup, gas=2)


@pytest.mark.parametrize("setup", ["z0", "z2", "z3-bf16"])
def test_a_huge_finite_gradient_is_no_overflow(setup):
    engine = make_engine(setup)
    backward_on(engine, 0)
    norm = engine.grad_norm()
    engine.zero_grad()
    engine.backward(loss_on(engine, 0) * 2.0**100)  # Its squares overflow fp32.
    before, applied = update(engine, 1.0)
    assert applied
    assert_close(before, norm.double() * 2.0**100, 1e-5)


@pytest.mark.parametrize(
    "setup", ["z0-fp16", "z1", "z2-bf16", "z2-fp16", "z2-autocast16", "z3-bf16", "z3-bf16-offload"]
)
@pytest.mark.parametrize("fused", [False, True])
def test_a_scale_that_the_loop_sets_itself(setup, fused):
    def loop(engine):
        seen = []
        for number, scale in enumerate([8.0, 8.0, 32.0, 1.0]):
            if not isinstance(engine, Reference):
                engine.optimizer.override_loss_scale(scale)
            backward_on(engine, number)
            if number % 2:
                seen.append(engine.grad_norm())
            engine.step() if fused else update(engine)
        return seen

    check(loop, setup, gas=2)


def test_a_stock_loop_with_a_scale_of_its_own_keeps_its_bits():
    def loop(engine):
        engine.optimizer.override_loss_scale(8.0)
        for number in range(2):
            backward_on(engine, number)
            engine.step()

    assert_as_stock(loop, "z2-bf16", gradient_clipping=0.5)


@pytest.mark.parametrize("setup", ["z0", "z1", "z2-bf16", "z3", "z2-offload", "z3-offload"])
@pytest.mark.parametrize(("size", "factors"), [(1e-30, [1e30]), (1e30, [1e-25, 1e-25, 1e20])])
def test_a_scale_that_the_loop_takes_out_itself(setup, size, factors):
    def loop(engine):
        engine.backward(loss_on(engine, 0) * size)
        values = []
        for factor in factors:
            engine.scale_grads_(factor)
            values.append(engine.get_grad(engine.module.first.weight).double() * 1e30)
        return values, engine.grad_norms(), update(engine, 1.0)

    check(loop, setup)
