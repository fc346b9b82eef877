"""Loops that change what they train. Each runs on an engine and on the reference."""

import torch
from torch import nn

from tests.harness import models
from tests.harness.parity import backward_on, loss_on, update


class Staged(models.Net):
    """Only its head trains at first."""

    def __init__(self):
        super().__init__()
        self.first.requires_grad_(False)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(7, 3, bias=False), nn.Linear(3, 7)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x.to(self.down.weight.dtype))).to(x.dtype)


def trained_only(model, kind=torch.optim.SGD, **options):
    options = options or {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.05}
    return kind([param for param in model.parameters() if param.requires_grad], **options)


def by_layer(model, kind=torch.optim.SGD, **options):
    """A group for each layer, of which the first and the third are frozen."""
    layers = [model.first, model.middle, model.frozen, model.last]
    groups = [{"params": list(each.parameters()), "lr": 0.02 * (1 + at)} for at, each in enumerate(layers)]
    groups[1]["params"].append(model.tied.bias)
    return kind(groups, **(options or {"momentum": 0.8, "weight_decay": 0.05}))


def optimizer_of(engine):
    return getattr(engine, "client_optimizer", None) or engine.optimizer


def train(engine, numbers):
    norms = []
    for number in numbers:
        backward_on(engine, number)
        norms.append(update(engine, 0.5))
    return norms


def unfreezing(engine):
    norms = train(engine, range(2))
    engine.module.frozen.requires_grad_(True)
    norms += train(engine, range(2, 4))
    engine.module.first.bias.requires_grad_(True)
    return norms + train(engine, range(4, 6))


def switching(engine):
    """What is frozen again keeps its state, and goes on with it."""
    norms = []
    for number in range(4):
        engine.module.frozen.requires_grad_(number % 2 == 1)
        engine.module.last.requires_grad_(number % 2 == 0)
        norms += train(engine, [number])
    return norms


def adding_groups(engine):
    norms = train(engine, range(2))
    for lr, layer in ((0.1, engine.module.frozen), (0.02, engine.module.first)):
        engine.optimizer.add_param_group({"params": layer.requires_grad_(True).parameters(), "lr": lr})
        norms += train(engine, range(2, 4))
    return norms, [group["lr"] for group in optimizer_of(engine).param_groups]


def adding_a_frozen_group(engine):
    train(engine, range(2))
    optimizer_of(engine).add_param_group({"params": list(engine.module.frozen.parameters()), "lr": 0.1})
    train(engine, range(2, 4))
    engine.module.frozen.weight.requires_grad_(True)
    return train(engine, range(4, 6))


def add_adapter(engine):
    adapted = models.seeded(lambda: Adapted(nn.Identity()), seed=5).to(engine.module.last.weight.device)
    adapted.base, engine.module.frozen = engine.module.frozen, adapted
    return [adapted.down.weight, *adapted.up.parameters()]


def adding_a_module(engine):
    """It wraps a layer, whose parameters get other names. In the end it is taken out again."""
    train(engine, range(2))
    optimizer_of(engine).add_param_group({"params": add_adapter(engine)})
    norms = train(engine, range(2, 5))
    adapter = engine.module.frozen
    with engine.keep_gathered():
        weights = [each.weight.detach().float().clone() for each in (adapter.down, adapter.up)]
    engine.module.frozen = adapter.base
    return norms, weights, train(engine, range(5, 7))


def before_the_first_update(engine):
    engine.module.frozen.requires_grad_(True)
    return train(engine, range(3))


def in_mid_window(engine):
    train(engine, range(3))
    engine.module.frozen.requires_grad_(True)
    return train(engine, range(3, 6))


def zeroing_after_the_forward(engine):
    for number in range(4):
        engine.module.frozen.requires_grad_(number > 1)
        loss = loss_on(engine, number)
        engine.zero_grad()
        engine.backward(loss)
        engine.accumulation_boundary()
        engine.optimizer_step()


def past_the_engine(engine):
    norms = train(engine, range(2))
    engine.module.frozen.requires_grad_(True)
    for number in range(2, 4):
        engine.backward(loss_on(engine, number, engine.module))
        norms.append(update(engine, 0.5))
    return norms


def between_backward_and_update(engine):
    """The new parameters have no gradient yet, so they neither move nor decay."""
    train(engine, range(2))
    backward_on(engine, 2)
    engine.module.frozen.requires_grad_(True)
    return update(engine, 0.5), train(engine, range(3, 5))


def around_evaluations(engine):
    def evaluate():
        with torch.inference_mode():
            loss_on(engine, 0)

    train(engine, range(2))
    evaluate()
    engine.module.frozen.weight.requires_grad_(True)
    evaluate()
    engine.module.frozen.bias.requires_grad = True
    train(engine, range(2, 4))
    params = add_adapter(engine)
    evaluate()
    optimizer_of(engine).add_param_group({"params": params})
    norms = train(engine, range(4, 6))
    engine.module.frozen = engine.module.frozen.base
    return norms


def holding_views(engine):
    """They go on being the weights and the gradient, to read and to edit."""
    train(engine, range(2))
    state, row = engine.module.state_dict(), engine.module.middle.weight.data[2]
    backward_on(engine, 2)
    grad = engine.module.last.weight.grad
    engine.module.frozen.requires_grad_(True)
    engine.grad_norm()
    grad.mul_(-3)
    row.fill_(0.25)
    norms = update(engine, 0.5), train(engine, range(3, 5))
    return norms, [torch.equal(state[name], value) for name, value in engine.module.state_dict().items()]


def taking_one_out(engine):
    train(engine, range(2))
    group = optimizer_of(engine).param_groups[0]
    group["params"] = [param for param in group["params"] if param is not engine.module.last.weight]
    engine.module.last.weight.requires_grad_(False)
    return train(engine, range(2, 4))
