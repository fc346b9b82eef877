"""Engines, gradients and state beside those that a loop trains."""

from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.accelerate_opt_in.runs import fresh_process, loss_of, make_accelerator, net, prepared, rows, train
from tests.harness import models
from tests.harness.setups import config_for

pytestmark = pytest.mark.ranks(2)


def test_a_model_without_an_optimizer_loads_with_its_modules_versions(tmp_path):
    with fresh_process():
        accelerator = make_accelerator("z3")
        prepared(accelerator)
        observer = torch.ao.quantization.MinMaxObserver(eps=2**-12)
        accelerator.prepare(nn.Sequential(nn.Linear(5, 5), observer))
        accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        assert observer.eps.item() == 2**-12


def test_on_stage_0_deepspeed_alone_averages_what_no_optimizer_has():
    """It knows the experts' groups. An average over all ranks would mix different experts."""

    class WithExperts(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(5, 5)
            self.moe = deepspeed.moe.layer.MoE(
                5, nn.Linear(5, 5), 2, ep_size=2, use_rts=False, min_capacity=0
            )

        def forward(self, x):
            return self.moe(self.first(x))[0]

    with fresh_process():
        accelerator, module = make_accelerator("z0"), models.seeded(WithExperts)
        model, _ = accelerator.prepare(module, models.plain_sgd(module.first))
        accelerator.backward(model(rows(0)).sum())
        [expert] = module.moe.deepspeed_moe.experts.deepspeed_experts
        first, second = accelerator.gather(expert.weight.grad[None])
        assert not torch.equal(first, second)


def test_the_state_dict_of_an_engine_that_was_made_by_hand():
    with fresh_process():
        accelerator = make_accelerator("z2")
        prepared(accelerator)
        other, *_ = deepspeed.initialize(model=net(1), config={"train_micro_batch_size_per_gpu": 1})
        assert accelerator.get_state_dict(other).keys() == net().state_dict().keys()


def test_a_backward_needs_no_process_group_after_the_training():
    with fresh_process():
        accelerator = make_accelerator("z2")
        train(accelerator, *prepared(accelerator))
        x = torch.zeros(1, requires_grad=True)
        with mock.patch.object(dist, "get_world_size", side_effect=ValueError):  # The pool needs its group.
            checkpoint(torch.sin, x, use_reentrant=True).backward()
        assert x.grad == 1


@pytest.mark.parametrize("fate", ["destroyed", "shared with another engine"])
def test_an_engine_that_is_out_of_use_does_not_stop_the_others(fate):
    with fresh_process():
        accelerator = make_accelerator("z2")
        (old, old_optimizer), (model, optimizer) = prepared(accelerator), prepared(accelerator)
        if fate == "destroyed":
            old.destroy()
            old_optimizer.zero_grad()
        else:
            kept = deepspeed.initialize(model=old.module, optimizer=models.sgd(old), config=config_for("z0"))
            assert kept[0] is not old
        accelerator.backward(loss_of(model, 0))
        optimizer.step()
        assert model.global_steps == 1
