"""What whole gradients cost in collectives, and when their memory is freed."""

import gc
import weakref

import pytest
import torch
from torch import nn

import dsdecouple
from tests.dot_grads.loops import grads_of
from tests.harness import models
from tests.harness.parity import backward_on, is_released, make_engine
from tests.harness.setups import BASIC, FP16, device
from tests.harness.traffic import Traffic

pytestmark = pytest.mark.ranks(2)


class Tensors(nn.Module):
    """One module, so that ZeRO-3's own gathers do not grow with the count either."""

    def __init__(self, count):
        super().__init__()
        for number in range(count):
            self.register_parameter(f"tensor{number}", nn.Parameter(torch.ones(3, 5)))

    def forward(self):
        return sum(param.square().sum() for param in self.parameters())


def collectives_for(count, setup, work):
    large = {"reduce_bucket_size": 10_000, "stage3_prefetch_bucket_size": 10_000}
    engine = make_engine(setup, lambda: Tensors(count), models.plain_sgd, gas=2, zero=large)
    for _ in range(2):
        engine.backward(engine())
        with Traffic() as traffic:
            engine.accumulation_boundary(force=True)
            work(engine)
            assert engine.optimizer_step()
            engine.zero_grad()
    return len(traffic.collectives)


def assert_whole(engine):
    assert all(param.shape == param.grad.shape == (3, 5) for param in engine.module.parameters())


@pytest.mark.parametrize("setup", ["z1", "z2-bf16", "z3", "z3-fp16", "z3-offload-params"])
@pytest.mark.parametrize("way", ["gathered_grads", "opt-in"])
def test_40_small_tensors_take_as_many_collectives_as_4(way, setup):
    def in_the_block(engine):
        with engine.gathered_grads():
            assert_whole(engine)

    if way == "opt-in":
        dsdecouple.enable("grads")
    work = assert_whole if way == "opt-in" else in_the_block
    assert collectives_for(40, setup, work) == collectives_for(4, setup, work)


@pytest.mark.parametrize("setup", [*BASIC, *FP16])
def test_a_look_makes_no_collective(setup):
    dsdecouple.enable("grads")
    engine = make_engine(setup)
    backward_on(engine, 0)
    with Traffic() as traffic:
        assert len(grads_of(engine)) == 7
        assert engine.module.first.weight.shape == (7, 5)
    assert traffic.collectives == []


@pytest.mark.parametrize("setup", ["z1", "z2-bf16", "z3", "z3-fp16-offload"])
def test_the_update_frees_the_weights_and_zero_grad_the_gradients(setup):
    dsdecouple.enable("grads")
    engine = make_engine(setup, gas=2)
    weight = engine.module.first.weight
    backward_on(engine, 0)
    assert not engine.accumulation_boundary()
    backward_on(engine, 1)
    assert weight.grad.device.type == device().type
    storage = weakref.ref(weight.grad.untyped_storage())
    assert engine.optimizer_step()
    assert is_released(weight) == setup.startswith("z3")
    assert storage() is not None
    gc.disable()
    try:
        engine.zero_grad()
        assert storage() is None
    finally:
        gc.enable()
