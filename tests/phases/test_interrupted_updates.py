"""Exceptions inside an update: PyTorch's result, or no update and no save until a checkpoint is loaded."""

import contextlib
from unittest import mock

import pytest
import torch

from dsdecouple import PhaseOrderError
from dsdecouple.devices import piecewise
from tests.harness import models
from tests.harness.parity import (
    assert_as_stock,
    assert_identical,
    backward_on,
    check,
    loss_on,
    make_engine,
    update,
    weights_of,
)
from tests.harness.reference import Reference

pytestmark = pytest.mark.ranks(2)


@contextlib.contextmanager
def interrupted_in_group(position):
    """Ctrl-C inside torch's Adam, as it turns to one of the groups of `models.adamw`."""
    decay = (0.05, 0.01)[position]

    def init_group(optimizer, group, *args, stock=torch.optim.AdamW._init_group):
        if group["weight_decay"] == decay and group["params"]:
            raise KeyboardInterrupt
        return stock(optimizer, group, *args)

    with mock.patch.object(torch.optim.AdamW, "_init_group", init_group), pytest.raises(KeyboardInterrupt):
        yield


@contextlib.contextmanager
def scheduler_past_its_end(engine):
    failing = mock.patch.object(engine.lr_scheduler, "step", side_effect=ValueError("too many steps"))
    with failing, pytest.raises(ValueError, match="too many steps"):
        yield


def train(engine, numbers, finish=update):
    for number in numbers:
        backward_on(engine, number)
        finish(engine)


def stock_step(engine):
    engine.step()


@pytest.mark.parametrize(
    ("setup", "finish"),
    [
        *((setup, update) for setup in ("z0-bf16", "z1", "z1-bf16-accum32", "z2-fp16", "z2-offload")),
        *((setup, update) for setup in ("z3", "z3-bf16-subgroups", "z3-offload")),
        *((setup, stock_step) for setup in ("z0-fp16", "z1-bf16-accum32", "z2", "z3")),
    ],
)
def test_updates_and_saves_are_refused_until_a_checkpoint_is_loaded(setup, finish, tmp_path):
    engine = make_engine(setup, optimizer=models.adamw, scheduler=models.decaying, wall_clock_breakdown=True)
    with mock.patch.object(piecewise, "_PIECE", 6):
        train(engine, range(2), finish)
        engine.save_checkpoint(tmp_path, "only")
        train(engine, range(2, 4), finish)
        unbroken = weights_of(engine)

        with interrupted_in_group(1):
            train(engine, [4], finish)
        engine.zero_grad()
        backward_on(engine, 5)
        left = weights_of(engine)
        for call in (
            lambda: finish(engine),
            engine.step,
            engine.optimizer.step,
            engine.optimizer.state_dict,
            lambda: engine.save_checkpoint(tmp_path, "only"),
            lambda: engine.save_16bit_model(tmp_path),
        ):
            with pytest.raises(PhaseOrderError, match=r"interrupted an update.*Load a checkpoint"):
                call()
        assert_identical(weights_of(engine), left)

        engine.zero_grad()
        engine.load_checkpoint(tmp_path, load_optimizer_states=False)
        with pytest.raises(PhaseOrderError, match="with its optimizer states"):
            engine.save_checkpoint(tmp_path, "only")
        engine.load_checkpoint(tmp_path)
        train(engine, range(2, 4), finish)
    assert_identical(weights_of(engine), unbroken)


def test_an_optimizer_without_a_wrapper_goes_on_as_in_pytorch():
    def loop(engine):
        train(engine, [0])
        with interrupted_in_group(1):
            train(engine, [1])
        engine.zero_grad()
        train(engine, [2, 3])

    check(loop, "z0", optimizer=models.adamw, wall_clock_breakdown=True)


def one_group(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2, weight_decay=0.05)


def test_a_stock_loop_with_one_group_goes_on_as_in_stock():
    def loop(engine):
        train(engine, [0], stock_step)
        with interrupted_in_group(0):
            train(engine, [1], stock_step)
        train(engine, [2, 3], stock_step)

    assert_as_stock(loop, "z2", optimizer=one_group)


@pytest.mark.parametrize("setup", ["z0-fp16", "z1-bf16-accum32", "z2", "z3"])
def test_zero_grad_drops_what_an_interrupted_stock_step_has_left(setup):
    def loop(engine):
        with interrupted_in_group(0):
            train(engine, [0], stock_step)
        engine.zero_grad()
        train(engine, [1, 2], update)

    check(loop, setup, optimizer=one_group)


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-bf16"])
def test_an_exception_before_any_weight_has_moved_costs_only_the_gradient(setup, tmp_path):
    def loop(engine):
        train(engine, [0])
        if not isinstance(engine, Reference):
            no_room = mock.patch("dsdecouple.devices.plain.fill", side_effect=torch.OutOfMemoryError)
            with no_room, pytest.raises(torch.OutOfMemoryError):
                train(engine, [1])
            with pytest.raises(PhaseOrderError, match=r"gradient is lost.*zero_grad"):
                engine.optimizer_step()
            engine.save_checkpoint(tmp_path)
            engine.zero_grad()
        train(engine, [2])

    check(loop, setup)


def test_a_stock_step_that_fails_before_the_optimizer_can_be_tried_again():
    def loop(engine):
        backward_on(engine, 0)
        no_room = mock.patch.object(engine.optimizer, "unscale_and_clip_grads", side_effect=MemoryError)
        with no_room, pytest.raises(MemoryError):
            engine.step()
        engine.step()

    assert_as_stock(loop, "z0-bf16")


@pytest.mark.parametrize("finish", [update, stock_step])
def test_a_run_that_ends_at_the_least_loss_scale_can_save(finish, tmp_path):
    fp16 = {"enabled": True, "initial_scale_power": 0, "hysteresis": 1, "min_loss_scale": 1}
    engine = make_engine("z2", fp16=fp16)
    engine.backward(loss_on(engine, 0) * torch.inf)
    with pytest.raises(Exception, match="already at minimum"):
        finish(engine)
    assert engine.save_checkpoint(tmp_path)


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-persistent"])
@pytest.mark.parametrize("fused", [False, True])
def test_an_exception_in_the_scheduler_comes_after_a_whole_update(setup, fused, tmp_path):
    def loop(engine):
        train(engine, [0])
        backward_on(engine, 1)
        engine.accumulation_boundary()
        with scheduler_past_its_end(engine):
            engine.step() if fused else engine.optimizer_step()
        if isinstance(engine, Reference) or not fused:  # DeepSpeed's step() zeroes first.
            engine.zero_grad()
        train(engine, [2])

    engine = check(loop, setup, scheduler=models.decaying, wall_clock_breakdown=True)
    assert (engine.global_steps, engine.global_samples) == (3, 12)
    assert engine.save_checkpoint(tmp_path)


def test_a_stock_loop_goes_on_after_an_exception_in_the_scheduler():
    def loop(engine):
        with scheduler_past_its_end(engine):
            train(engine, [0], stock_step)
        train(engine, [1, 2], stock_step)

    assert_as_stock(loop, "z2", scheduler=models.decaying)
