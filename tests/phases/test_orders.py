"""Each order of the phases gives plain PyTorch's weights."""

import pytest

from tests.harness import models
from tests.harness.parity import check
from tests.harness.setups import BASIC, STAGES
from tests.phases import loops


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", BASIC)
@pytest.mark.parametrize("loop", loops.LOOPS)
def test_order(loop, setup):
    check(loop, setup, gas=2, scheduler=models.decaying)


@pytest.mark.parametrize("setup", BASIC)
@pytest.mark.parametrize("loop", [loops.all_four_phases, loops.short_window, loops.nan_batch])
@pytest.mark.parametrize("world", [1, 3])
def test_order_on_one_and_three_ranks(world, loop, setup):
    check(loop, setup, gas=2, scheduler=models.decaying)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", STAGES)
@pytest.mark.parametrize("gas", [1, 3])
@pytest.mark.parametrize("loop", [loops.several_backwards, loops.clip_then_step, loops.short_window])
def test_order_with_adamw_and_other_windows(loop, gas, setup):
    check(loop, setup, gas=gas, optimizer=models.adamw)
