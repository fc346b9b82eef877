"""Both spellings of the packages, the order of imports, and the flag under a real launcher."""

import re

import pytest
from matplotlib.image import imread

import dsdecouple
from tests.activation.processes import run_python
from tests.examples.test_gan import torchrun
from tests.harness import models
from tests.lightning_opt_in.modules import Gan
from tests.lightning_opt_in.running import assert_same_changes, loader, state_of, trainer_for
from tests.lightning_opt_in.test_fabric import check, set_up, train


@pytest.mark.ranks(2)
def test_the_standalone_packages_imported_after_the_opt_in():
    dsdecouple.enable("lightning")
    import pytorch_lightning

    class Standalone(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            gan = Gan()
            self.net, self.generator, self.gain, self.unowned = gan.net, gan.generator, gan.gain, gan.unowned
            self.register_buffer("batches", gan.batches)

        training_step, configure_optimizers = Gan.training_step, Gan.configure_optimizers
        fake, critic_loss, generator_loss = Gan.fake, Gan.critic_loss, Gan.generator_loss
        critic_side, generator_side = Gan.critic_side, Gan.generator_side

    expected, actual = models.seeded(Standalone), models.seeded(Standalone)
    start = state_of(expected)
    trainer_for("ddp", "pytorch_lightning").fit(expected, loader(2))
    trainer_for("z2", "pytorch_lightning").fit(actual, loader(2))
    assert_same_changes(state_of(actual), state_of(expected), start)

    check(lambda fabric, parts: train(fabric, set_up(fabric, parts), 2), "z1", package="lightning_fabric")


def test_the_flag_leaves_a_program_without_deepspeed_alone():
    run_python(
        """
        import sys

        import lightning_fabric
        import torch

        fabric = lightning_fabric.Fabric(accelerator="cpu")
        net = torch.nn.Linear(1, 1, bias=False)
        before = net.weight.item()
        model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=1.0))
        with fabric.no_backward_sync(model):
            fabric.backward(model(torch.ones(1)).sum())
        fabric.clip_gradients(model, optimizer, clip_val=0.5)
        optimizer.step()
        optimizer.zero_grad()
        assert abs(net.weight.item() - (before - 0.5)) < 1e-6 and net.weight.grad is None

        import dsdecouple

        assert "lightning_fabric.fabric.Fabric.backward" in dsdecouple.status().patches
        assert "deepspeed" not in sys.modules
        """,
        DSDECOUPLE="1",
    )


def test_the_example_learns_the_digits_with_only_the_flag(tmp_path, monkeypatch):
    monkeypatch.setenv("DSDECOUPLE", "1")
    output = torchrun("gan_lightning.py", "--stage=2", "--steps=80", f"--out={tmp_path / 'gan.png'}")

    # An untrained generator scores about 10%.
    (share,) = re.findall(r"([\d.]+)% of the samples", output)
    assert float(share) > 60, output
    assert output.count("dsdecouple (lightning) drives Gan") == 1, output
    assert imread(tmp_path / "gan.png").std() > 0.1, "the picture is blank"
