"""Gradients and state that no optimizer owns, and a config that changes during a run."""

import deepspeed
import lightning
import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from lightning.pytorch.utilities import deepspeed as converter
from torch import nn

import dsdecouple
from dsdecouple.integrations.lightning import fp32_state_dict
from tests.harness import models
from tests.harness.parity import assert_close
from tests.harness.setups import device
from tests.lightning_opt_in.running import fabric_for, loader, rows, trainer_for

pytestmark = pytest.mark.ranks(2)


def linear():
    return models.seeded(lambda: nn.Linear(5, 5))


def set_up(setup, module):
    dsdecouple.enable("lightning")
    fabric = fabric_for(setup)
    return fabric, *fabric.setup(module, models.plain_sgd(module))


class Versioned(nn.Module):
    """As torch's observers and norms, it takes a state dict without a version for an old one."""

    _version = 2

    def _load_from_state_dict(self, _state_dict, _prefix, metadata, *_others):
        self.loaded_version = metadata.get("version")


class Fitted(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = linear()

    def training_step(self, x, _number):
        return self.net(x).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def test_a_parameter_from_after_the_set_up_is_averaged():
    module = linear()
    fabric, model, _ = set_up("z2", module)
    module.gain = nn.Parameter(torch.ones((), device=device()))
    fabric.backward((model(rows(0)) * module.gain).mean())
    assert_close(module.gain.grad, linear()(models.global_batch(0)).mean(), 1e-5)


def test_a_model_without_an_optimizer_may_skip_its_parameters_on_some_ranks():
    class OnRankZero(nn.Linear):
        def forward(self, x):
            return super().forward(x) if dist.get_rank() == 0 else x * 1

    fabric, model, _ = set_up("z2", linear())
    head = OnRankZero(5, 5)
    fabric.backward(fabric.setup(head)(model(rows(0))).mean())
    assert_close(head.bias.grad, torch.full((5,), 1 / 5 / 2), 1e-5)


def test_a_module_loads_its_state_as_of_its_own_version(tmp_path):
    dsdecouple.enable("lightning")
    module, fabric = nn.Sequential(linear(), linear(), Versioned()), fabric_for("z2")
    model, *optimizers = fabric.setup(module, models.plain_sgd(module[0]), models.plain_sgd(module[1]))
    state = {"model": model, "first": optimizers[0], "second": optimizers[1]}
    fabric.save(tmp_path, state)
    fabric.load(tmp_path, state)
    assert module[2].loaded_version == 2


def test_a_threshold_that_is_written_during_the_run_applies():
    class Tightening(Fitted):
        def on_train_batch_start(self, _batch, number):
            self.before = nn.utils.parameters_to_vector(self.parameters())
            self.trainer.strategy.config["gradient_clipping"] = 0.1 / (number + 1)

        def on_train_batch_end(self, *_):
            moved.append((nn.utils.parameters_to_vector(self.parameters()) - self.before).norm().item())

    moved = []
    dsdecouple.enable("lightning")
    trainer_for("z2", config={"gradient_clipping": 1.0}).fit(Tightening(), loader(2))
    assert moved == pytest.approx([0.1, 0.05], rel=1e-4)


def test_full_weights_are_not_read_without_their_experts(tmp_path):
    class WithExperts(Fitted):
        def __init__(self):
            super().__init__()
            self.experts = deepspeed.moe.layer.MoE(5, linear(), num_experts=2, use_rts=False, min_capacity=0)

        def training_step(self, x, _number):
            return self.experts(self.net(x))[0].sum()

        def configure_optimizers(self):
            group = {"params": list(self.parameters()), "name": "all"}
            return torch.optim.SGD(split_params_into_different_moe_groups_for_optimizer(group), lr=0.1)

    dsdecouple.enable("lightning")
    trainer = trainer_for("z0")
    trainer.fit(WithExperts(), loader(1))
    trainer.save_checkpoint(tmp_path / "run")
    with pytest.raises(dsdecouple.UnsupportedError, match="experts"):
        fp32_state_dict(tmp_path / "run")
    with pytest.raises(dsdecouple.UnsupportedError, match="experts"):
        converter.convert_zero_checkpoint_to_fp32_state_dict(tmp_path / "run", tmp_path / "one.pt")
    assert not (tmp_path / "one.pt").exists()
