"""A mixture of two experts, in plain PyTorch and with DeepSpeed's MoE layer."""

import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import nn

from tests.harness import models


class Dense(nn.Module):
    """Top-2 routing over two experts sends every token to both, which plain PyTorch can say."""

    def __init__(self):
        super().__init__()
        self.first, self.gate = nn.Linear(5, 7), nn.Linear(7, 2, bias=False)
        self.experts = nn.ModuleList([nn.Linear(7, 7), nn.Linear(7, 7)])
        self.last = nn.Linear(7, 1)

    def forward(self, x):
        x = self.first(x).tanh()
        shares = self.gate(x).softmax(1)
        return self.last(sum(shares[:, [n]] * expert(x) for n, expert in enumerate(self.experts)).tanh())


class Sparse(nn.Module):
    def __init__(self, ep_size):
        super().__init__()
        dense = models.seeded(Dense)
        self.first, self.last = dense.first, dense.last
        self.moe = MoE(
            7, dense.experts[0], 2, ep_size, k=2, drop_tokens=False, top2_2nd_expert_sampling=False
        )
        self.moe.deepspeed_moe.gate.wg.load_state_dict(dense.gate.state_dict())
        self.names = {"moe.deepspeed_moe.gate.wg": "gate", "first": "first", "last": "last"}
        for local, expert in enumerate(self.moe.deepspeed_moe.experts.deepspeed_experts):
            number = dist.get_rank() if ep_size == 2 else local
            expert.load_state_dict(dense.experts[number].state_dict())
            self.names[f"moe.deepspeed_moe.experts.deepspeed_experts.{local}"] = f"experts.{number}"

    def forward(self, x):
        x = self.first(x.to(self.first.weight.dtype)).tanh()
        return self.last(self.moe(x)[0].tanh()).float()

    def dense_name(self, name):
        module, _, kind = name.rpartition(".")
        return f"{self.names[module]}.{kind}"
