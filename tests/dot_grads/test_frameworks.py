"""`.grad` in Accelerate, the Trainer's callbacks, Lightning's hooks and Fabric, against DDP."""

import math

import pytest
import torch
from transformers import TrainerCallback

import dsdecouple
from tests.accelerate_opt_in import runs, test_trainer
from tests.dot_grads.loops import edit, grads_in, noise_like
from tests.harness import models
from tests.harness.parity import assert_close
from tests.harness.setups import STAGES
from tests.lightning_opt_in import modules, running

pytestmark = pytest.mark.ranks(2)


def cases(plain, gathered=("z1", "z3")):
    """Setups without the `grads` opt-in, and with it."""
    pairs = [*((setup, "engine") for setup in plain), *((setup, "grads") for setup in gathered)]
    return pytest.mark.parametrize(("setup", "opt_in"), pairs)


@cases([*STAGES, "z2-fp16", "z3-bf16-offload"])
@pytest.mark.parametrize("accumulation", ["accumulate", "by hand"])
def test_accelerate(accumulation, setup, opt_in):
    def script(accelerator):
        dsdecouple.enable(opt_in)
        model, optimizer = runs.prepared(accelerator)
        module, seen = accelerator.unwrap_model(model), []
        for number in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(runs.loss_of(model, number))
                if accelerator.sync_gradients:
                    seen.append(grads_in(module))
                    edit(module, number // 2)
                    if accelerator.is_main_process:
                        seen.append(accelerator.clip_grad_norm_(model.parameters(), math.inf))
                if number % 2:
                    seen.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                    optimizer.step()
                    optimizer.zero_grad()
        return seen

    runs.assert_as_ddp(script, setup, gradient_accumulation_steps=2 if accumulation == "accumulate" else 1)


@pytest.mark.parametrize("setup", [*STAGES, "z0-fp16", "z2-bf16-offload"])
def test_accelerate_with_none_in_place_of_zero_grad(setup):
    def script(accelerator):
        model, optimizer = runs.prepared(accelerator)
        for number in range(4):
            accelerator.backward(runs.loss_of(model, number))
            optimizer.step()
            for param in model.parameters():
                param.grad = None

    runs.assert_as_ddp(script, setup)


def test_stock_accelerate_is_refused():
    with runs.fresh_process("grads"):
        accelerator = runs.make_accelerator("z2")
        model, _ = runs.prepared(accelerator)
        with pytest.raises(dsdecouple.UnsupportedError, match="DSDECOUPLE=1,grads"):
            accelerator.backward(runs.loss_of(model, 0))


class OnlyNewTokens(TrainerCallback):
    def __init__(self, opt_in):
        self.opt_in = opt_in

    def on_train_begin(self, *_, **__):
        dsdecouple.enable(self.opt_in)

    def on_pre_optimizer_step(self, args, state, control, model, optimizer, **kwargs):
        if state.is_world_process_zero:
            assert model.lm_head.weight.grad.norm() > 0
        model.get_input_embeddings().weight.grad[:16] = 0
        for param in optimizer.param_groups[1]["params"]:
            param.grad += noise_like(param, state.global_step) * param.detach()


@cases(STAGES, ["z3"])
def test_a_callback_of_the_trainer(setup, opt_in, tmp_path):
    options = {"options": lambda _: {"callbacks": [OnlyNewTokens(opt_in)]}}
    expected = test_trainer.outcome(runs.DDP, tmp_path, **options)
    logs, changes = test_trainer.outcome(setup, tmp_path, **options)
    assert_close((logs, changes), expected, test_trainer.TOLERANCE)
    assert not changes["model.embed_tokens.weight"][:16].any()


class Hooks(modules.Regression):
    def on_after_backward(self):
        if self.trainer.fit_loop.epoch_loop.batch_idx % 2:
            self.seen.append(grads_in(self))
            self.net.last.bias.grad *= 3

    def on_before_optimizer_step(self, _optimizer):
        edit(self.net, self.global_step)

    def on_before_zero_grad(self, _optimizer):
        self.seen.append(len(grads_in(self)))


@cases([*STAGES, "z2-bf16"])
def test_lightnings_hooks(setup, opt_in):
    dsdecouple.enable(opt_in)
    running.check_fit(Hooks, setup, accumulate_grad_batches=2, gradient_clip_val=0.5)


class MaskedGan(modules.Gan):
    def clip_gradients(self, optimizer, *args):
        for param in optimizer.param_groups[0]["params"]:
            if param.requires_grad:
                self.seen.append(param.grad.clone())
                param.grad[0] = 0
        super().clip_gradients(optimizer, *args)


@cases(["z0", "z2", "z3"], ["z3"])
def test_lightning_with_two_optimizers(setup, opt_in):
    dsdecouple.enable(opt_in)
    running.check_fit(MaskedGan, setup, batches=3)


@cases(["z1", "z3"], ["z3"])
def test_fabric(setup, opt_in):
    def train(setup):
        fabric, net = running.fabric_for(setup), models.seeded(models.Net)
        model, optimizer = fabric.setup(net, models.sgd(net))
        for number in range(4):
            with fabric.no_backward_sync(model, enabled=number == 0):
                fabric.backward(modules.error_of(model, running.rows(number)))
            if number:
                edit(net, number)
            if number % 2:
                torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        return running.state_of(net)

    dsdecouple.enable("lightning", opt_in)
    running.assert_same_changes(train(setup), train("ddp"), running.state_of(models.seeded(models.Net)))
