"""A model that is large enough for quantized moments, and bitsandbytes' overrides."""

from unittest import mock

import bitsandbytes as bnb
from torch import nn

from tests.harness import models


class Wide(nn.Module):
    """Two weights have the 4096 elements that bitsandbytes and torchao ask for."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, 64)
        self.tied, self.middle = nn.Linear(64, 64), nn.Linear(64, 64)
        self.last = nn.Linear(64, 1)

    def forward(self, x):
        x = self.first(x.to(next(self.parameters()).dtype)).tanh()
        return self.last(self.tied(self.middle(x).tanh())).float()


def own_manager():
    """bitsandbytes has one for a process, which a rank shares between the runs that it compares."""
    return mock.patch.object(bnb.optim.GlobalOptimManager, "_instance", None)


def by_module(manager, model, _groups):
    for module in (model.first, model.middle, model.last):
        manager.register_module_override(module, "weight", {"optim_bits": 32})


def by_parameter(manager, model, groups):
    manager.override_config(model.middle.weight, key_value_dict={"optim_bits": 32, "lr": 0.05})
    manager.register_parameters(groups)


def adamw(register):
    def make(model):
        groups = [{"params": []}, *models.groups_of(model)]  # DeepSpeed drops the first.
        with own_manager():
            register(bnb.optim.GlobalOptimManager.get_instance(), model, groups)
            return bnb.optim.AdamW8bit(groups, lr=0.01, eps=1e-2)

    return make
