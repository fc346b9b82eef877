"""Activation checkpointing, against the same models without it."""

import threading

import deepspeed
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from dsdecouple.requirements import is_before
from tests.engines import loops
from tests.engines.loops import backward_into, pair
from tests.harness import models
from tests.harness.parity import batch, check_many, make_engine, update
from tests.harness.reference import Reference
from tests.harness.setups import STAGES, device
from tests.phases.test_errors import Fails

pytestmark = pytest.mark.ranks(2)


class WithAStream:
    def __getattr__(self, name):
        return (lambda device: None) if name == "Stream" else getattr(deepspeed.get_accelerator(), name)


if is_before("0.19.8"):  # Its checkpoints make a stream that they never use, and a CPU has none.
    deepspeed.checkpointing.get_accelerator = WithAStream

KINDS = {
    None: lambda function, x: function(x),
    "torch": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "torch-reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
    "deepspeed": deepspeed.checkpointing.non_reentrant_checkpoint,
    "deepspeed-reentrant": deepspeed.checkpointing.checkpoint,
}


class Checkpointed(nn.Module):
    """Its first layer is in a checkpoint, from which no other parameter is reached."""

    def __init__(self, outer, inner, outputs):
        super().__init__()
        self.outer, self.inner = KINDS[outer], KINDS[inner]
        self.first, self.second, self.third = nn.Linear(5, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.last = nn.Linear(7, outputs)

    def forward(self, x):
        x = x.to(self.first.weight.dtype)
        x = x if x.requires_grad else x.clone().requires_grad_()
        x = self.outer(lambda x: self.inner(lambda x: self.second(x).tanh(), self.first(x).tanh()), x)
        return self.last(self.outer(lambda x: self.third(x).tanh(), x)).float()


def checkpointed(outer, inner=None, outputs=1):
    return lambda: Checkpointed(outer, inner, outputs)


def without_checkpoints_in_the_reference(loop):
    def run(g, d):
        if isinstance(g, Reference):
            for engine in (g, d):
                engine.module.outer = engine.module.inner = KINDS[None]
        return loop(g, d)

    return run


def one_fake_for_both(g, d):
    for number in range(2):
        fake = g(batch(g, number))
        d.backward(loops.discriminator_loss(d, fake, number), inputs=d)
        update(d)
        g.backward(F.softplus(-d(fake)).mean(), inputs=g)
        update(g)
        score = d(g(batch(g, 7)))
        d.backward(score.mean(), retain_graph=True, inputs=d.module.second)
        g.backward(score.mean(), inputs=g.module.second)
    return g.grad_norms(), d.grad_norms()


@pytest.mark.parametrize("setup", STAGES)
@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        *((kind, None) for kind in KINDS if kind),
        ("torch-reentrant", "torch-reentrant"),
        ("deepspeed-reentrant", "torch"),
        ("torch", "deepspeed-reentrant"),
    ],
)
def test_checkpoints_in_both_engines(outer, inner, setup):
    specs = pair(setup, g={"model": checkpointed(outer, inner, 5)}, d={"model": checkpointed(outer, inner)})
    check_many(without_checkpoints_in_the_reference(one_fake_for_both), *specs)


@pytest.mark.parametrize("setup", [*STAGES, "z1-overlap", "z2-offload", "z2-fp16"])
@pytest.mark.parametrize("kind", ["torch-reentrant", "deepspeed-reentrant"])
def test_checkpoints_under_one_loss_for_two_engines(kind, setup):
    def loop(g, d):
        for number in range(4):
            loss = loops.discriminator_loss(d, g(batch(g, number)), number)
            backward_into(loss, [g, d], name_inputs=number < 2)
            update(g)
            update(d)

    other_scale = {"fp16": {"enabled": True, "loss_scale": 32}} if "fp16" in setup else {}
    g, d = {"model": checkpointed(kind, outputs=5), "gas": 2}, {"model": checkpointed(kind), **other_scale}
    check_many(without_checkpoints_in_the_reference(loop), *pair(setup, g=g, d=d))


@pytest.mark.parametrize("setup", STAGES)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind])
def test_a_checkpoint_around_the_whole_generator(kind, setup):
    def loop(g, d):
        around = KINDS[None if isinstance(g, Reference) else kind]
        wanted, unwanted = (torch.ones(5, device=device(), requires_grad=True) for _ in range(2))
        for number in range(4):
            noise = batch(g, number).requires_grad_()
            fake = around(lambda x: g(x) * wanted * unwanted, noise)
            g.backward(F.softplus(-d(fake)).mean(), inputs=[g, wanted])
            assert noise.grad is None
            update(g)
            loops.train_discriminator(g, d, number)
        if not isinstance(g, Reference):
            dist.all_reduce(wanted.grad.div_(dist.get_world_size()))
        return wanted.grad, unwanted.grad

    check_many(loop, *pair(setup, gas=2))


def autograd_functions():
    return torch.autograd.backward, torch.autograd._is_checkpoint_valid


def test_patches_are_gone_afterwards_and_leave_other_threads_alone():
    before = autograd_functions()
    engine = make_engine("z2", model=checkpointed("torch-reentrant"))
    other_engine = make_engine("z0", gas=2)
    outcomes = []

    def elsewhere():
        layer, x = nn.Linear(3, 1), torch.ones(3, requires_grad=True)
        checkpoint(layer, x, use_reentrant=True).sum().backward()
        outcomes.append(layer.weight.grad is not None)
        with pytest.raises(RuntimeError, match="use_reentrant"):
            checkpoint(layer, x, use_reentrant=True).sum().backward(inputs=[x])
        with pytest.raises(RuntimeError, match=r"engine\.backward"):
            other_engine(models.global_batch(0).to(device())).sum().backward()
        outcomes.append(True)

    def run_another_thread(_grad):
        assert autograd_functions()[0] is not before[0]
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join(20)

    score = engine(batch(engine, 0))
    score.register_hook(run_another_thread)
    engine.backward(score.mean(), inputs=engine)
    assert outcomes == [True, True]
    assert all(now is then for now, then in zip(autograd_functions(), before, strict=True))

    with pytest.raises(KeyError, match="planted"):
        engine.backward(Fails.apply(engine(batch(engine, 0))).mean(), inputs=engine)
    assert all(now is then for now, then in zip(autograd_functions(), before, strict=True))
