"""Engines, gradients and state beside those that a loop trains."""

import math
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import nn
from torch.utils.checkpoint import checkpoint

import dsdecouple
from tests.accelerate_opt_in.runs import (
    DDP,
    assert_as_ddp,
    fresh_process,
    is_engine,
    loss_of,
    make_accelerator,
    net,
    prepared,
    train,
)
from tests.harness import models
from tests.harness.experts import Dense, Sparse
from tests.harness.parity import assert_close
from tests.harness.setups import config_for, tolerance_of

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


@pytest.mark.parametrize(("setup", "ep_size"), [("z0", 2), ("z0-fp16", 2), ("z1", 2), ("z2", 2), ("z2", 1)])
def test_experts_that_no_optimizer_has(setup, ep_size):
    """Each keeps its own gradient, which nothing zeroes, and a clip's norm covers those of all ranks."""

    def optimizer_of(module):
        biases = [param for param in module.parameters() if param.dim() == 1]  # ZeRO demands some expert's.
        groups = split_params_into_different_moe_groups_for_optimizer({"params": biases, "name": "biases"})
        return torch.optim.SGD(groups, lr=0.05)

    def run(each, module):
        with fresh_process():
            accelerator = make_accelerator(each, gradient_accumulation_steps=2)
            model, optimizer = accelerator.prepare(module, optimizer_of(module))
            norms, untrained = [], {name: each for name, each in module.named_parameters() if each.dim() == 2}
            for number, order in enumerate([2, 2, 2, math.inf, 2, 2]):
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(model, number))
                    if accelerator.sync_gradients:
                        norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.1, order))
                    optimizer.step()
                    optimizer.zero_grad()
                if number == 1:
                    for param in untrained.values():
                        param.grad = param.grad * 0.5
            frozen = [param.requires_grad_(False) for name, param in untrained.items() if "experts" in name]
            kept = [param.grad.clone() for param in frozen]
            accelerator.backward(loss_of(model, 6))
            assert_close([param.grad for param in frozen], kept, 0)
            return norms, {name: param.grad for name, param in untrained.items() if "experts" in name}

    expected_norms, expected = run(DDP, models.seeded(Dense))
    norms, grads = run(setup, sparse := Sparse(ep_size))
    assert_close(norms, expected_norms, tolerance_of(setup))
    assert_close(grads, {name: expected[sparse.dense_name(name)] for name in grads}, tolerance_of(setup))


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


@pytest.mark.parametrize("setup", ["z0", "z0-fp16", "z0-bf16", "z2-fp16", "z1-bf16-accum32"])
def test_gradients_that_no_optimizer_has_are_averaged_after_a_window(setup):
    def script(accelerator):
        model, optimizer = prepared(accelerator, lambda module: models.sgd(module.last))
        for number in range(4):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, number))
                optimizer.step()
                optimizer.zero_grad()
        return model.module.first.weight.grad.float()

    assert_as_ddp(script, setup, gradient_accumulation_steps=2)


def test_a_look_at_the_gradient_between_a_forward_and_its_backward():
    """The second optimizer's engine sees no forward of the head, whose bias has one element."""

    def script(accelerator):
        module = net()
        model, *optimizers = accelerator.prepare(module, *map(models.plain_sgd, (module.first, module.last)))
        for number in range(2):
            first, second = loss_of(model, number), loss_of(model, number + 5)
            if is_engine(model):
                accelerator.backward(first)
                with dsdecouple.engine_of(module.last.bias).gathered_grads():
                    assert module.last.bias.grad is not None
                accelerator.backward(second)
            else:
                accelerator.backward(first + second)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    assert_as_ddp(script, "z3")
