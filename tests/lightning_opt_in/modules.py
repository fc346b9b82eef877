"""Ordinary LightningModules, which know nothing of DeepSpeed."""

import torch
from lightning.pytorch import LightningModule
from torch import nn

from tests.harness import models


def error_of(net, x):
    return (net(x) - x.float().sum(1, keepdim=True).sin() - 1).square().mean()


def sgd(params, lr=0.05):
    return torch.optim.SGD(params, lr=lr, momentum=0.8, weight_decay=0.05)


class Regression(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = models.Net()
        self.seen = []

    def training_step(self, x, _index):
        return error_of(self.net, x)

    def validation_step(self, x, _index):
        self.log("error", error_of(self.net, x), sync_dist=True)

    def test_step(self, x, index):
        self.validation_step(x, index)

    def predict_step(self, x, _index):
        return self.net(x)

    def configure_optimizers(self):
        optimizer = models.sgd(self.net)
        return [optimizer], [{"scheduler": models.decaying(optimizer), "interval": "step"}]


class Manual(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        optimizer = models.sgd(self.net)
        return [optimizer], [models.decaying(optimizer)]


class Gan(Manual):
    """Its optimizers do not line up with its submodules, and some parts have none."""

    def __init__(self):
        super().__init__()
        self.generator = models.Net(outputs=5)
        self.gain = nn.Parameter(torch.full((1,), 1.5))
        self.unowned = nn.Linear(5, 5)
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def fake(self, x):
        return self.gain * self.generator(x) + self.unowned(x)

    def critic_loss(self, x):
        return error_of(self.net, x) + self.net(self.fake(x)).square().mean()

    def generator_loss(self, x):
        return (self.net(self.fake(x)) - 1).square().mean()

    def training_step(self, x, _index):
        self.batches += 1
        losses = (self.generator_loss, self.critic_loss)
        for optimizer, scheduler, loss_of in zip(
            self.optimizers(), self.lr_schedulers(), losses, strict=True
        ):
            with self.toggled_optimizer(optimizer):
                self.manual_backward(loss_of(x))
                self.clip_gradients(optimizer, 2.0, "norm")
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()

    def validation_step(self, x, _index):
        self.log("error", self.generator_loss(x), sync_dist=True)

    def predict_step(self, x, _index):
        return self.net(self.fake(x))

    def generator_side(self):
        return [*self.generator.parameters(), self.gain, self.net.first.bias]

    def critic_side(self):
        return [param for param in self.net.parameters() if param is not self.net.first.bias]

    def configure_optimizers(self):
        optimizers = [sgd(self.generator_side()), sgd(self.critic_side(), lr=0.03)]
        return optimizers, [models.decaying(optimizer) for optimizer in optimizers]
