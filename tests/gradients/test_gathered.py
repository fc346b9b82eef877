"""What `gathered_grads()` leaves behind."""

import pytest
import torch

import dsdecouple
from tests.harness.parity import assert_identical, backward_on, loss_on, make_engine, update, weights_of
from tests.harness.setups import BASIC

pytestmark = pytest.mark.ranks(2)

SETUPS = [*BASIC, "z2-fp16", "z3-offload-params", "z3-persistent", "z1-bf16-accum32"]


def condition(engine):
    return [
        (param.shape, param.grad is None, param.grad_dtype, getattr(param, "ds_status", None))
        for param in engine.parameters()
    ]


@pytest.mark.parametrize("setup", SETUPS)
def test_a_look_or_a_failure_changes_no_bit(setup):
    def run(disturb):
        engine = make_engine(setup)
        for number in range(2):
            backward_on(engine, number)
            engine.clip_grad_norm_(0.3)
            before = condition(engine)
            disturb(engine)
            assert condition(engine) == before
            update(engine)
        return weights_of(engine)

    def disturb(engine):
        weight = engine.module.first.weight
        with engine.gathered_grads():
            assert weight.grad.shape == weight.shape == (7, 5)

        def fail():
            with engine.gathered_grads():
                weight.grad.zero_()
                raise KeyError("planted")

        def reshape():
            with engine.gathered_grads():
                engine.module.last.bias.grad.zero_()
                weight.grad.data = torch.ones(3, device=weight.device)

        with pytest.raises(KeyError, match="planted"):
            fail()
        with pytest.raises(ValueError, match=r"first\.weight has the shape \(3,\)"):
            reshape()

    assert_identical(run(disturb), run(lambda _: None))


@pytest.mark.parametrize("setup", ["z0", "z3"])
def test_the_phases_are_refused_inside(setup):
    engine = make_engine(setup)
    backward_on(engine, 0)
    loss, norm = loss_on(engine, 1), engine.grad_norm()
    with engine.gathered_grads():
        for call in (
            engine.optimizer_step,
            engine.step,
            engine.zero_grad,
            engine.grad_norm,
            dsdecouple.disable,
            lambda: engine.backward(loss),
            lambda: engine.gathered_grads().__enter__(),
        ):
            with pytest.raises(dsdecouple.PhaseOrderError, match="gathered_grads"):
                call()
    assert engine.grad_norm() == norm


def test_engine_of():
    first, second = make_engine("z2"), make_engine("z3")
    assert dsdecouple.engine_of(first.module) is first
    assert dsdecouple.engine_of(second.module.last) is second
    assert dsdecouple.engine_of(second.module.last.bias) is second
    with pytest.raises(ValueError, match="2 engines"):
        dsdecouple.engine_of(torch.nn.ModuleList([first, second]))
    with pytest.raises(TypeError, match="module_or_param"):
        dsdecouple.engine_of("last")
