"""However and wherever a backward makes a collective, it meets no reduction of a rank on another branch."""

import copy
import itertools
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import groups
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import dsdecouple
from dsdecouple.devices.collectives import before_collectives, unhook
from dsdecouple.overrides import do_nothing
from tests.branches import routes
from tests.branches.collectives import SUMS, by_the_group
from tests.harness import models
from tests.harness.parity import assert_close, make_engine
from tests.harness.setups import config_for, device

pytestmark = pytest.mark.ranks(2)

# The first backward teaches the order, and the others follow it.
BATCHES = [["a", "b"], ["", "ab"], ["ab", ""], ["b", "a"]]


class Sandwich(nn.Module):
    """Optional layers on both sides of `middle`, which has the collective."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.a, self.middle = nn.Linear(5, 8), nn.Linear(8, 8), middle()
        self.b, self.last = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x, route):
        x = self.first(x).tanh()
        x = self.middle(x + self.a(x).tanh() if "a" in route else x)
        return self.last(x + self.b(x).tanh() if "b" in route else x)


def in_pytorch(module, batches):
    """Each rank by itself, with the gradients averaged after the backward."""
    optimizer = models.plain_sgd(module)
    for number, own in enumerate(batches):
        routes.loss_on(module, number, own).backward()
        for param in module.parameters():
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad
            dist.all_reduce(param.grad.div_(dist.get_world_size()))
        optimizer.step()
        optimizer.zero_grad()


def assert_as_pytorch(middle, setup="z2", batches=BATCHES, backward=None):
    def model():
        return Sandwich(middle)

    plain = models.seeded(model).to(device())
    start = copy.deepcopy([*plain.parameters()])
    in_pytorch(plain, batches)
    engine = make_engine(setup, model, models.plain_sgd)
    routes.train(engine, batches, backward, between=lambda _: None)
    actual, expected = (
        {at: param - start[at] for at, param in enumerate(each.parameters())} for each in (engine, plain)
    )
    assert_close(actual, expected, 1e-5)


def centring(total):
    return lambda: lambda x: x - total(x.mean(0)) / 4


@pytest.mark.parametrize("kind", SUMS)
def test_each_kind(kind):
    assert_as_pytorch(centring(SUMS[kind]))


def test_one_that_no_earlier_backward_has_made():
    def middle():
        calls = itertools.count()
        return lambda x: centring(SUMS["all_reduce"])()(x) if next(calls) else x

    assert_as_pytorch(middle, batches=[["a", "ab"], ["b", ""], ["ab", "a"]])


def test_in_a_backward_that_torch_starts():
    assert_as_pytorch(centring(SUMS["all_to_all"]), "z1-overlap", backward=torch.Tensor.backward)


class Hooked(nn.Linear):
    """As Megatron's layer norms sum their gradients over the sequence's parts."""

    def __init__(self):
        super().__init__(8, 8)
        self.weight.register_hook(lambda grad: by_the_group(grad.clone()))
        self.bias.register_post_accumulate_grad_hook(lambda param: dist.all_reduce(param.grad))


def test_in_the_hooks_of_a_parameter():
    assert_as_pytorch(Hooked)


def test_in_the_hook_of_a_parameter_whose_turn_has_come():
    """The pause that the schedule has behind this parameter now comes within its accumulation."""

    class Moving(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            if self.calls == 2:
                self.weight.register_hook(lambda grad: by_the_group(grad.clone()))
            return super().forward(SUMS["group"](x) if self.calls == 1 else x)

    assert_as_pytorch(Moving)


def test_in_a_callback_at_the_end():
    def middle(x):
        x.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(dist.barrier))
        return x

    assert_as_pytorch(lambda: middle, batches=[["a", "b"], ["ab", "b"], ["", "a"]])


class Recomputed(torch.autograd.Function):
    """A checkpoint whose one node makes a collective before its inner backward, and one after."""

    @staticmethod
    def forward(context, x, layer):
        context.layer, context.x = layer, by_the_group(x.clone())
        return by_the_group(layer(context.x))

    @staticmethod
    def backward(context, grad):
        with torch.enable_grad():
            output = context.layer(x := context.x.detach().requires_grad_())
        output.backward(by_the_group(grad.clone()))
        return by_the_group(x.grad), None


def test_on_both_sides_of_an_inner_backward():
    class Block(nn.ModuleList):
        def __init__(self):
            super().__init__(nn.Linear(8, 8) for _ in range(2))

        def forward(self, x):
            return Recomputed.apply(x / 4, lambda x: self[0](self[1](x) if dist.get_rank() else x))

    assert_as_pytorch(Block)


def test_ddps_own_reduction():
    """It calls a process group from C++, here the one that ZeRO has."""

    def middle():
        wrapped = DistributedDataParallel(
            nn.Linear(8, 8).to(device()), process_group=groups._clone_world_group()
        )
        return wrapped.__call__  # The engine must not find the module.

    assert_as_pytorch(middle)


def test_ddp_with_branches_of_its_own():
    """The rank that skips a layer starts several of DDP's buckets from one parameter's hook."""

    class Critic(nn.ModuleList):
        def forward(self, x):
            return self[2](self[1](x if dist.get_rank() else self[0](x)))

    def middle():
        critic = Critic(nn.Linear(8, 8) for _ in range(3)).to(device())
        return DistributedDataParallel(critic, find_unused_parameters=True, bucket_cap_mb=1e-6).__call__

    assert_as_pytorch(middle)


def test_a_zero_3_engines_reductions():
    def middle():
        inner = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device())
        if not made:  # The first is for PyTorch.
            made.append(inner)
        else:
            made.append(
                deepspeed.initialize(None, inner, models.plain_sgd(inner), config=config_for("z3"))[0]
            )
            made[-1].start_phases()
        return made[-1].__call__

    made = []
    assert_as_pytorch(middle)


def test_disabling_the_layer_leaves_torchs_collectives_as_they_were():
    def tables():
        dumped = torch._C._dispatch_dump("c10d::allreduce_")
        return dumped, vars(dist.ProcessGroup)["_start_coalescing"]

    dsdecouple.disable()
    before = tables()
    dsdecouple.enable("engine")
    assert_as_pytorch(centring(SUMS["group"]), batches=BATCHES[:1])
    assert tables() != before
    dsdecouple.disable()
    assert tables() == before


def test_a_batch_is_announced_before_it_starts_and_not_within():
    """On NCCL, a reduction within one would wait for its end. gloo has no batches, so it is not told."""
    heard, group = [], dist.group.WORLD
    dsdecouple.disable()
    with (
        mock.patch.multiple(dist.ProcessGroup, _start_coalescing=do_nothing, _end_coalescing=do_nothing),
        before_collectives(lambda: heard.append(None)),
    ):
        group._start_coalescing(device())
        assert len(heard) == 1
        dist.all_reduce(torch.ones(1, device=device()))
        group._end_coalescing(device())
        assert len(heard) == 1
        dist.all_reduce(torch.ones(1, device=device()))
        unhook()
    assert len(heard) == 2
