"""Reads and edits of weights that only some ranks make."""

import contextlib
import copy
import io
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import dsdecouple
from dsdecouple import rendezvous
from tests.harness import models
from tests.harness.parity import (
    assert_identical,
    backward_on,
    check,
    make_engine,
    refused,
    update,
    weights_of,
)
from tests.harness.reference import Reference
from tests.harness.setups import config_for, device
from tests.weights.test_uses import MIXED, RELEASING, plain, through_a_file, values

pytestmark = pytest.mark.ranks(2)

DIFFERENT = r"not all made the same edits to .*first\.weight.*every rank"


def is_rank(rank):
    return dist.get_rank() == rank


def impatient():
    return mock.patch.object(rendezvous, "PATIENCE", timedelta(seconds=0.5))


WAITS = {
    "barrier": lambda engine: dist.barrier(),
    "DeepSpeed's barrier": lambda engine: deepspeed.comm.barrier(),
    "clip": lambda engine: engine.clip_grad_norm_(1.0),
    "update": lambda engine: engine.optimizer_step(),
    "step": lambda engine: engine.step(),
}


@pytest.mark.parametrize("setup", ["z3", "z3-bf16-offload"])
@pytest.mark.parametrize("wait", WAITS)
def test_one_rank_saves_while_the_others_wait(wait, setup):
    def loop(engine):
        engine.start_phases()
        saved = []
        for number in range(3):
            backward_on(engine, number)
            if is_rank(number % 2):
                saved.append(plain(through_a_file(engine.module.state_dict())))
            WAITS[wait](engine)
            if wait != "step":
                engine.optimizer_step()
                engine.zero_grad()
        return saved

    check(loop, setup, zero=MIXED)


def test_one_rank_saves_while_the_others_go_on_to_a_checkpoint(tmp_path):
    engine = make_engine("z3")
    backward_on(engine, 0)
    update(engine)
    expected = plain(copy.deepcopy(engine.module.state_dict()))
    if is_rank(0):
        assert_identical(plain(through_a_file(engine.module.state_dict())), expected)
    engine.save_checkpoint(tmp_path)
    assert (tmp_path / "latest").exists()


@pytest.mark.ranks(3)
def test_each_rank_reads_something_else():
    def loop(engine):
        backward_on(engine, 0)
        update(engine)
        own = list(engine.parameters())[dist.get_rank() :: 2]
        norms = [param.detach().norm() for param in own]
        dist.barrier()
        return norms

    check(loop, "z3")


def test_a_read_that_nobody_serves_raises_and_the_loop_goes_on():
    def loop(engine):
        for number in range(2):
            backward_on(engine, number)
            update(engine)
            if is_rank(number):
                file = io.BytesIO()
                with impatient():
                    remedy = rf"Rank {number} reads first\.weight.*every rank.*barrier"
                    save = lambda: torch.save(engine.module.state_dict(), file)  # noqa: B023, E731
                    refused(engine, dsdecouple.DecoupleError, remedy, save)
            dist.all_reduce(torch.ones(1, device=device()))
        return engine.module.first.weight.sum()

    check(loop, "z3")


def test_a_barrier_waits_as_long_as_its_group_would():
    make_engine("z3").start_phases()
    brief = dist.new_group(backend="gloo", timeout=timedelta(seconds=1))
    if is_rank(0):
        with pytest.raises(RuntimeError, match="has waited 0:00:01 in a barrier"):
            dist.barrier(brief)
    dist.all_reduce(torch.ones(1, device=device()))
    dist.barrier(brief)
    dist.destroy_process_group(brief)


def test_a_read_raises_if_the_others_have_edited_their_shards_meanwhile():
    engine = make_engine("z3")
    engine.start_phases()
    weight = engine.module.first.weight
    if is_rank(0):
        with pytest.raises(dsdecouple.DecoupleError, match=DIFFERENT):
            weight.norm()
    weight.data.mul_(2)
    dist.barrier()
    assert torch.equal(weight.cpu(), 2 * models.seeded(models.Net).first.weight)


def load_others(module):
    module.load_state_dict(models.seeded(models.Net, 1).state_dict())


def in_the_last_shard(module):
    module.first.weight.data[-1, -1] = 3.0


LONE_EDITS = {
    "load_state_dict": lambda module: is_rank(0) and load_others(module),
    "an element of another rank's": lambda module: is_rank(0) and in_the_last_shard(module),
    "numbers": lambda module: module.first.weight.data.mul_(2 + dist.get_rank()),
    "tensors": lambda module: module.first.weight.data.add_(values(module.first.weight, dist.get_rank())),
    "noise": lambda module: (torch.manual_seed(dist.get_rank()), nn.init.normal_(module.first.weight)),
    "a gather": lambda module: is_rank(1) and module.first.weight.data.tril_(),
}


@pytest.mark.parametrize(
    "setup", ["z1", "z1-bf16-accum32", "z2-bf16", "z2-offload", "z3", "z3-bf16-persistent"]
)
@pytest.mark.parametrize("edit", LONE_EDITS)
def test_an_edit_that_differs_raises_on_all_until_it_is_mended(edit, setup, tmp_path):
    def loop(engine):
        engine.start_phases()
        backward_on(engine, 0)
        if not isinstance(engine, Reference):
            LONE_EDITS[edit](engine.module)
        for call in (engine.optimizer_step, engine.optimizer_step, lambda: engine.save_checkpoint(tmp_path)):
            refused(engine, dsdecouple.DecoupleError, DIFFERENT, call)
        engine.module.load_state_dict(models.seeded(models.Net).state_dict())
        update(engine)

    check(loop, setup)


@pytest.mark.parametrize("block", ["keep_gathered", "GatheredParameters"])
def test_an_edit_that_differs_inside_a_block_raises(block, tmp_path):
    engine = make_engine("z3-bf16")
    engine.start_phases()
    engine.save_checkpoint(tmp_path)
    saved, weight = weights_of(engine), engine.module.first.weight
    with engine.keep_gathered() if block == "keep_gathered" else deepspeed.zero.GatheredParameters(weight):
        if is_rank(0):
            in_the_last_shard(engine.module)
    backward_on(engine, 0)
    with pytest.raises(dsdecouple.DecoupleError, match=DIFFERENT):
        update(engine)
    with pytest.raises(dsdecouple.DecoupleError, match=DIFFERENT):
        weight.clone()
    engine.load_checkpoint(tmp_path)
    assert_identical(weights_of(engine), saved)
    assert engine.optimizer_step()


@pytest.mark.parametrize("where", ["keep_gathered", "a modifier's block", "a forward"])
def test_a_later_edit_of_the_gathered_mixture_does_not_hide_it(where):
    engine = make_engine("z3")
    engine.start_phases()
    layer = engine.module.first

    def halve(*_):
        layer.weight.data = layer.weight.data / 2

    LONE_EDITS["load_state_dict"](engine.module)
    if where == "a forward":
        layer.register_forward_pre_hook(halve)
    else:
        with (
            engine.keep_gathered()
            if where == "keep_gathered"
            else deepspeed.zero.GatheredParameters(layer.weight, 0)
        ):
            halve()
    backward_on(engine, 0)
    with pytest.raises(dsdecouple.DecoupleError, match=DIFFERENT):
        update(engine)


def test_a_save_in_a_background_thread_is_refused():
    engine = make_engine("z3")
    engine.start_phases()
    with (
        ThreadPoolExecutor(1) as pool,
        pytest.raises(dsdecouple.UnsupportedError, match=r"background.*deepcopy"),
    ):
        pool.submit(through_a_file, engine.module.state_dict()).result()


def test_torchs_distributed_checkpoint(tmp_path):
    def loop(engine):
        backward_on(engine, 0)
        update(engine)
        folder = tmp_path / type(engine).__name__
        dcp.save(engine.module.state_dict(), checkpoint_id=folder)
        backward_on(engine, 1)
        update(engine)
        dcp.load(engine.module.state_dict(), checkpoint_id=folder)
        backward_on(engine, 2)
        update(engine)

    check(loop, "z3", zero=MIXED)


def test_a_save_after_an_edit_on_one_rank_raises_and_writes_nothing(tmp_path):
    engine = make_engine("z3", zero={"stage3_gather_16bit_weights_on_model_save": True})
    engine.start_phases()
    if is_rank(0):
        engine.module.first.weight.data += 1
        with pytest.raises(dsdecouple.DecoupleError, match=DIFFERENT):
            through_a_file(engine.module.state_dict())
    dist.barrier()
    with pytest.raises(dsdecouple.DecoupleError, match=DIFFERENT):
        engine.save_16bit_model(tmp_path)
    assert not list(tmp_path.glob("*.bin"))


def test_one_rank_widens_a_model_to_save_it():
    engine = make_engine("z3-bf16", zero=MIXED)
    engine.start_phases()
    if is_rank(0):
        saved = through_a_file(engine.module.to(torch.float32).state_dict())
        assert_identical(saved, models.seeded(models.Net).state_dict())
        assert saved["first.weight"].dtype == torch.float32
    dist.barrier()


class Initializing(models.Net):
    def __init__(self):
        super().__init__()
        nn.init.orthogonal_(self.first.weight)  # zero.Init has partitioned it by now.
        self.last.weight.data.mul_(2)
        self.middle.apply(lambda module: nn.init.normal_(module.weight))  # zero.Init gathers for that.


SET_UPS = {
    "in the constructor": lambda module: None,
    "noise": lambda module: [nn.init.normal_(param, std=0.3) for param in module.parameters()],
    "numbers": lambda module: module.last.bias.data.fill_(dist.get_rank()),
    "a load on rank 0": lambda module: is_rank(0) and load_others(module),
    "a load on rank 1": lambda module: is_rank(1) and load_others(module),
    "apply": lambda module: module.apply(lambda each: getattr(each, "reset_parameters", list)()),
    "new data": lambda module: setattr(module.last.bias, "data", torch.randn(1, device=device())),
    "another shape": lambda module: setattr(module.last.bias, "data", torch.randn(1, 1, device=device())),
    "a block": lambda module: in_a_block(module.first.weight),
}


def in_a_block(weight):
    with deepspeed.zero.GatheredParameters(weight):
        weight.data.uniform_(-1, 1)


@pytest.mark.parametrize("edit", SET_UPS)
def test_before_the_engine_rank_0s_values_win(edit):
    def build(context):
        torch.manual_seed(dist.get_rank())
        with context:
            module = Initializing()
        assert module.first.weight.shape == (7, 5)
        SET_UPS[edit](module.to(device()))
        return module

    dsdecouple.enable("accelerate")
    expected = [
        {name: each.detach().cpu() for name, each in build(contextlib.nullcontext()).named_parameters()}
    ]
    dist.broadcast_object_list(expected)
    config = config_for("z3", zero=RELEASING)
    module = build(deepspeed.zero.Init(config_dict_or_path=copy.deepcopy(config)))
    engine, *_ = deepspeed.initialize(model=module, optimizer=models.plain_sgd(module), config=config)
    assert_identical(weights_of(engine), expected[0])
