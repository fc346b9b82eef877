"""Every order, read and edit, in every configuration."""

import pytest

from tests.gradients import loops
from tests.harness import models
from tests.harness.parity import check
from tests.harness.setups import EVERY, VARIANTS
from tests.phases import loops as orders


def check_each(all_loops, setup, **options):
    for loop in all_loops:
        try:
            check(loop, setup, **options).destroy()
        except Exception as error:
            raise AssertionError(f"in {loop.__name__}: {error}") from error


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", VARIANTS)
def test_orders(setup):
    check_each(orders.LOOPS, setup, gas=2, scheduler=models.decaying)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", EVERY)
def test_reads_and_edits(setup):
    check_each(loops.LOOPS, setup, gas=2)


@pytest.mark.parametrize("setup", ["z0-bf16", "z1-bf16-accum32", "z2", "z2-offload", "z3", "z3-offload"])
@pytest.mark.parametrize("world", [1, 3])
def test_reads_and_edits_on_one_and_three_ranks(world, setup):
    check_each(loops.LOOPS, setup, gas=2)
