"""The `isolate` opt-in."""

import logging
import logging.handlers

import pytest
import torch
import torch.distributed as dist

import dsdecouple
from tests.engines import loops
from tests.engines.loops import generator_loss, pair
from tests.engines.test_checkpointing import checkpointed, without_checkpoints_in_the_reference
from tests.harness.parity import batch, check_many, make_engine
from tests.harness.reference import Reference
from tests.harness.setups import STAGES, device

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("setup", [*STAGES, "z2-fp16"])
@pytest.mark.parametrize("kind", [None, "torch-reentrant"])
def test_a_stock_gan_needs_no_edit(kind, setup):
    dsdecouple.enable("isolate")
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("dsdecouple").addHandler(log)

    def loop(g, d):
        weight = torch.ones((), device=device(), requires_grad=True)

        def backward(engine, loss):
            engine.backward(loss, **({"inputs": [engine, weight]} if isinstance(engine, Reference) else {}))
            engine.step()

        for number in range(4):
            backward(g, generator_loss(g, d, number) + weight)
            backward(d, loops.discriminator_loss(d, g(batch(g, number)), number))
        return weight.grad

    check_many(
        without_checkpoints_in_the_reference(loop), *pair(setup, gas=2, d={"model": checkpointed(kind)})
    )
    logging.getLogger("dsdecouple").removeHandler(log)
    assert len(log.buffer) == (dist.get_rank() == 0)


@pytest.mark.parametrize("setup", STAGES)
@pytest.mark.parametrize("step", ["step", "optimizer_step"])
def test_stepping_an_engine_whose_gradient_was_withheld(step, setup):
    dsdecouple.enable("isolate")
    g, d = (make_engine(setup, **options) for setup, options in pair(setup))
    g.backward(generator_loss(g, d, 0))
    with pytest.raises(dsdecouple.PhaseOrderError, match="inputs="):
        getattr(d, step)()
    dsdecouple.backward(generator_loss(g, d, 0))
    getattr(d, step)()
    assert d.was_step_applied()


@pytest.mark.parametrize("package", ["accelerate.utils", "lightning.fabric", "pytorch_lightning.plugins"])
def test_a_framework_is_never_isolated(package):
    dsdecouple.enable("isolate")
    g, d = (make_engine(setup, **options) for setup, options in pair("z2"))
    exec("g.backward(loss)", {"__name__": package, "g": g, "loss": generator_loss(g, d, 0)})
    assert d.grad_norm() > 0
