"""An optimizer that trains a module and a tensor outside it."""

import lightning
import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsdecouple
from tests.harness import models
from tests.harness.parity import assert_close
from tests.harness.setups import device
from tests.lightning_opt_in.modules import error_of
from tests.lightning_opt_in.running import check_fit, fabric_for, loader, rows, state_of, trainer_for

pytestmark = pytest.mark.ranks(2)


def with_gain(params, gain):
    return torch.optim.AdamW([{"params": params}, {"params": [gain], "lr": 0.05}], lr=0.02, eps=1e-2)


class Tempered(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = models.Net(), []
        self.gain = torch.ones((), device=device(), requires_grad=True)

    def training_step(self, x, _index):
        return error_of(lambda x: self.gain * self.net(x), x)

    def on_train_batch_end(self, *_):
        self.seen.append(self.gain.detach() - 1)

    def configure_optimizers(self):
        optimizer = with_gain(self.parameters(), self.gain)
        return [optimizer], [{"scheduler": models.decaying(optimizer), "interval": "step"}]


class Averaged(Tempered):
    def on_before_optimizer_step(self, _optimizer):
        dist.all_reduce(self.gain.grad.div_(2))


@pytest.mark.parametrize(
    ("setup", "module", "algorithm"),
    [("z0", Tempered, "value"), ("z2", Averaged, "norm"), ("z3", Tempered, "value")],
)
def test_the_trainer_steps_and_clips_it(setup, module, algorithm):
    check_fit(
        module, setup, accumulate_grad_batches=2, gradient_clip_val=0.05, gradient_clip_algorithm=algorithm
    )


class ClipsInAHook(Tempered):
    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), self.gain], 0.1)

    def on_before_optimizer_step(self, optimizer):
        optimizer.param_groups[0]["lr"] *= 1.5
        nn.utils.clip_grad_value_(optimizer.param_groups[0]["params"], 0.05)


@pytest.mark.parametrize("setup", ["z0", "z2"])
def test_a_hook_finds_it_in_its_optimizer_and_a_fit_resumes(setup, tmp_path):
    trainer, module = check_fit(ClipsInAHook, setup)
    trainer.save_checkpoint(tmp_path / "last")
    resumed = trainer_for(setup, max_epochs=2)
    resumed.fit(module, loader(1), ckpt_path=tmp_path / "last")
    assert resumed.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.1 * 1.5**5)


@pytest.mark.parametrize(("setup", "optimizers"), [("z0", 1), ("z2", 2), ("z3", 1)])
def test_fabric_steps_and_resumes_it(setup, optimizers, tmp_path):
    def outcome(setup):
        fabric, net = fabric_for(setup), models.seeded(models.Net)
        gain, params = torch.ones((), device=device(), requires_grad=True), list(net.parameters())
        own = [with_gain(params[optimizers - 1 :], gain), torch.optim.SGD(params[:1], 0.1)][:optimizers]
        model, *given = fabric.setup(net, *own)
        state = {"model": model, **{f"optimizer {at}": each for at, each in enumerate(given)}}
        for number in range(5):
            fabric.backward(error_of(lambda x: gain * model(x), rows(number)))
            fabric.clip_gradients(model, given[0], clip_val=0.1)
            for optimizer in given:
                optimizer.step()
                optimizer.zero_grad()
            if number == 1:
                fabric.save(tmp_path / setup, state)
            if number == 2:
                fabric.load(tmp_path / setup, state)
        return state_of(net), gain.detach() - 1

    dsdecouple.enable("lightning")
    assert_close(outcome(setup), outcome("ddp"), 1e-5)


@pytest.mark.parametrize("optimizer_first", [True, False])
def test_fabric_refuses_one_optimizer_for_two_models(optimizer_first):
    dsdecouple.enable("lightning")
    fabric, first, last = fabric_for("z2"), models.Net(), models.Net()
    calls = [(first, models.sgd(nn.ModuleList([first, last]))), (last,)][:: 1 if optimizer_first else -1]
    kept = fabric.setup(*calls[0])
    with pytest.raises(dsdecouple.UnsupportedError, match="Put both into one module"):
        fabric.setup(*calls[1])
    del kept
