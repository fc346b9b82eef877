"""Manual optimization with one optimizer and with several, against DDP."""

from contextlib import nullcontext

import deepspeed
import pytest
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import nn
from torch.utils.checkpoint import checkpoint

import dsdecouple
from dsdecouple import UnsupportedError
from tests.harness import models
from tests.harness.setups import STAGES
from tests.lightning_opt_in.modules import Gan, Manual, error_of, sgd
from tests.lightning_opt_in.running import check_fit, loader, trainer_for

pytestmark = pytest.mark.ranks(2)


class Irregular(Manual):
    def training_step(self, x, index):
        optimizer = self.optimizers()
        loss = error_of(self.net, x)
        if index == 0:
            self.manual_backward(loss, retain_graph=True)
            self.manual_backward(loss, torch.tensor(0.5, device=x.device))
            self.clip_gradients(optimizer, 0.5, "norm")
        elif index == 1:  # A skipped update.
            self.manual_backward(100 * loss)
            optimizer.zero_grad()
            return
        elif index == 2:  # A gradient that the next batch adds to.
            self.manual_backward(loss)
            return
        elif index == 3:
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.1, "value")
        else:
            self.manual_backward(loss)
            self.seen.append(nn.utils.clip_grad_norm_(self.parameters(), 0.3))
        optimizer.step()
        self.optimizers(use_pl_optimizer=False).zero_grad()
        self.lr_schedulers().step()
        self.seen.append(self.trainer.global_step)


@pytest.mark.parametrize("setup", STAGES)
def test_any_order_of_backwards_clips_and_steps(setup):
    trainer, _ = check_fit(Irregular, setup, batches=5)
    assert trainer.global_step == trainer.model.global_steps == 3


class Clamping(Gan):
    def training_step(self, x, index):
        on_stage_3 = getattr(self.trainer.strategy, "zero_stage_3", False)
        with self.trainer.model.keep_gathered() if on_stage_3 else nullcontext():
            for param in self.parameters():
                param.data.clamp_(-0.25, 0.25)
        super().training_step(x, index)


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3-bf16", "z3-bf16-persistent"])
def test_a_clamp_of_the_weights_is_kept(setup):
    check_fit(Clamping, setup)


@pytest.mark.parametrize("setup", [*STAGES, "z2-fp16-offload", "z3-bf16-persistent"])
def test_toggled_optimizers_that_do_not_line_up_with_submodules(setup):
    trainer, _ = check_fit(Gan, setup)
    assert trainer.global_step == 8


class Untoggled(Gan):
    """Each loss reaches both optimizers, and the generator's applies what the critic's loss left it."""

    def training_step(self, x, index):
        generator, critic = self.optimizers()
        critic.zero_grad()
        self.manual_backward(self.critic_loss(x))
        critic.step()

        def closure():
            loss = self.generator_loss(x)
            self.manual_backward(loss)
            return loss

        self.seen.append(generator.step(closure=closure).detach())
        if index % 2:
            # This norm has the gradient of the part without an optimizer in it.
            self.seen.append(nn.utils.clip_grad_norm_(self.parameters(), 1e3))
            generator.zero_grad()


@pytest.mark.parametrize("setup", ["z0", "z1", "z3"])
def test_losses_reach_every_optimizer_that_is_not_toggled_off(setup):
    check_fit(Untoggled, setup)


class Accumulating(Gan):
    def training_step(self, x, index):
        generator, critic = self.optimizers()
        trained = [param for param in self.generator_side() if param.requires_grad]
        self.manual_backward(self.generator_loss(x), inputs=trained[index:])
        generator.step()
        generator.zero_grad()
        with critic.toggle_model(sync_grad=bool(index % 2)):
            self.seen.append([param.requires_grad for param in self.parameters()])
            self.manual_backward(self.critic_loss(x))
        self.seen.append([param.requires_grad for param in self.parameters()])
        if index % 2:
            critic.step()
            critic.zero_grad()


@pytest.mark.parametrize("setup", ["z0", "z2", "z3"])
def test_inputs_and_toggle_model_without_sync(setup):
    check_fit(Accumulating, setup, oracle={"setup": "averaging"})


def test_modules_made_under_zero_init():
    class Late(Gan):
        def __init__(self):
            super().__init__()
            self.start = self.generator.state_dict()

        def configure_model(self):
            self.generator = models.Net(outputs=5)
            self.seen.append(hasattr(self.generator.first.weight, "ds_id") == self.is_partitioned())
            with deepspeed.zero.GatheredParameters(list(self.generator.parameters()), modifier_rank=0):
                self.generator.load_state_dict(self.start)

        def is_partitioned(self):
            return getattr(self.trainer.strategy, "zero_stage_3", False)

    _, module = check_fit(Late, "z3")
    assert module.seen == [True]


def test_overlapping_optimizers_are_refused_by_a_shared_name():
    class Overlapping(Gan):
        def critic_side(self):
            return list(self.net.parameters())

    dsdecouple.enable("lightning")
    with pytest.raises(UnsupportedError, match=r"Optimizers 0 and 1 both have net\.first\.bias"):
        trainer_for("z0").fit(Overlapping(), loader())


def test_a_tensor_outside_the_module_is_refused():
    class Outside(Gan):
        def critic_side(self):
            return [torch.zeros(3, requires_grad=True)]

    dsdecouple.enable("lightning")
    with pytest.raises(UnsupportedError, match=r"Optimizer 1 .* \(3,\) .* nn\.Parameter"):
        trainer_for("z2").fit(Outside(), loader())


def test_create_graph_is_refused():
    class SecondOrder(Manual):
        def training_step(self, x, _index):
            self.manual_backward(error_of(self.net, x), create_graph=True)

    dsdecouple.enable("lightning")
    with pytest.raises(UnsupportedError, match=r"torch\.autograd\.grad"):
        trainer_for("z1").fit(SecondOrder(), loader())


def test_expert_layers_with_several_optimizers_are_refused():
    dsdecouple.enable("lightning")
    module = Gan()
    module.experts = deepspeed.moe.layer.MoE(5, nn.Linear(5, 5), num_experts=2, ep_size=2)
    with pytest.raises(UnsupportedError, match="experts is a DeepSpeed MoE layer"):
        trainer_for("z1").fit(module, loader())


def test_an_engine_that_the_layer_cannot_drive_is_refused_before_training():
    class Sparse(Manual):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(3, 3, sparse=True)

        def configure_optimizers(self):
            return sgd(self.parameters())

    dsdecouple.enable("lightning")
    with pytest.raises(UnsupportedError, match=r"sparse gradients.*DSDECOUPLE=engine"):
        trainer_for("z0").fit(Sparse(), loader())


class Penalized(Gan):
    """A gradient penalty, which on ZeRO-3 needs the critic's parameters to stay whole."""

    def training_step(self, x, _index):
        generator, critic = self.optimizers()
        is_ddp = not isinstance(self.trainer.strategy, DeepSpeedStrategy)
        with nullcontext() if is_ddp else dsdecouple.engine_of(self.net.last).keep_gathered():
            x = x.clone().requires_grad_()
            [slope] = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
            self.manual_backward(self.critic_loss(x) + slope.square().mean())
        for optimizer in (generator, critic):
            optimizer.step()
            optimizer.zero_grad()

    def generator_side(self):
        return [*self.generator.parameters(), self.gain]

    def critic_side(self):
        return list(self.net.parameters())


def test_a_gradient_penalty_on_zero_3():
    check_fit(Penalized, "z3", batches=3)


def test_an_update_while_zero_3_is_prefetching_its_parameters():
    class Late(Gan):
        def training_step(self, x, _index):
            for optimizer in self.optimizers():  # With the gradient of the batch before.
                optimizer.step()
                optimizer.zero_grad()
            self.manual_backward(self.critic_loss(x))

    zero = {"stage3_prefetch_bucket_size": 1000, "stage3_max_reuse_distance": 0}
    check_fit(Late, "z3", config={"zero": zero})


def test_zero_3_leaf_modules_and_activation_checkpoints():
    class Checkpointed(Gan):
        def __init__(self):
            super().__init__()
            deepspeed.utils.set_z3_leaf_module(self.generator, True)

        def generator_loss(self, x):
            return (checkpoint(self.net, self.fake(x), use_reentrant=True) - 1).square().mean()

    check_fit(Checkpointed, "z3", batches=3, oracle={"setup": "averaging"})


def test_one_optimizer_stepped_twice_with_a_parameter_on_the_module_itself():
    class Twice(Manual):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(5))

        def training_step(self, x, _index):
            for _ in range(2):
                self.manual_backward(error_of(self.net, self.gain * x))
                self.optimizers().step()
                self.zero_grad()

        def configure_optimizers(self):
            return sgd(self.parameters())

    check_fit(Twice, "z3", batches=3)


def test_sync_batchnorm_converts_the_layers():
    class Normalizing(Manual):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(5)

        def training_step(self, _x, _index):
            self.seen.append(type(self.norm))

    dsdecouple.enable("lightning")
    module = Normalizing()
    trainer_for("z1", sync_batchnorm=True).fit(module, loader(1))
    assert module.seen == [nn.SyncBatchNorm]
