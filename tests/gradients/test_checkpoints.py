"""Checkpoints move freely between runs with and without the layer."""

import math

import pytest
import torch

from dsdecouple import UnsupportedError
from dsdecouple.requirements import is_before
from tests.harness import models
from tests.harness.parity import (
    assert_identical,
    assert_same_changes,
    backward_on,
    check,
    loss_on,
    make_engine,
    make_reference,
    stock,
    update,
    weights_of,
)
from tests.harness.reference import Reference
from tests.harness.setups import BASIC, tolerance_of

pytestmark = pytest.mark.ranks(2)

OPTIONS = {"gas": 2, "optimizer": models.adamw, "scheduler": models.decaying, "gradient_clipping": 0.5}
SETUPS = [*BASIC, "z2-fp16", "z1-bf16-accum32", "z2-offload", "z3-offload"]


def by_step(engine, numbers):
    for number in numbers:
        backward_on(engine, number)
        engine.step()


def by_phases(engine, numbers):
    for number in numbers:
        backward_on(engine, number)
        update(engine)


def odd_windows(engine):
    """A whole one, one that overflows, a short one, and one that the loop skips."""
    by_phases(engine, range(2))
    for factor, applies in [(math.nan, True), (1.0, True), (1.0, False)]:
        engine.backward(loss_on(engine, 2) * factor)
        engine.accumulation_boundary(force=True)
        engine.clip_grad_norm_()
        if applies:
            engine.optimizer_step()
        engine.zero_grad()


def counters(engine):
    return engine.global_steps, engine.global_samples, engine.skipped_steps, engine.get_lr()


@pytest.mark.parametrize("setup", SETUPS)
def test_stock_resumes_a_run_of_the_phases(setup, tmp_path):
    reference = make_reference(setup, **OPTIONS)
    start = weights_of(reference)
    odd_windows(reference)
    by_step(reference, range(4, 8))

    engine = make_engine(setup, **OPTIONS)
    odd_windows(engine)
    engine.save_checkpoint(tmp_path)
    by_phases(engine, range(4, 8))
    with stock():
        resumed = make_engine(setup, seed=9, **OPTIONS)
        resumed.load_checkpoint(tmp_path)
        by_step(resumed, range(4, 8))
    assert counters(resumed) == counters(engine)
    assert counters(engine)[:3] == (5, 32, 1)
    assert_same_changes(resumed, reference, start, tolerance_of(setup))


@pytest.mark.parametrize("setup", SETUPS)
def test_the_phases_resume_a_stock_run(setup, tmp_path):
    with stock():
        unbroken = make_engine(setup, **OPTIONS)
        start = weights_of(unbroken)
        by_step(unbroken, range(2))
        unbroken.save_checkpoint(tmp_path)
        by_step(unbroken, range(2, 6))
    resumed = make_engine(setup, seed=9, **OPTIONS)
    resumed.load_checkpoint(tmp_path)
    by_phases(resumed, range(2, 6))
    assert counters(resumed) == counters(unbroken)
    start = {name: weight for name, weight in start.items() if "frozen" not in name}
    assert_same_changes(resumed, unbroken, start, tolerance_of(setup))


@pytest.mark.parametrize("setup", ["z0-bf16", "z0-fp16-growing", "z2-fp16-growing", "z3-fp16-growing"])
@pytest.mark.parametrize("saved_after", [0, 4])
def test_the_phases_resume_to_the_same_bits(saved_after, setup, tmp_path):
    unbroken = make_engine(setup, **OPTIONS)
    by_phases(unbroken, range(saved_after))
    unbroken.save_checkpoint(tmp_path)
    by_phases(unbroken, range(4, 10))
    resumed = make_engine(setup, seed=9, **OPTIONS)
    resumed.load_checkpoint(tmp_path)
    by_phases(resumed, range(4, 10))
    assert_identical(weights_of(resumed), weights_of(unbroken))


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_adagrad_which_zero_builds_anew_follows_its_scheduler(setup, tmp_path):
    def loop(engine):
        for number in range(4):
            backward_on(engine, number)
            update(engine)
            if number == 1 and not isinstance(engine, Reference):
                engine.save_checkpoint(tmp_path)
                engine.load_checkpoint(tmp_path)

    def adagrad(groups):
        return lambda model: torch.optim.Adagrad(groups(model), lr=0.05, eps=0.1)

    check(loop, setup, optimizer=adagrad(torch.nn.Module.parameters), scheduler=models.decaying)
    if is_before("0.20"):
        with pytest.raises(UnsupportedError, match="Adagrad"):
            make_engine(setup, optimizer=adagrad(models.groups_of)).optimizer_step()
    else:
        check(loop, setup, optimizer=adagrad(models.groups_of), scheduler=models.decaying)
