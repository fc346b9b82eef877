"""Checkpoints that go through DeepSpeed's `zero_to_fp32` and `ds_to_universal`."""

import json
import sys
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from dsdecouple import UnsupportedError
from dsdecouple.requirements import is_before
from tests.harness import models
from tests.harness.parity import (
    assert_close,
    assert_identical,
    make_engine,
    make_reference,
    stock,
    weights_of,
)
from tests.harness.setups import config_for
from tests.lightning_opt_in.running import on_rank_0
from tests.optimizers import zoo
from tests.optimizers.test_checkpoints import in_stock
from tests.optimizers.twins import run, some_parts

on_two_ranks = pytest.mark.ranks(2)
UNIVERSAL = {"checkpoint": {"load_universal": True}}


def without_the_head(model):
    return torch.optim.SGD([param for name, param in model.named_parameters() if "last" not in name], 0.05)


@on_two_ranks
@pytest.mark.parametrize("setup", ["z1", "z1-bf16", "z1-offload", "z2", "z3"])
@pytest.mark.parametrize("loop", [run, in_stock])
def test_frozen_parameters_and_those_in_no_optimizer_are_converted_and_loaded(setup, loop, tmp_path):
    engine, resumed = (make_engine(setup, optimizer=without_the_head, seed=seed) for seed in (0, 1))
    loop(engine, range(2))
    engine.save_checkpoint(tmp_path)
    expected, converted = weights_of(engine), get_fp32_state_dict_from_zero_checkpoint(tmp_path)
    assert converted.keys() == engine.module.state_dict().keys()
    assert_identical({name: converted[name].float() for name in expected}, expected)
    resumed.load_checkpoint(tmp_path)
    assert_identical(weights_of(resumed), expected)


@on_two_ranks
def test_the_list_of_frozen_parameters_takes_no_room_and_binds_no_later_load(tmp_path):
    def with_a_table(name):
        model = models.Net()
        model.register_parameter(name, torch.nn.Parameter(torch.randn(100_000), requires_grad=False))
        return model

    engine = make_engine("z1", lambda: with_a_table("table"))
    run(engine, [0])
    engine.save_checkpoint(tmp_path, "all")
    engine.save_checkpoint(tmp_path, "trained", exclude_frozen_parameters=True)
    sizes = [(tmp_path / tag / "mp_rank_00_model_states.pt").stat().st_size for tag in ("all", "trained")]
    assert sizes[1] < 400_000 < sizes[0] < 800_000
    assert "table" not in get_fp32_state_dict_from_zero_checkpoint(
        tmp_path, "all", exclude_frozen_parameters=True
    )

    resumed = make_engine("z1", lambda: with_a_table("other"), seed=1)
    resumed.load_checkpoint(tmp_path, "all", load_module_strict=False)
    assert torch.equal(resumed.module.frozen.weight, engine.module.frozen.weight)
    with stock():
        resumed = make_engine("z1", lambda: with_a_table("table"), seed=1)
        resumed.load_checkpoint(tmp_path, "all")
        assert_identical(weights_of(resumed), weights_of(engine))


@on_two_ranks
def test_a_model_that_keeps_its_frozen_parameters_out_of_its_state_dict_stays_small(tmp_path):
    def drop_frozen(_module, state, *_):
        del state["frozen.weight"], state["frozen.bias"]

    engine = make_engine("z1")
    engine.module.register_state_dict_post_hook(drop_frozen)
    run(engine, [0])
    engine.save_checkpoint(tmp_path)
    assert "frozen.weight" not in get_fp32_state_dict_from_zero_checkpoint(tmp_path)


@on_two_ranks
@pytest.mark.parametrize(("setup", "optimizer"), [("z0", None), ("z2", without_the_head)])
def test_an_engine_that_freezes_more_loads_the_weights_of_zero_1(setup, optimizer, tmp_path):
    def frozen():
        model = models.Net().requires_grad_(optimizer is not None)
        model.first.requires_grad_(False)
        return model

    engine, other = make_engine("z1"), make_engine(setup, frozen, optimizer, seed=1)
    run(engine, [0])
    engine.module.average = models.Net().requires_grad_(False)  # DeepSpeed has no name for these.
    engine.save_checkpoint(tmp_path)
    del engine.module.average
    _, client_state = other.load_checkpoint(tmp_path, load_module_strict=False, load_module_only=True)
    assert client_state["frozen_param_fragments"] is None
    assert torch.equal(other.module.first.weight, engine.module.first.weight)


@on_two_ranks
def test_a_config_that_was_given_as_a_path(tmp_path):
    on_rank_0((tmp_path / "config.json").write_text, json.dumps(config_for("z1")))
    engines = [
        deepspeed.initialize(model=model, optimizer=models.sgd(model), config=str(tmp_path / "config.json"))[
            0
        ]
        for model in (models.seeded(models.Net, seed) for seed in range(2))
    ]
    run(engines[0], [0])
    engines[0].save_checkpoint(tmp_path)
    engines[1].load_checkpoint(tmp_path)
    assert_identical(*map(weights_of, engines))


def convert(folder):
    command = ["", "--input_folder", f"{folder}/saved", "--output_folder", f"{folder}/universal"]
    options = ["--num_extract_workers", "1", "--num_merge_workers", "1", "--inject_missing_state"]
    with mock.patch.object(sys, "argv", command + options):
        ds_to_universal.main(ds_to_universal.parse_arguments())


def never_the_head(engine, number):
    module = engine.module
    return [[module.first], [module.first, module.tied], [module.first, module.middle]][number % 3]


def matrices_miss_one(engine, number):
    """A whole group, whose parameters then agree in their count."""
    return [param for name, param in engine.module.named_parameters() if number != 1 or "bias" in name]


def train_and_save(setup, optimizer, parts, folder):
    engine = make_engine(setup, optimizer=optimizer)
    run(engine, range(3), parts)
    engine.save_checkpoint(folder, "saved")


def in_pytorch(optimizer, parts, folder):
    reference = make_reference("z0", optimizer=optimizer)
    run(reference, range(3), parts)
    start = weights_of(reference)
    run(reference, range(3, 6), some_parts)
    torch.save((start, weights_of(reference)), folder / "expected.pt")


def resume(setup, optimizer, folder):
    start, expected = torch.load(folder / "expected.pt")
    engine = make_engine(setup, optimizer=optimizer, seed=1, **UNIVERSAL)
    engine.load_checkpoint(folder)
    assert_close(weights_of(engine), start, 1e-6)
    run(engine, range(3, 6), some_parts)
    changes = [{name: each[name] - start[name] for name in start} for each in (weights_of(engine), expected)]
    assert_close(*changes, 1e-4)


@pytest.mark.parametrize(
    ("saver", "loader", "parts"),
    [
        ("z1", "z2", some_parts),
        ("z2", "z1-offload", never_the_head),
        ("z3", "z3", some_parts),
        ("z3", "z3", never_the_head),
        ("z3", "z3", matrices_miss_one),
        ("z2", "z3", some_parts),
        ("z3", "z2", never_the_head),
    ],
)
def test_adamw_goes_on_with_each_parameters_own_count(saver, loader, parts, on_ranks, tmp_path):
    if ("z3" in saver) != ("z3" in loader) and is_before("0.20.4"):
        pytest.skip("that release does not load across these stages")
    arguments = {"optimizer": models.adamw, "folder": tmp_path}
    on_ranks(1, in_pytorch, parts=parts, **arguments)
    on_ranks(2, train_and_save, setup=saver, parts=parts, **arguments)
    convert(tmp_path)
    on_ranks(3, resume, setup=loader, **arguments)


def start_with_the_head_frozen(setup, folder):
    def model():
        net = models.Net()
        net.last.requires_grad_(False)
        return net

    engine, saved = (
        make_engine(setup, model, models.adamw, seed=1, **UNIVERSAL),
        make_engine(setup, seed=2, optimizer=models.adamw),
    )
    engine.load_checkpoint(folder, load_optimizer_states=False)
    saved.load_checkpoint(folder, "saved")
    assert_identical(weights_of(engine), weights_of(saved))


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_what_is_frozen_now_gets_its_trained_weights(setup, on_ranks, tmp_path):
    on_ranks(2, train_and_save, setup=setup, optimizer=models.adamw, parts=some_parts, folder=tmp_path)
    convert(tmp_path)
    on_ranks(2, start_with_the_head_frozen, setup=setup, folder=tmp_path)


def amsgrad(model):
    return torch.optim.AdamW(models.groups_of(model), lr=0.01, amsgrad=True)


OPTIMIZERS = {
    "Adafactor": zoo.make("Adafactor"),
    "Prodigy": zoo.make("Prodigy"),
    "NAdam": zoo.make("NAdam"),
    "AMSGrad": amsgrad,
}


def save_with(name, setup, folder):
    train_and_save(setup, OPTIMIZERS[name], lambda *_: None, folder)


def refuse(name, setup, lost, folder):
    engine, saved = (
        make_engine(setup, optimizer=OPTIMIZERS[name], seed=1, **each) for each in (UNIVERSAL, {})
    )
    before = weights_of(engine)
    with pytest.raises(UnsupportedError, match=f"and not {lost}. Nothing has been loaded"):
        engine.load_checkpoint(folder)
    assert_identical(weights_of(engine), before)
    saved.load_checkpoint(folder, "saved")
    engine.load_checkpoint(folder, load_optimizer_states=False)
    assert_identical(weights_of(engine), weights_of(saved))
    assert run(engine, [3]) == [3]


@pytest.mark.parametrize(
    ("name", "setup", "lost"),
    [
        ("Adafactor", "z2", "its state for whole tensors"),
        ("Prodigy", "z3", "its state for whole tensors"),
        ("NAdam", "z3", "mu_product"),
        ("AMSGrad", "z2", "max_exp_avg_sq"),
    ],
)
def test_a_state_that_the_conversion_has_lost_is_refused(name, setup, lost, on_ranks, tmp_path):
    if "whole" in lost and is_before("0.20.4"):
        pytest.skip("that release's converter fails on it")
    on_ranks(2, save_with, name=name, setup=setup, folder=tmp_path)
    convert(tmp_path)
    on_ranks(2, refuse, name=name, setup=setup, lost=lost, folder=tmp_path)
