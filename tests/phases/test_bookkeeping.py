"""Counters, thresholds, monitors and the optimizer's own methods."""

import csv
import math
import warnings

import pytest
import torch
import torch.distributed as dist

import dsdecouple
from tests.harness import models
from tests.harness.parity import (
    assert_close,
    assert_identical,
    backward_on,
    check,
    loss_on,
    make_engine,
    stock,
    update,
    weights_of,
)
from tests.harness.reference import Reference
from tests.harness.setups import BASIC, STAGES

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("setup", BASIC)
def test_counters_follow_what_happened(setup):
    engine = make_engine(setup, gas=2, scheduler=models.decaying)

    def counters():
        applied = engine.was_step_applied()
        return engine.global_steps, engine.global_samples, engine.skipped_steps, applied

    backward_on(engine, 0)
    assert update(engine) is None
    assert counters() == (0, 0, 0, False)
    backward_on(engine, 1)
    norm, applied = update(engine, 0.1)
    assert applied is True
    assert counters() == (1, 8, 0, True)
    assert (norm.shape, norm.dtype) == ((), torch.float32)
    assert float(engine.get_global_grad_norm()) == pytest.approx(norm.item())

    backward_on(engine, 2)
    assert engine.accumulation_boundary(force=True) is True
    assert engine.optimizer_step()
    engine.zero_grad()
    assert counters() == (2, 12, 0, True)

    weights, lr = weights_of(engine), engine.get_lr()
    # On one rank only.
    engine.backward(loss_on(engine, 3) * (math.nan if dist.get_rank() == 1 else 1.0))
    assert engine.optimizer_step() is False
    engine.zero_grad()
    assert counters() == (3, 16, 1, False)
    assert engine.get_global_grad_norm() == math.inf

    assert engine.optimizer_step() is False
    assert counters() == (3, 16, 1, False)
    assert engine.get_lr() == lr
    assert_identical(weights_of(engine), weights)


@pytest.mark.parametrize("setup", ["z0", "z2"])
@pytest.mark.parametrize("stated", [None, 0, 0.25])
def test_only_a_written_threshold_is_the_default(stated, setup):
    def loop(engine):
        engine.backward(loss_on(engine, 0) * 3)
        before = engine.clip_grad_norm_()
        assert before > 1
        assert_close(engine.grad_norm(), stated or before, 1e-5)
        engine.optimizer_step()

    check(loop, setup, gradient_clipping=stated)


@pytest.mark.parametrize("setup", STAGES)
@pytest.mark.parametrize("stated", [None, 0.25])
def test_step_clips_unless_the_loop_has(stated, setup):
    def loop(engine):
        for number, threshold in enumerate([math.inf, 30.0, math.inf]):
            engine.backward(loss_on(engine, number) * 3)
            engine.clip_grad_norm_(threshold)
            engine.step()

    check(loop, setup, gradient_clipping=stated)


@pytest.mark.parametrize(("stated", "clips", "count"), [(0.5, False, 1), (0.5, True, 0), (None, False, 0)])
def test_an_unused_threshold_warns_once(stated, clips, count):
    engine = make_engine("z2", gradient_clipping=stated)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in range(2):
            backward_on(engine, number)
            engine.clip_grad_norm_(2.0 if clips else math.inf)
            engine.optimizer_step()
    assert sum("gradient_clipping" in str(warning.message) for warning in caught) == count


@pytest.mark.parametrize("setup", STAGES)
def test_step_does_only_what_is_lacking(setup):
    engine = make_engine(setup, gas=2)
    for number in range(4):
        backward_on(engine, number)
        if engine.accumulation_boundary():
            engine.optimizer_step()
        engine.step()
    assert (engine.global_steps, engine.micro_steps, engine.grad_norm()) == (2, 4, 0)


@pytest.mark.parametrize("setup", STAGES)
def test_the_boundary_follows_the_one_that_is_set(setup):
    def loop(engine):
        for number, last in enumerate([False, False, True, True]):
            if isinstance(engine, Reference):
                backward_on(engine, number)
            else:
                engine.set_gradient_accumulation_boundary(last and number == 3)
                backward_on(engine, number)
                engine.set_gradient_accumulation_boundary(last)
                assert engine.accumulation_boundary() is last
            if last:
                engine.optimizer_step()
                engine.zero_grad()

    check(loop, setup, gas=2)


@pytest.mark.parametrize("setup", [*STAGES, "z2-offload", "z3-offload"])
def test_unmanaged_accumulation(setup):
    def loop(engine):
        for count in (3, 1, 2):
            for number in range(count):
                backward_on(engine, number)
            assert engine.accumulation_boundary(force=isinstance(engine, Reference))
            engine.clip_grad_norm_(0.5)
            engine.step()

    assert check(loop, f"{setup}-unmanaged", gas=2).global_samples == 6 * 4


@pytest.mark.parametrize("setup", BASIC)
@pytest.mark.parametrize("which", ["optimizer", "basic_optimizer"])
def test_the_optimizer_steps_and_zeroes_through_the_engine(which, setup):
    def loop(engine):
        optimizer = getattr(engine, which, engine.optimizer)
        scheduler = models.decaying(getattr(engine, "basic_optimizer", optimizer))
        for number in range(6):
            backward_on(engine, number)
            if engine.accumulation_boundary():
                if number != 3:
                    optimizer.step()
                    scheduler.step()
                optimizer.zero_grad()

    check(loop, setup, gas=2)


@pytest.mark.parametrize("setup", STAGES)
def test_zero_grad_on_the_model_and_on_a_part_of_it(setup):
    def loop(engine):
        for number in range(4):
            backward_on(engine, number)
            engine.accumulation_boundary()
            if number == 1:
                engine.module.first.zero_grad()
            engine.optimizer_step()
            engine.module.zero_grad()

    check(loop, setup)


def test_a_zero_grad_that_zero_has_ignored_is_reported():
    def loop(engine):
        backward_on(engine, 0)
        engine.module.zero_grad()
        backward_on(engine, 1)
        if not isinstance(engine, Reference):
            with pytest.raises(dsdecouple.PhaseOrderError, match=r"engine\.zero_grad\(\)"):
                engine.accumulation_boundary()
        engine.zero_grad()
        backward_on(engine, 2)
        update(engine)

    check(loop, "z2")


def test_a_parameter_group_can_be_added_without_zero():
    def loop(engine):
        for number in range(3):
            backward_on(engine, number)
            engine.clip_grad_norm_(0.5, params=[group["params"] for group in engine.optimizer.param_groups])
            update(engine)
            if number == 0:
                engine.optimizer.add_param_group({"params": list(engine.module.first.parameters())})

    check(loop, "z0", optimizer=lambda model: models.sgd(model.last))


@pytest.mark.parametrize("setup", ["z0", "z2"])
def test_the_monitor_gets_what_it_gets_in_stock(setup, tmp_path):
    def events(name, finish):
        monitor = {"enabled": True, "output_path": str(tmp_path), "job_name": name}
        engine = make_engine(setup, gas=2, scheduler=models.decaying, csv_monitor=monitor)
        for number in range(4):
            backward_on(engine, number)
            finish(engine)
        engine.destroy()
        dist.barrier()
        files = sorted((tmp_path / name).glob("*.csv"))
        return {file.name: list(csv.reader(file.read_text().splitlines()))[1:] for file in files}

    with stock():
        expected = events("stock", lambda engine: engine.step())
    assert expected
    assert events("phases", update) == expected


@pytest.mark.parametrize("setup", STAGES)
def test_timers_run(setup):
    engine = make_engine(setup, gas=2, wall_clock_breakdown=True, timers=None)
    for number in range(4):
        backward_on(engine, number, inputs=engine if number % 2 else None)
        update(engine)
    assert (engine.tput_timer.micro_step_count, engine.tput_timer.global_step_count) == (4, 2)
    assert all(engine.get_wall_clock_timers()[name] > 0 for name in ("fwd", "bwd", "step"))


@pytest.mark.parametrize("setup", BASIC)
def test_the_layer_can_be_switched_between_updates(setup):
    def loop(engine):
        backward_on(engine, 0)
        engine.optimizer_step()  # And the gradient is left where it is.
        if isinstance(engine, Reference):
            engine.zero_grad()
        with stock():
            assert isinstance(engine, Reference) or not hasattr(engine, "optimizer_step")
            for number in (1, 2):
                backward_on(engine, number)
                engine.step()
        for number in (3, 4):
            backward_on(engine, number)
            update(engine, 0.2)

    check(loop, setup, gas=2)


@pytest.mark.parametrize("setup", ["z0-bf16", "z0-fp16"])
def test_the_step_that_stock_takes_at_set_up_does_not_count(setup):
    def loop(engine):
        backward_on(engine, 0)
        update(engine)

    check(loop, setup, optimizer=models.adamw)


def test_an_optimizers_own_method_is_not_taken_for_the_wrappers():
    class Mine(torch.optim.SGD):
        def _update_scale(self, factor):
            self.param_groups[0]["lr"] *= factor

    def loop(engine):
        for number in range(2):
            backward_on(engine, number)
            update(engine)

    check(loop, "z0", optimizer=lambda model: Mine(model.parameters(), lr=0.05))
