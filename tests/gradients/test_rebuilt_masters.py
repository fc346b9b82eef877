"""Master weights that are built again from whole weights by name."""

import pytest

from dsdecouple.state import registry
from tests.harness.parity import (
    assert_close,
    assert_same_changes,
    backward_on,
    make_engine,
    make_reference,
    update,
    weights_of,
)
from tests.harness.setups import tolerance_of


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "setup",
    [
        "z0",
        "z0-bf16",
        "z1-bf16-accum32",
        "z2-roundrobin",
        "z2-bf16-offload",
        "z3-subgroups",
        "z3-bf16-persistent",
    ],
)
def test_training_goes_on_from_the_given_weights(setup):
    engine, reference = make_engine(setup), make_reference(setup, seed=1)
    frozen = weights_of(engine)
    for name, param in reference.module.frozen.named_parameters("frozen"):
        param.data.copy_(frozen[name])
    start = weights_of(reference)
    engine.start_phases()
    registry.controller_of(engine).store.masters.rebuild(start.__getitem__)
    assert_close(weights_of(engine), start, 0)
    for number in range(2):
        for each in (engine, reference):
            backward_on(each, number)
            update(each)
    assert_same_changes(engine, reference, start, tolerance_of(setup))
