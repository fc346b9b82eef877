"""`start_phases()`: a phase call that does nothing else."""

import pytest

from dsdecouple import PhaseOrderError, UnsupportedError
from tests.harness import models
from tests.harness.parity import assert_identical, backward_on, check, make_engine, weights_of

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("setup", ["z0", "z0-bf16", "z1", "z2", "z3-bf16"])
def test_the_first_window_is_pytorchs(setup):
    """A stock loop keeps the first gradient here, and on ZeRO-0 in bf16 has taken a step of Adam already."""

    def loop(engine):
        engine.start_phases()
        for number in range(4):
            backward_on(engine, number)
            engine.step()
            if number == 0:
                engine.module.zero_grad()

    check(loop, setup, gas=2, optimizer=models.adamw)


@pytest.mark.parametrize("setup", ["z0", "z2", "z3"])
def test_in_the_middle_of_a_window_it_keeps_the_gradient_and_the_count(setup):
    def loop(engine):
        boundaries = []
        for number in range(3):
            backward_on(engine, number)
            engine.start_phases()
            engine.start_phases()
            boundaries.append(engine.accumulation_boundary())
        engine.optimizer_step()
        return boundaries

    check(loop, setup, gas=3)


def test_it_moves_no_weight_and_no_counter():
    engine = make_engine("z2-bf16", gas=2, scheduler=models.decaying)
    before = weights_of(engine), engine.get_lr()
    assert engine.start_phases() is None
    assert (engine.micro_steps, engine.global_steps, engine.skipped_steps) == (0, 0, 0)
    assert engine.get_lr() == before[1]
    assert_identical(weights_of(engine), before[0])


def test_it_refuses_what_the_other_phases_do():
    with pytest.raises(UnsupportedError, match=r"start_phases\(\) needs an engine with an optimizer"):
        make_engine("z0", optimizer=None).start_phases()
    engine = make_engine("z0")
    with engine.no_sync(), pytest.raises(PhaseOrderError, match=r"start_phases\(\).*no_sync"):
        engine.start_phases()
