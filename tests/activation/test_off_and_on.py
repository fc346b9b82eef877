"""An engine goes on after `disable()` and `enable()` as if the layer had never been off."""

import contextlib
import gc
import math
import warnings
import weakref

import deepspeed
import pytest
import torch
from deepspeed.utils.debug import debug_clear_module_and_param_names

import dsdecouple
from dsdecouple import PhaseOrderError
from dsdecouple.requirements import is_before
from tests.branches import routes
from tests.harness import models
from tests.harness.parity import (
    assert_as_stock,
    assert_identical,
    backward_on,
    check,
    loss_on,
    make_engine,
    refused,
    stock,
    update,
    weights_of,
)
from tests.harness.setups import STAGES, config_for
from tests.optimizers import zoo
from tests.optimizers.twins import Twins, some_parts
from tests.phases.test_interrupted_updates import interrupted_in_group, stock_step, train

pytestmark = pytest.mark.ranks(2)


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def off_and_on():
    with quietly(), stock():
        pass


@pytest.mark.parametrize("setup", ["z1", "z3"])
def test_a_loop_of_step_stays_driven(setup):
    def loop(engine):
        engine.start_phases()
        for number in range(4):
            train(engine, [number], stock_step)
            off_and_on()

    check(loop, setup, optimizer=zoo.adafactor)


@pytest.mark.parametrize("setup", ["z0", "z2", "z3"])
def test_ranks_can_still_take_different_branches(setup):
    def loop(engine):
        engine.start_phases()
        for number, own in enumerate(routes.APART[:5]):
            engine.backward(routes.loss_on(engine, number, own))
            engine.step()
            off_and_on()

    check(loop, setup, model=routes.Routed, optimizer=models.adamw)


@pytest.mark.parametrize("setup", ["z0", "z0-fp16", "z2", "z3"])
def test_gradients_of_zeros_stay(setup):
    def loop(engine):
        engine.start_phases()
        for number, route in enumerate(("vab", "", "y")):
            engine.backward(routes.loss_on(engine, number, [route]))
            engine.optimizer_step()
            engine.zero_grad(set_to_none=False)
            off_and_on()

    check(loop, setup, model=routes.Routed)


@pytest.mark.parametrize("name", ["Adam", "Adafactor"])
def test_a_save_right_afterwards_has_the_whole_state(name, tmp_path):
    twins = Twins("z2", zoo.make(name)).train(range(3), some_parts)
    off_and_on()
    twins.engine.save_checkpoint(tmp_path)
    twins.engine.destroy()
    twins.engine = make_engine("z2", optimizer=zoo.make(name))
    twins.engine.load_checkpoint(tmp_path)
    twins.train(range(3, 5), some_parts).check()


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-bf16-persistent"])
def test_weights_that_are_edited_meanwhile(setup):
    def loop(engine):
        train(engine, [0])
        with stock():
            engine.module.last.weight.data.mul_(0.5)
        train(engine, [1])

    check(loop, setup)


def test_the_last_skip_is_still_known():
    engine = make_engine("z2")
    engine.backward(loss_on(engine, 0) * math.nan)
    with quietly():
        update(engine)
    skipped = engine.last_skipped_update()
    off_and_on()
    assert skipped is not None
    assert engine.last_skipped_update() == skipped


@pytest.mark.parametrize(("setup", "finish"), [("z0-bf16", update), ("z2", stock_step), ("z3", update)])
def test_an_interrupted_update_holds_until_a_load_by_stock(setup, finish, tmp_path):
    engine = make_engine(setup, optimizer=models.adamw)
    train(engine, [0], finish)
    engine.save_checkpoint(tmp_path, "good")
    train(engine, [1], finish)
    unbroken = weights_of(engine)
    with interrupted_in_group(1):
        train(engine, [2], finish)

    off_and_on()
    with pytest.raises(PhaseOrderError, match="interrupted an update"):
        engine.save_checkpoint(tmp_path, "good")
    with stock():
        engine.load_checkpoint(tmp_path, load_optimizer_states=False)
    with pytest.raises(PhaseOrderError, match="interrupted an update"):
        engine.save_checkpoint(tmp_path, "good")

    with stock():
        engine.load_checkpoint(tmp_path)
    train(engine, [1], finish)
    assert_identical(weights_of(engine), unbroken)


def optimizers_step(engine):
    engine.optimizer.step()


@pytest.mark.parametrize("finish", [stock_step, optimizers_step])
def test_stocks_updates_of_flat_shards_are_refused_until_a_load(finish, tmp_path):
    twins = Twins("z2", zoo.adafactor).train(range(2))
    engine = twins.engine
    engine.save_checkpoint(tmp_path)
    with quietly(), stock():
        train(engine, [2], finish)
    backward_on(engine, 3)
    for call in (engine.step, lambda: engine.save_checkpoint(tmp_path)):
        with pytest.raises(PhaseOrderError, match=r"flat shards.*Load a checkpoint"):
            call()
    engine.zero_grad()
    engine.load_checkpoint(tmp_path)
    twins.train(range(2, 4)).check()


def test_a_load_of_weights_alone_leaves_the_state(tmp_path):
    twins = Twins("z2", zoo.adafactor).train(range(2))
    twins.engine.global_steps += 7  # As another run's checkpoint would have it.
    twins.engine.save_checkpoint(tmp_path)
    twins.engine.global_steps -= 7
    with quietly(), stock():
        twins.engine.load_checkpoint(tmp_path, load_optimizer_states=False)
    twins.train(range(2, 4)).check()


@pytest.mark.parametrize("setup", ["z0-bf16", "z2"])
def test_a_first_phase_call_after_a_load_by_stock(setup, tmp_path):
    saved = make_engine(setup)
    train(saved, range(2))
    saved.save_checkpoint(tmp_path)
    train(saved, [2])
    engine = make_engine(setup)
    with stock():
        engine.load_checkpoint(tmp_path)
    train(engine, [2])
    assert_identical(weights_of(engine), weights_of(saved))


@pytest.mark.parametrize("setup", [*STAGES, "z1-bf16-accum32", "z2-offload"])
def test_a_gradient_that_stock_has_left_is_refused_until_zero_grad(setup):
    def loop(engine):
        train(engine, [0])
        with stock():
            backward_on(engine, 1)
        for call in (engine.step, engine.grad_norm):
            refused(engine, PhaseOrderError, r"while dsdecouple was off.*zero_grad", call)
        engine.zero_grad()
        train(engine, [2], stock_step)

    check(loop, setup)


@pytest.mark.parametrize("setup", ["z1", "z2-offload", "z3"])
def test_a_stock_loop_keeps_its_bits_if_the_layer_comes_in_mid_window(setup):
    def loop(engine):
        is_on = hasattr(engine, "optimizer_step")
        for number in range(6):
            if is_on and number in (0, 5):
                dsdecouple.disable()
            backward_on(engine, number)
            if is_on:
                dsdecouple.enable("engine")
            engine.step()

    assert_as_stock(loop, setup, gas=3)


def test_an_assigned_gradient_is_not_dropped():
    def loop(engine):
        engine.start_phases()
        engine.set_grad(engine.module.last.bias, torch.ones(1))
        refused(engine, PhaseOrderError, "between updates", dsdecouple.disable)
        engine.optimizer_step()

    check(loop, "z2")


@pytest.mark.parametrize("is_on", [False, True])
def test_a_dropped_engine_is_freed(is_on):
    engine = make_engine("z0-bf16", optimizer=zoo.adafactor)
    train(engine, [0])
    dsdecouple.disable()
    if is_on:
        dsdecouple.enable("engine")
    reference = weakref.ref(engine)
    del engine
    debug_clear_module_and_param_names()  # In DeepSpeed 0.19.6 these hold the last model.
    gc.collect()
    assert reference() is None


@pytest.mark.skipif(is_before("0.20"), reason="that release keeps no record of destroy()")
def test_a_conflict_ends_with_an_engine_that_is_destroyed_meanwhile():
    engine = make_engine("z0")
    other, *_ = deepspeed.initialize(None, engine.module, models.sgd(engine.module), config=config_for("z1"))
    with pytest.raises(dsdecouple.UnsupportedError, match="two engines"):
        engine.start_phases()
    with stock():
        other.destroy()
    assert engine.optimizer_step() is False
