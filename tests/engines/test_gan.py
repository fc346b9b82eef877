"""Two engines, trained against each other."""

import itertools

import pytest

from tests.engines import loops
from tests.engines.loops import pair
from tests.harness.parity import check_many
from tests.harness.setups import BASIC, STAGES


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", [*BASIC, "z1-bf16-accum32", "z2-offload", "z3-offload", "z2-fp16-growing"])
@pytest.mark.parametrize("loop", [loops.generator_first, loops.discriminator_first, loops.dcgan_tutorial])
def test_gan(loop, setup):
    check_many(loop, *pair(setup))


@pytest.mark.parametrize("setup", STAGES)
@pytest.mark.parametrize("world", [1, 3])
def test_gan_on_one_and_three_ranks(world, setup):
    check_many(loops.generator_first, *pair(setup, gas=2))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("g", "d"), list(itertools.product(STAGES, STAGES)))
@pytest.mark.parametrize("precision", ["", "-bf16", "-fp16"])
def test_every_pair_of_stages_with_unequal_windows(precision, g, d):
    scales = [{"fp16": {"enabled": True, "loss_scale": scale}} for scale in (16, 512)]
    g_options, d_options = scales if precision == "-fp16" else ({}, {})
    specs = pair(g + precision, d + precision, g={"gas": 3, **g_options}, d={"gas": 2, **d_options})
    check_many(loops.discriminator_first, *specs)
