"""A model whose forward takes the route that it is told, and loops in which each rank has its own."""

import random
from functools import partial

import torch
import torch.distributed as dist
from deepspeed.utils import set_z3_leaf_modules
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.harness import models
from tests.harness.reference import Reference
from tests.harness.setups import device


class Eyes(nn.Module):
    """Nothing before it needs a gradient, so without an image its output has no graph."""

    def __init__(self):
        super().__init__()
        self.vision = nn.Linear(5, 5)

    def forward(self, x, route):
        return x + self.vision(x) if "v" in route else x


class Experts(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(7, 7) for _ in range(3))
        self.c.weight = self.a.weight
        self.run = run

    def forward(self, x, route):
        total = torch.zeros_like(x)  # Without an expert, it depends on nothing.
        for name in route:
            if name in "abc":
                total = total + self.run(getattr(self, name), x + total).tanh()
        return total


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.x, self.y = nn.Linear(7, 1), nn.Linear(7, 1)

    def forward(self, x):
        return self.x(x), self.y(x)


def runner(reentrant):
    """Calls a function under that kind of activation checkpoint, or with None under none."""
    if reentrant is None:
        return lambda function, *args: function(*args)
    return partial(checkpoint, use_reentrant=reentrant)


class Routed(nn.Module):
    """A route has a letter for each part to use: the image, experts in any order, and `y` for that head."""

    def __init__(self, reentrant=None, around="expert", leaves=True):
        super().__init__()
        self.heads = Heads()  # Not in the order of their use.
        self.eyes, self.first = Eyes(), nn.Linear(5, 7)
        self.before_experts = nn.Linear(7, 7)
        self.experts = Experts(runner(reentrant if around == "expert" else None))
        self.around = runner(reentrant if around == "block" else None)
        if leaves:
            set_z3_leaf_modules(self, [Eyes, Experts, Heads])

    def forward(self, x, route):
        x = self.first(self.eyes(x.to(next(self.parameters()).dtype), route)).tanh()
        x = self.around(lambda x: x + self.experts(self.before_experts(x), route), x)
        return self.heads(x)["y" in route].float()


def error_of(forward, number, rank, route):
    x = models.global_batch(number).chunk(dist.get_world_size())[rank].to(device(), non_blocking=True)
    return (forward(x, route) - x.sum(1, keepdim=True).sin() - 1).square().mean()


def loss_on(engine, number, routes, forward=None):
    """`routes` has one for each rank, and repeats if it is shorter."""
    world = dist.get_world_size()
    ranks = range(world) if isinstance(engine, Reference) else [dist.get_rank()]
    losses = [error_of(forward or engine, number, rank, routes[rank % len(routes)]) for rank in ranks]
    return sum(losses) / len(losses)


def drawn(number):
    """Each rank's route in this batch."""
    draw = random.Random(number)
    parts = [[part for part in "vabcay" if draw.random() < 0.35] for _ in range(3)]
    return ["".join(draw.sample(route, len(route))) for route in parts]


TOGETHER = [[route] for route in ("", "vab", "y", "", "vcy", "b", "b", "")]
APART = [
    ["v", ""],
    ["", "v"],
    ["ab", "ba", ""],
    ["", "", "y"],
    ["aab", "y"],
    ["vabc", "vabc"],
    ["cb", "vy", "a"],
    *map(drawn, range(5)),
]


def train(engine, batches, backward=None, between=lambda engine: engine.clip_grad_norm_(0.7)):
    """Returns what `between` has seen before each update."""
    seen = []
    engine.start_phases()
    for number, routes in enumerate(batches):
        (backward or engine.backward)(loss_on(engine, number, routes))
        if engine.accumulation_boundary():
            seen.append(between(engine))
            assert engine.optimizer_step()
            engine.zero_grad()
    return seen


def gradients(engine):
    return [engine.get_grad(param) for param in engine.module.parameters()]
