"""Optimizers whose update is in compiled code."""

from unittest import mock

import pytest
import torch
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.lion import FusedLion

from dsdecouple.optimizers import cohorts, elementwise
from tests.harness import models
from tests.harness.parity import assert_close
from tests.optimizers import kernels
from tests.optimizers.twins import Twins, kind_of, some_parts

pytestmark = pytest.mark.ranks(2)


def in_one_group(model):
    return model.parameters()


@pytest.mark.parametrize("setup", ["z1", "z2-bf16", "z3"])
@pytest.mark.parametrize("kind", ["FusedLion", "subclass"])
def test_a_rank_that_has_no_part_of_a_cohort_keeps_its_update(kind, setup):
    def last_bias_starts_late(engine, number):
        *others, _ = (param for param in engine.module.parameters() if param.requires_grad)
        return [others, None, [engine.module.first], None][number]

    cls = FusedLion if kind == "FusedLion" else type("Mine", (FusedLion,), {})
    twins = Twins(setup, kernels.lion(cls, in_one_group))
    assert kind_of(twins.engine) == "elementwise"
    twins.train(range(4), last_bias_starts_late).check()


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_a_shard_that_is_too_long_for_the_launcher_is_cut(setup):
    longest = 49  # The largest tensor.
    with (
        mock.patch.object(cohorts, "LONGEST_RUN", longest),
        mock.patch.object(elementwise, "LONGEST_RUN", longest),
    ):
        twins = Twins(setup, kernels.lion(groups=in_one_group, longest=longest))
        twins.train(range(2)).train(range(2, 6), some_parts).check()


@pytest.mark.parametrize("setup", ["z2", "z3-bf16"])
@pytest.mark.parametrize("kind", [FusedLamb, "subclass"])
def test_fused_lamb_is_shared_out(kind, setup):
    twins = Twins(setup, kernels.lamb(kind if kind is FusedLamb else type("Mine", (FusedLamb,), {})))
    assert kind_of(twins.engine) == "per_tensor"
    twins.train(range(5), some_parts).check()
    assert_close(*(optimizer.get_lamb_coeffs() for optimizer in twins.optimizers), 1e-4)


def test_a_kernel_whose_norm_has_no_effect_in_the_trial_still_gets_whole_tensors():
    def small():
        model = models.Net()
        model.first.weight.data /= 32
        return model

    twins = Twins("z2", kernels.lamb(max_coeff=0.02, min_coeff=1e-4), model=small)
    assert kind_of(twins.engine) == "per_tensor"
    twins.train(range(3)).check()
    assert min(twins.reference.optimizer.get_lamb_coeffs()) < 0.019


def test_fused_lamb_inside_an_optimizer_that_passes_the_closure_on():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, base):
            super().__init__(base.param_groups, base.defaults)
            self.base, self.param_groups = base, base.param_groups

        def step(self, closure=None):
            return self.base.step(closure)

    Twins("z2", lambda model: Wrapper(kernels.lamb()(model))).train(range(3)).check()
