"""Small models with the shapes that trouble ZeRO, and their optimizers and data."""

import torch
import torch.distributed as dist
from torch import nn

ROWS = 2  # For each rank.


class Net(nn.Module):
    """Odd sizes, a one-element bias, and a tied and a frozen weight."""

    def __init__(self, inputs=5, outputs=1):
        super().__init__()
        self.first = nn.Linear(inputs, 7)
        self.middle = nn.Linear(7, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.tied = nn.Linear(7, 7)
        self.tied.weight = self.middle.weight
        self.last = nn.Linear(7, outputs)

    def forward(self, x):
        # To be asked for a weight by name makes ZeRO-3 gather it and sync, which would hide races.
        dtype = (self.first.weight if x.is_cpu else next(self.first.parameters())).dtype
        x = self.first(x.to(dtype)).tanh()
        x = x + self.frozen(self.middle(x).tanh())
        return self.last(x + self.tied(x).tanh()).float()


def seeded(make_model, seed=0):
    """A model whose weights every precision holds exactly."""
    # torch.manual_seed() formats a stack trace for each kind of device that is missing.
    (torch if torch.accelerator.is_available() else torch.default_generator).manual_seed(seed)
    model = make_model()
    for param in model.parameters():
        param.data = (param.data * 128).round() / 128
    return model


def _is_matrix(param):
    return len(getattr(param, "ds_shape", param.shape)) > 1


def groups_of(model):
    params = list(model.parameters())
    groups = [
        {"params": [param for param in params if _is_matrix(param)], "weight_decay": 0.05},
        {"params": [param for param in params if not _is_matrix(param)], "weight_decay": 0.01},
    ]
    return [group for group in groups if group["params"]]


def sgd(model):
    """With momentum, and not Adam, which would hide a gradient of the wrong scale."""
    return torch.optim.SGD(groups_of(model), lr=0.05, momentum=0.8)


def adamw(model):
    return torch.optim.AdamW(groups_of(model), lr=0.01, eps=1e-2)


def decaying(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)


def global_batch(number, width=5):
    generator = torch.Generator().manual_seed(1000 + number)
    return (torch.randn(ROWS * dist.get_world_size(), width, generator=generator) * 16).round() / 16


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05)
