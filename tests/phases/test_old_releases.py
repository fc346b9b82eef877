"""Faults that only some supported releases of DeepSpeed have. On the others these loops simply work."""

import math
import warnings

import deepspeed
import deepspeed.comm
import pytest
import torch

import dsdecouple
from dsdecouple.requirements import is_before
from tests.harness.parity import (
    backward_on,
    check,
    loss_on,
    make_engine,
    refused,
    update,
    weights_of,
)
from tests.optimizers import zoo

pytestmark = [pytest.mark.ranks(2), pytest.mark.oldest]


def two_updates(engine):
    for number in range(2):
        backward_on(engine, number)
        update(engine)


@pytest.mark.parametrize("configuration", ["z1-fp16-accum32", "z1-bf16-accum32-offload"])
def test_fp32_accumulation_on_zero_1_is_right_or_refused(configuration):
    if is_before("0.19.8"):
        engine = make_engine(configuration)
        backward_on(engine, 0)
        refused(engine, dsdecouple.UnsupportedError, "grad_accum_dtype.*Use ZeRO-2", engine.optimizer_step)
    else:
        check(two_updates, configuration)


@pytest.mark.parametrize("setup", ["z1-scattered", "z2-scattered"])
def test_a_stock_loop_reduces_gradients_that_are_not_contiguous(setup):
    def loop(engine):
        backward_on(engine, 0)
        engine.step()

    check(loop, setup)


@pytest.mark.parametrize("setup", ["z2-bf16", "z3-bf16", "z2-fp16"])
def test_a_skipped_update_does_not_stop_stocks_next(setup):
    engine = make_engine(setup)
    engine.backward(loss_on(engine, 0) * math.nan)
    assert not engine.optimizer_step()
    engine.zero_grad()
    before = weights_of(engine)
    dsdecouple.disable()
    backward_on(engine, 1)
    engine.step()
    assert any(not torch.equal(weight, before[name]) for name, weight in weights_of(engine).items())


def test_a_reduction_leaves_the_optimizers_state_alone():
    engine = make_engine("z2", optimizer=zoo.adafactor)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="optimizer.state")
        two_updates(engine)
    assert all(engine.basic_optimizer.state.values())


def test_gathered_parameters_waits_for_every_gather():
    engine, handles = make_engine("z3"), []
    gather = deepspeed.comm.all_gather_into_tensor

    class Noting:
        def __init__(self, *args, **kwargs):
            self.handle, self.is_awaited = gather(*args, **kwargs), False
            handles.append(self)

        def wait(self):
            self.is_awaited = True
            self.handle.wait()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deepspeed.comm, "all_gather_into_tensor", Noting)
        with deepspeed.zero.GatheredParameters(list(engine.parameters())):
            assert handles
            assert all(each.is_awaited for each in handles) or torch.distributed.get_backend() == "nccl"
