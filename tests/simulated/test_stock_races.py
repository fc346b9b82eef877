"""The races that the simulated device lets pass are there without the layer."""

import pytest

from tests.harness.parity import backward_on, make_engine, stock
from tests.harness.simulated import counting
from tests.harness.simulated.stock_races import KNOWN

pytestmark = pytest.mark.simulated

SETUPS = {"a gather does not wait for the step": "z3"}


@pytest.mark.parametrize("name", KNOWN)
def test_stock_has_it(name):
    with stock(), counting() as counts:
        engine = make_engine(SETUPS[name])
        for number in range(4):
            backward_on(engine, number)
            engine.step()
        engine.destroy()
    assert name in counts.stock_races
