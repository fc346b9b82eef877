"""A program that uses none of the layer's methods computes the same bits with it as without."""

import contextlib
import warnings

import deepspeed
import pytest
import torch
from torch import nn

import dsdecouple
from dsdecouple.requirements import is_before
from tests.engines.test_inputs import leaves
from tests.harness import models
from tests.harness.parity import assert_as_stock, backward_on, check, loss_on, make_engine, stock, update
from tests.harness.setups import BASIC, STAGES, VARIANTS
from tests.harness.traffic import Traffic

pytestmark = pytest.mark.ranks(2)

# The layer mends these under a loss scale, so their bits change.
UNMENDED = [
    setup for setup in VARIANTS if not any(word in setup for word in ("z0-fp16", "growing", "autocast16"))
] + ["z0-autocast16"]
if is_before("0.19.8"):  # On a CPU, stock does not reduce these at all.
    UNMENDED = [setup for setup in UNMENDED if "scattered" not in setup]


def plain(engine):
    for number in range(6):
        backward_on(engine, number)
        engine.step()


def zero_grad_before_each_backward(engine):
    for number in range(6):
        engine.zero_grad()
        backward_on(engine, number)
        engine.step()


def optimizer_zero_grad_after_each_step(engine):
    for number in range(6):
        backward_on(engine, number)
        engine.step()
        engine.optimizer.zero_grad()


def module_zero_grad_after_each_step(engine):
    for number in range(6):
        backward_on(engine, number)
        engine.step()
        engine.module.zero_grad()


def boundary_set_by_hand(engine):
    for number in range(6):
        engine.set_gradient_accumulation_boundary(number % 3 == 2)
        engine.zero_grad()
        backward_on(engine, number)
        if number % 3 == 2:
            engine.step()


def three_backwards_a_step(engine):
    for number in range(4):
        for part in range(3):
            backward_on(engine, 3 * number + part)
        engine.step()


def tensor_backward(engine):
    for number in range(4):
        engine.scale(loss_on(engine, number)).backward()
        engine.step()


def stepping_the_optimizer(engine):
    for number in range(3):
        backward_on(engine, number)
        engine.optimizer.step()
        engine.optimizer.zero_grad()


def with_no_sync(engine):
    for number in range(0, 4, 2):
        with engine.no_sync():
            backward_on(engine, number)
        backward_on(engine, number + 1)
        engine.step()


def coalesced(engine):
    for number in range(0, 4, 2):
        with engine.coalesce_grad_reduction():
            backward_on(engine, number)
            backward_on(engine, number + 1)
        engine.step()


@pytest.mark.parametrize("setup", BASIC + UNMENDED)
def test_the_plain_loop(setup):
    assert_as_stock(plain, setup, gas=2, gradient_clipping=None, scheduler=models.decaying)


@pytest.mark.parametrize("setup", [*STAGES, "z1-bf16-accum32", "z1-fp16-accum32", "z2-bf16-offload"])
@pytest.mark.parametrize(
    "loop",
    [
        zero_grad_before_each_backward,
        optimizer_zero_grad_after_each_step,
        module_zero_grad_after_each_step,
        boundary_set_by_hand,
    ],
)
def test_zero_grad_on_every_micro_batch(loop, setup):
    assert_as_stock(loop, setup, gas=3, gradient_clipping=0.5, optimizer=models.adamw)


@pytest.mark.skipif(is_before("0.20"), reason="stock drops all but the last backward, which the layer mends")
@pytest.mark.parametrize(
    "setup", [*BASIC, "z1-bf16-accum32", "z2-bf16-accum32", "z2-bf16-offload", "z3-bf16-offload"]
)
def test_several_backwards_before_a_step(setup):
    assert_as_stock(three_backwards_a_step, setup, gas=2, gradient_clipping=0.5)


@pytest.mark.parametrize(
    ("loop", "setup", "gas"),
    [
        *((tensor_backward, setup, 2) for setup in ("z1", "z2", "z3", "z2-fp16")),
        *((stepping_the_optimizer, setup, 1) for setup in STAGES),
        *((plain, f"{stage}-unmanaged", 2) for stage in STAGES),
        *((with_no_sync, setup, 1) for setup in ("z0", "z1")),
        *((coalesced, setup, 1) for setup in ("z1", "z2", "z3")),
    ],
)
def test_other_ways_to_drive_an_engine(loop, setup, gas):
    assert_as_stock(loop, setup, gas=gas, gradient_clipping=0.5)


@pytest.mark.parametrize("setup", [*BASIC, "z2-offload", "z3-offload", "z2-fp16", "z2-unmanaged"])
def test_logging_changes_no_loop(setup):
    # An earlier read makes ZeRO-0 and ZeRO-1 reduce early, which rounds differently.
    early = setup[1] in "23"

    def loop(engine):
        for number in range(6):
            backward_on(engine, number)
            if hasattr(engine, "grad_norm") and (number % 3 == 2 or (early and number % 3 == 0)):
                assert engine.grad_norm() > 0
                assert engine.get_grad(engine.module.last.bias).abs() > 0
                with engine.gathered_grads():
                    pass
            engine.step()

    assert_as_stock(loop, setup, gas=3, gradient_clipping=0.5)


@pytest.mark.parametrize("setup", STAGES)
def test_zero_grad_in_an_open_window_warns_once(setup):
    engine = make_engine(setup, gas=3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        zero_grad_before_each_backward(engine)
    assert sum("middle of an accumulation window" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("setup", STAGES)
@pytest.mark.parametrize("gas", [1, 2])
def test_step_raises_where_zero_grad_has_left_nothing(gas, setup):
    def loop(engine):
        backward_on(engine, 0)
        engine.zero_grad()
        if isinstance(engine, deepspeed.DeepSpeedEngine):
            with pytest.raises(dsdecouple.PhaseOrderError, match="nothing to apply"):
                engine.step()
        plain(engine)

    check(loop, setup, gas=gas)


@pytest.mark.parametrize("setup", [*STAGES, "z1-bf16-accum32", "z2-offload"])
def test_a_micro_batch_communicates_no_more_than_in_stock(setup):
    def traffic_of(finish):
        engine = make_engine(setup, gas=3)
        for number in range(9):  # ZeRO-3 first records the order of its modules.
            backward_on(engine, number)
            finish(engine)
        each = []
        for number in range(3):
            with Traffic() as traffic:
                backward_on(engine, number)
                finish(engine)
            each.append(traffic.collectives)
        engine.destroy()
        return each

    with stock():
        expected = traffic_of(lambda engine: engine.step())
    actual = traffic_of(lambda engine: update(engine, 1.0))
    assert actual[:2] == expected[:2]
    assert expected[2]
    assert len(actual[2]) <= len(expected[2]) + (setup in ("z0", "z1-bf16-accum32")) * 2


@pytest.mark.parametrize("setup", ["z1", "z2", "z3"])
def test_torch_clips_do_as_before_and_warn_once(setup):
    engine = make_engine(setup)
    backward_on(engine, 0)
    before = engine.grad_norm()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        norms = [torch.nn.utils.clip_grad_norm_(engine.parameters(), 0.01) for _ in range(2)]
    assert norms == [0, 0]
    assert engine.grad_norm() == before
    assert [str(warning.message).count("engine.clip_grad_norm_()") for warning in caught] == [1]


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("bucket", [40, 10_000])
def test_leaf_modules_in_a_coalesced_reduction(bucket):
    def with_a_leaf():
        model = nn.Sequential(nn.Linear(5, 5), models.Net().requires_grad_())
        deepspeed.utils.set_z3_leaf_modules(model, [models.Net])
        return model

    def loop(engine):
        for number in range(0, 4, 2):
            with getattr(engine, "coalesce_grad_reduction", contextlib.nullcontext)():
                backward_on(engine, number)
                backward_on(engine, number + 1)
            update(engine, 0.5)

    zero = {"reduce_bucket_size": bucket}
    assert_as_stock(coalesced, "z3", model=with_a_leaf, zero=zero)
    check(loop, "z3", model=leaves, zero=zero)  # The first one's input needs no gradient.


def test_zero_3_counts_each_modules_forwards_as_in_stock():
    def counts():
        engine = make_engine("z3")
        plain(engine)
        return [module.applied_pre_backward_ref_cnt for module in engine.module.modules()]

    with stock():
        expected = counts()
    assert counts() == expected == [0] * 6
