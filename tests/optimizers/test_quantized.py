"""Frozen weights that are quantized, as in QLoRA, and optimizer states that are tensor subclasses."""

import math

import bitsandbytes as bnb
import deepspeed
import pytest
import torch
import torch.distributed as dist
import torchao.optim
from torch import nn

import dsdecouple
from dsdecouple.requirements import is_before
from tests.harness import models
from tests.harness.parity import (
    assert_close,
    assert_same_changes,
    backward_on,
    make_engine,
    update,
    weights_of,
)
from tests.harness.reference import Reference
from tests.harness.setups import config_for, device, tolerance_of
from tests.optimizers import zoo
from tests.optimizers.low_bits import Wide
from tests.optimizers.twins import Twins, run

on_two_ranks = pytest.mark.ranks(2)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(64, 3), nn.Linear(3, 2)
        self.base = bnb.nn.Linear4bit(64, 2, bias=False, compute_dtype=torch.float32, quant_type="nf4")

    def forward(self, x):
        x = x.repeat(1, 13)[:, :64].to(self.down.bias.dtype)
        return (self.base(x) + self.up(self.down(x))).float().sum(1, keepdim=True)


def with_4_bits(setup, make_optimizer, *, is_reference=False):
    """The optimizer has all parameters, and the first is the frozen one."""
    model = models.seeded(Adapted).to(device())
    assert model.base.weight.dtype == torch.uint8
    optimizer, config = make_optimizer([*model.parameters()][::-1]), config_for(setup)
    if is_reference:
        return Reference(model, optimizer, None, config)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def clips_reads_and_edits(engine):
    params, seen = list(engine.module.parameters()), []
    for number in range(2):
        backward_on(engine, number)
        seen.append(update(engine, 0.05))
    backward_on(engine, 2)
    engine.accumulation_boundary()
    seen += [engine.grad_norm(math.inf, params=params), engine.grad_norms(), engine.get_grad(params[-1])]
    engine.clip_grad_value_(0.3, params=params)
    engine.scale_grads_(2.0, params=params)
    with engine.gathered_grads():
        seen.append(nn.utils.clip_grad_norm_(params, 0.5))
    seen += [engine.clip_grad_norm_(0.1, params=params), engine.optimizer_step()]
    engine.zero_grad(set_to_none=False)
    return [*seen, engine.get_grad(params[-1])]


@on_two_ranks
@pytest.mark.parametrize(
    ("kind", "setup"),
    [*((zoo.Simple, each) for each in ("z0", "z0-bf16", "z1", "z2", "z3")), (zoo.Lamb, "z2")],
)
def test_a_frozen_4_bit_weight_in_the_optimizer(kind, setup):
    engine, reference = (with_4_bits(setup, kind, is_reference=each) for each in (False, True))
    start = weights_of(reference)
    assert_close(clips_reads_and_edits(engine), clips_reads_and_edits(reference), tolerance_of(setup))
    assert_same_changes(engine, reference, start, tolerance_of(setup))


@on_two_ranks
def test_a_4_bit_weight_takes_no_gradient():
    engine = with_4_bits("z0", zoo.Simple)
    weight = engine.module.base.weight
    with pytest.raises(ValueError, match="uint8"):
        engine.set_grad(weight, torch.ones(weight.shape))


@on_two_ranks
def test_a_frozen_16_bit_weight_does_not_blur_the_reported_norm():
    def make(model):
        model.last.table = nn.Parameter(torch.ones(2, dtype=torch.bfloat16, device=device()), False)
        return models.plain_sgd(model)

    engine = make_engine("z0", optimizer=make)
    backward_on(engine, 0)
    engine.clip_grad_norm_(0.05)
    for param in filter(lambda param: param.grad is not None, engine.module.parameters()):
        param.grad *= 1.005
    engine.optimizer_step()
    assert_close(float(engine.get_global_grad_norm()), 0.05025, 1e-4)


def torchaos(name):
    return lambda model: getattr(torchao.optim, name)(models.groups_of(model), lr=0.01, eps=1e-2)


def eagerly():
    return torch.compiler.set_stance("force_eager")


@on_two_ranks
@pytest.mark.parametrize(
    ("name", "setup"),
    [("AdamW8bit", "z0-bf16"), ("AdamW8bit", "z2"), ("AdamW4bit", "z3-bf16"), ("AdamWFp8", "z1")],
)
def test_a_quantized_state_can_be_read_and_edited(name, setup):
    with eagerly():
        twins, seen = Twins(setup, torchaos(name), model=Wide).train(range(2)), []
        for each, optimizer in zip((twins.engine, twins.reference), twins.optimizers, strict=True):
            with each.gathered_optimizer_state():
                moments = [
                    optimizer.state[layer.weight]["exp_avg"]
                    for layer in (each.module.middle, each.module.tied)
                ]
                seen.append([[type(moment).__name__, moment.dequantize()] for moment in moments])
                for moment in moments:
                    moment.copy_(-moment.dequantize())
        assert_close(*seen, 1e-4)
        assert seen[0][0][0].startswith("OptimState")
        twins.train(range(2, 4)).check()


def first_half(name, setup, kind, folder):
    with eagerly():
        engine = torchao_engine(name, setup, kind)
        run(engine, range(2))
        engine.save_checkpoint(folder)
        start = weights_of(engine)
        run(engine, range(2, 4))
    changes = {key: weight - start[key] for key, weight in weights_of(engine).items()}
    if dist.get_rank() == 0:
        torch.save(changes, folder / "expected")


def second_half(name, setup, kind, folder):
    with eagerly():
        engine = torchao_engine(name, setup, kind)
        engine.load_checkpoint(folder)
        dist.barrier()
        for file in folder.glob("*/*optim_states.pt") if dist.get_rank() == 0 else ():
            with file.open("r+b") as stream:  # As a later save does. No state may be a view of the file.
                stream.write(bytes(file.stat().st_size))
        dist.barrier()
        start = weights_of(engine)
        run(engine, range(2, 4))
    changes = {key: weight - start[key] for key, weight in weights_of(engine).items()}
    assert_close(changes, torch.load(folder / "expected"), 1e-3)


def torchao_engine(name, setup, kind):
    engine = make_engine(setup, Wide, torchaos(name))
    if kind is not None:
        dsdecouple.set_optimizer_kind(engine.basic_optimizer, kind)
    engine.start_phases()
    return engine


@pytest.mark.parametrize(
    ("name", "setup", "kind", "ranks"),
    [
        # DeepSpeed 0.19 cannot read a tensor subclass from ZeRO-0's file.
        *[("AdamW8bit", "z0-bf16", None, 2)] * (not is_before("0.20")),
        ("AdamW8bit", "z2", None, 2),
        ("AdamW8bit", "z2", None, 1),
        ("AdamW4bit", "z3", None, 1),
        ("AdamW4bit", "z3", "global", 2),
        ("AdamW8bit", "z2", "global", 1),
    ],
)
def test_a_quantized_state_resumes(name, setup, kind, ranks, on_ranks, tmp_path):
    on_ranks(2, first_half, name=name, setup=setup, kind=kind, folder=tmp_path)
    on_ranks(ranks, second_half, name=name, setup=setup, kind=kind, folder=tmp_path)
