"""DeepSpeed's own accessors, and `.grad` on ZeRO-0, never leave a stale norm."""

import math

import pytest
import torch
from deepspeed import utils

from dsdecouple import PhaseOrderError
from dsdecouple.requirements import is_before
from tests.harness.parity import assert_as_stock, assert_close, backward_on, check, make_engine
from tests.harness.reference import Reference
from tests.harness.setups import BASIC, OFFLOAD

pytestmark = pytest.mark.ranks(2)

SETUPS = [*BASIC, *OFFLOAD, "z1-bf16-accum32", "z2-bf16-accum32", "z2-aligned"]
STAGED = pytest.mark.skipif(is_before("0.19.8"), reason="A stock loop's getter gives the bf16 `.grad` there.")


def get(engine, param):
    return param.grad.clone() if isinstance(engine, Reference) else utils.safe_get_full_grad(param).clone()


def put(engine, param, value):
    (engine.set_grad if isinstance(engine, Reference) else utils.safe_set_full_grad)(param, value)


@pytest.mark.parametrize("setup", SETUPS)
def test_a_set_reaches_the_norm_and_the_update(setup):
    def loop(engine):
        model, seen = engine.module, []
        for number, value in enumerate([0.5, math.nan, 2.0]):
            backward_on(engine, number)
            engine.accumulation_boundary()
            engine.clip_grad_norm_(0.2)
            seen.append(get(engine, model.middle.weight))
            put(engine, model.last.bias, torch.tensor([value]))
            put(engine, model.middle.weight, seen[-1] * 2)
            if number == 0:
                seen.append(engine.grad_norm())
            seen += [engine.optimizer_step(), get(engine, model.first.weight)]
            engine.zero_grad()
        return seen

    check(loop, setup)


@pytest.mark.parametrize("setup", ["z1-bf16", pytest.param("z1-bf16-accum32", marks=pytest.mark.oldest)])
def test_a_set_needs_no_read_before_it(setup):
    def loop(engine):
        backward_on(engine, 0)
        for number in (1, 2):
            engine.accumulation_boundary()
            engine.optimizer_step()
            engine.zero_grad()
            backward_on(engine, number)
            put(engine, engine.module.last.bias, torch.tensor([4.0]))
        engine.step()

    check(loop, setup)


def engine_with_a_set_bf16_copy():
    engine = make_engine("z1-bf16-accum32")
    backward_on(engine, 0)
    put(engine, engine.module.last.bias, torch.tensor([4.0]))
    return engine


def test_a_set_that_went_to_the_bf16_copy_is_refused_by_the_first_phase():
    engine = engine_with_a_set_bf16_copy()
    with pytest.raises(PhaseOrderError, match=r"last\.bias.*start_phases"):
        engine.accumulation_boundary()


def test_a_stock_step_warns_of_a_set_that_went_to_the_bf16_copy():
    engine = engine_with_a_set_bf16_copy()
    with pytest.warns(UserWarning, match=r"last\.bias.*set_grad"):
        engine.step()


def test_what_a_stock_update_does_to_the_bf16_copy_is_no_edit():
    engine = make_engine("z1-bf16-accum32")
    backward_on(engine, 0)
    engine.optimizer.step()
    engine.start_phases()
    assert all(param.grad is None for param in engine.module.parameters())


@pytest.mark.oldest
def test_each_gradient_is_read_from_the_fp32_sum():
    def loop(engine):
        backward_on(engine, 0)
        engine.accumulation_boundary()
        engine.optimizer_step()
        return [get(engine, param) for param in engine.module.parameters() if param.requires_grad]

    check(loop, "z1-bf16-accum32")


@pytest.mark.parametrize("setup", [*OFFLOAD, "z2", "z3", pytest.param("z1-bf16-accum32", marks=STAGED)])
def test_a_set_reaches_the_clip_of_a_stock_step(setup):
    def loop(engine):
        for number in range(2):
            backward_on(engine, number)
            put(engine, engine.module.first.weight, get(engine, engine.module.first.weight) + 1)
            engine.step()

    check(loop, setup, gradient_clipping=0.5)


@pytest.mark.parametrize("setup", ["z0", "z1", "z2-bf16", "z2-fp16"])
def test_a_stock_loop_with_accessors_keeps_its_bits(setup):
    def loop(engine):
        for number in range(2):
            backward_on(engine, number)
            weight = engine.module.first.weight
            put(engine, weight, get(engine, weight) * 0.3)
            engine.step()

    assert_as_stock(loop, setup, gradient_clipping=0.5)


@pytest.mark.parametrize("setup", ["z3", "z3-offload", "z2"])
def test_local_and_vectorized_edits(setup):
    def loop(engine):
        weight = engine.module.first.weight
        backward_on(engine, 0)
        engine.clip_grad_norm_(0.3)
        if isinstance(engine, Reference):
            weight.grad.mul_(12)
        else:
            utils.safe_update_full_grad_vectorized(
                [weight], lambda grad, _: grad * (4 if "z3" in setup else 12)
            )
            if "z3" in setup:
                utils.safe_set_local_grad(weight, utils.safe_get_local_grad(weight) * 3)
        norm = engine.grad_norm()
        engine.optimizer_step()
        assert isinstance(engine, Reference) or math.isclose(
            engine.get_global_grad_norm(), norm, rel_tol=1e-6
        )
        return norm

    check(loop, setup)


@pytest.mark.parametrize("setup", ["z0", "z0-bf16"])
def test_direct_edits_on_zero_0(setup):
    def loop(engine):
        model, seen = engine.module, []
        for number, value in enumerate([3.0, math.nan]):
            backward_on(engine, number)
            engine.accumulation_boundary()
            engine.clip_grad_norm_(0.2)
            seen.append(model.first.weight.grad.clone())
            model.last.bias.grad.data.fill_(value)
            model.first.bias.grad = torch.ones_like(model.first.bias)
            model.last.weight.grad = None
            seen += [engine.optimizer_step(), engine.grad_norm()]
            engine.zero_grad()
        return seen

    check(loop, setup)


def test_accessors_are_followed_after_a_checkpoint_is_loaded(tmp_path):
    engine = make_engine("z2")
    engine.save_checkpoint(tmp_path)
    engine.load_checkpoint(tmp_path)
    backward_on(engine, 0)
    engine.clip_grad_norm_(0.1)
    weight = engine.module.first.weight
    assert_close(utils.safe_get_full_grad(weight), engine.get_grad(weight), 1e-6)
    utils.safe_set_full_grad(weight, torch.full((7, 5), math.nan))
    assert not engine.optimizer_step()


@pytest.mark.parametrize("setup", ["z3-offload", "z2-offload"])
def test_a_set_renews_deepspeeds_own_norm_of_an_offloaded_gradient(setup):
    engine = make_engine(setup, model=lambda: torch.nn.Linear(5, 4, bias=False))
    weight, optimizer = engine.module.weight, engine.optimizer
    backward_on(engine, 0)
    if "z3" in setup:
        utils.safe_set_local_grad(weight, torch.full((10,), 3.0))
    else:
        utils.safe_set_full_grad(weight, torch.full((4, 5), 3.0))
    assert_close(optimizer.norm_for_param_grads[optimizer.get_param_id(weight)], 3 * math.sqrt(10), 1e-6)
