"""DeepSpeed's own Adams, which it compiles on first use. The reference takes torch's."""

import pytest
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder

from tests.gradients import loops
from tests.harness import models
from tests.harness.ops import CAN_COMPILE, compile_quickly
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
from tests.phases import loops as orders

pytestmark = [
    pytest.mark.ranks(2, timeout=400),
    pytest.mark.skipif(not CAN_COMPILE, reason="needs c++ and ninja"),
]


@pytest.mark.parametrize(
    ("kind", "setup"),
    [
        *((DeepSpeedCPUAdam, f"{setup}-offload") for setup in ("z1", "z2-bf16", "z3", "z3-fp16-growing")),
        *((FusedAdam, setup) for setup in ("z0-bf16", "z0-fp16-growing")),
    ],
)
def test_orders_and_edits(kind, setup):
    compile_quickly(FusedAdamBuilder if kind is FusedAdam else CPUAdamBuilder)

    def optimizer(model):
        return kind(models.groups_of(model), lr=0.01, eps=1e-2)

    def whole_groups(engine):
        # Adam's step count is per flat group, so only whole groups can be left out and come back.
        for number, group in enumerate([0, 0, 1, 0]):
            backward_on(engine, number, inputs=models.groups_of(engine.module)[group]["params"])
            update(engine)

    for loop in (
        orders.all_four_phases,
        orders.short_window,
        orders.nan_batch,
        orders.no_zero_grad,
        loops.reads_everywhere,
        loops.edits_everywhere,
        whole_groups,
    ):
        reference = make_reference(setup, gas=2, optimizer=models.adamw)
        engine = make_engine(setup, gas=2, optimizer=optimizer)
        assert isinstance(engine.basic_optimizer, kind)
        assert not isinstance(engine.optimizer, torch.optim.Optimizer)
        start = weights_of(reference)
        assert_close(loop(engine), loop(reference), tolerance_of(setup), loop.__name__)
        assert_same_changes(engine, reference, start, tolerance_of(setup))
        engine.destroy()
