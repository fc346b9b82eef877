"""Unfreezing, new groups and new modules give one process's result."""

import pytest

from tests.changes import loops
from tests.harness import models
from tests.harness.parity import check
from tests.harness.setups import BASIC, EVERY

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("setup", EVERY)
def test_unfreezing(setup):
    check(loops.unfreezing, setup, model=loops.Staged, optimizer=models.adamw, scheduler=models.decaying)


@pytest.mark.parametrize("setup", EVERY)
def test_adding_groups(setup):
    check(loops.adding_groups, setup, model=loops.Staged, optimizer=loops.trained_only)


@pytest.mark.parametrize("setup", [*BASIC, "z0-fp16", "z1-bf16-accum32", "z2-offload", "z3-subgroups"])
def test_wholly_frozen_groups(setup):
    check(loops.unfreezing, setup, model=loops.Staged, optimizer=loops.by_layer, scheduler=models.decaying)


@pytest.mark.parametrize("setup", BASIC)
@pytest.mark.parametrize(
    "loop",
    [
        loops.switching,
        loops.before_the_first_update,
        loops.zeroing_after_the_forward,
        loops.past_the_engine,
        loops.between_backward_and_update,
        loops.taking_one_out,
        loops.holding_views,
    ],
)
def test_at_other_times(loop, setup):
    check(loop, setup)


@pytest.mark.parametrize("setup", [*BASIC, "z2-fp16", "z2-offload", "z3-offload"])
def test_in_mid_window(setup):
    check(loops.in_mid_window, setup, gas=2)


@pytest.mark.parametrize("setup", BASIC)
def test_a_group_that_is_added_frozen(setup):
    check(loops.adding_a_frozen_group, setup, optimizer=loops.trained_only)


@pytest.mark.parametrize("setup", [*BASIC, "z3-offload-params", "z3-persistent", "z2-autocast"])
def test_a_new_module(setup):
    check(loops.adding_a_module, setup, optimizer=loops.trained_only)


@pytest.mark.parametrize("setup", ["z2", "z3", "z3-bf16", "z3-persistent"])
def test_around_evaluations_in_inference_mode(setup):
    check(loops.around_evaluations, setup)
