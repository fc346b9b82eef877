"""A checkpoint from before or after a change of what is trained resumes, on any number of ranks."""

import prodigyopt
import pytest
import torch

from dsdecouple import DecoupleError
from tests.accelerate_opt_in.runs import loss_of
from tests.changes import loops
from tests.checkpoints.test_other_ranks import compare, on_both, rows
from tests.harness import models
from tests.harness.parity import assert_close, assert_identical, make_engine, weights_of
from tests.harness.setups import BASIC, tolerance_of

SETUPS = [*BASIC, "z0-fp16", "z1-bf16-accum32", "z2-offload", "z3-subgroups"]


def layers_with_adamw(model):
    return loops.by_layer(model, torch.optim.AdamW, eps=1e-2)


def layers_with_adafactor(model):
    return loops.by_layer(model, torch.optim.Adafactor, weight_decay=0.01)


def layers_with_prodigy(model):
    groups = [{"params": group["params"]} for group in loops.by_layer(model).param_groups]
    return prodigyopt.Prodigy(groups, d0=1e-2, eps=1e-2)


def train(engine, numbers):
    """The first layer trains from the third update on, and the other frozen one from the sixth."""
    for number in numbers:
        engine.module.first.requires_grad_(number >= 2)
        engine.module.frozen.requires_grad_(number >= 5)
        engine.backward(loss_of(engine, rows(number)))
        engine.step()


def unfreezing(setup, folder, resumes, optimizer):
    engine = make_engine(setup, loops.Staged, optimizer, models.decaying, seed=resumes)
    engine.start_phases()
    if resumes:
        engine.load_checkpoint(folder)
    else:
        train(engine, range(4))
        engine.save_checkpoint(folder)
    start = weights_of(engine)
    train(engine, range(4, 7))
    compare(folder, resumes, start, weights_of(engine), max(tolerance_of(setup), 1e-4))


@pytest.mark.parametrize("optimizer", [models.adamw, layers_with_adamw, layers_with_adafactor])
@pytest.mark.parametrize(
    ("setup", "worlds"), [*((setup, (2, 2)) for setup in SETUPS), ("z2", (2, 3)), ("z3", (3, 2))]
)
def test_a_fresh_script_resumes_after_the_unfreezing(setup, worlds, optimizer, on_ranks, tmp_path):
    on_both(on_ranks, worlds, unfreezing, setup=setup, folder=tmp_path, optimizer=optimizer)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", BASIC)
@pytest.mark.parametrize("optimizer", [models.adamw, layers_with_adamw, layers_with_adafactor])
def test_rolling_back_to_before_the_unfreezing(optimizer, setup, tmp_path):
    engine = make_engine(setup, loops.Staged, optimizer, models.decaying)
    engine.start_phases()
    train(engine, range(2))
    engine.save_checkpoint(tmp_path)
    train(engine, range(2, 6))
    expected = weights_of(engine)
    engine.load_checkpoint(tmp_path)
    train(engine, range(2, 6))
    assert_identical(weights_of(engine), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", BASIC)
@pytest.mark.parametrize("is_driven", [False, True])
def test_a_new_group_has_to_be_added_before_the_load(is_driven, setup, tmp_path):
    def add(engine):
        engine.optimizer.add_param_group({"params": loops.add_adapter(engine), "lr": 0.1})

    engine = make_engine(setup, optimizer=loops.trained_only)
    loops.train(engine, range(2))
    add(engine)
    loops.train(engine, range(2, 4))
    engine.save_checkpoint(tmp_path)
    loops.train(engine, range(4, 6))

    fresh = make_engine(setup, optimizer=loops.trained_only, seed=1)
    if is_driven:
        fresh.start_phases()
    if setup != "z0":  # There the optimizer is torch's own, and so is the error.
        with pytest.raises(DecoupleError, match=r"trains frozen\.down\.weight.*add_param_group"):
            fresh.load_checkpoint(tmp_path)
    add(fresh)
    fresh.load_checkpoint(tmp_path)
    loops.train(fresh, range(4, 6))
    assert_identical(weights_of(fresh), weights_of(engine))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", BASIC)
@pytest.mark.parametrize("option", [{"load_optimizer_states": False}, {"load_module_only": True}])
def test_the_weights_alone_load_whatever_is_trained(option, setup, tmp_path):
    engine = make_engine(setup, loops.Staged)
    engine.start_phases()
    train(engine, range(4))
    engine.save_checkpoint(tmp_path)
    saved = weights_of(engine)
    for model in (loops.Staged, lambda: models.Net().requires_grad_(True)):
        fresh = make_engine(setup, model, seed=1)
        fresh.start_phases()
        fresh.load_checkpoint(tmp_path, **option)
        for group in fresh.optimizer.param_groups:
            group["lr"] = 0.0
        loops.train(fresh, [0])
        dtype = next(fresh.parameters()).dtype
        assert_identical(*({k: v.to(dtype) for k, v in each.items()} for each in (weights_of(fresh), saved)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["z1", "z2-bf16"])
@pytest.mark.parametrize("kind", [layers_with_adamw, layers_with_adafactor, layers_with_prodigy])
def test_a_checkpoint_whose_optimizer_lacked_the_frozen_groups(kind, setup, tmp_path):
    """That is what the frameworks have saved on ZeRO-1 and 2, where DeepSpeed got a copy without them."""

    def without_frozen_groups(model):
        optimizer = kind(model)
        optimizer.param_groups = optimizer.param_groups[1::2]
        return optimizer

    def scheduler(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)

    engine = make_engine(setup, loops.Staged, without_frozen_groups, scheduler)
    loops.train(engine, range(2))
    engine.save_checkpoint(tmp_path)
    fresh = make_engine(setup, loops.Staged, kind, scheduler, seed=1)
    fresh.start_phases()
    fresh.load_checkpoint(tmp_path)
    for each in (engine, fresh):
        loops.train(each, range(2, 4))
    assert_identical(weights_of(fresh), weights_of(engine))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["z0-bf16", "z1", "z2-roundrobin", "z3"])
def test_no_parameter_gets_the_weights_of_another_of_its_shape(setup, tmp_path):
    def with_groups(*names):
        engine = make_engine(setup, optimizer=lambda model: loops.trained_only(model.last))
        for name in names:
            engine.optimizer.add_param_group({"params": engine.module.get_parameter(name)})
        loops.train(engine, range(2))
        return engine

    engine = with_groups("first.bias", "middle.bias")
    engine.save_checkpoint(tmp_path)
    with pytest.raises(DecoupleError, match=r"trains middle\.bias"):
        with_groups("first.bias", "tied.bias").load_checkpoint(tmp_path)
    swapped = with_groups("middle.bias", "first.bias")
    if setup == "z0-bf16":
        with pytest.raises(DecoupleError, match="in another order"):
            swapped.load_checkpoint(tmp_path)
        return
    swapped.load_checkpoint(tmp_path)
    for each in (engine, swapped):
        loops.train(each, range(2, 4))
    assert_close(weights_of(swapped), weights_of(engine), 1e-6)
