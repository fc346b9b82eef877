"""The `grads` opt-in, through the engine."""

import logging
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import (
    safe_get_full_grad,
    safe_get_local_grad,
    safe_set_full_grad,
)

import dsdecouple
from tests.branches import routes
from tests.dot_grads import loops
from tests.dot_grads.loops import edit, grads_of, trained, windows
from tests.engines.loops import discriminator_loss, generator_loss, pair
from tests.harness import models
from tests.harness.parity import (
    assert_identical,
    backward_on,
    batch,
    check,
    check_many,
    loss_on,
    make_engine,
    refused,
    weights_of,
)
from tests.harness.reference import Reference
from tests.harness.setups import EVERY, STAGES
from tests.phases.test_errors import with_outsider

pytestmark = pytest.mark.ranks(2)
SHARDED = STAGES[1:]


def check_with_grads(loop, setup, gas=2, **options):
    dsdecouple.enable("grads")
    return check(loop, setup, gas=gas, **options)


@pytest.mark.parametrize("setup", EVERY)
def test_edits_in_every_configuration(setup):
    check_with_grads(loops.edits_reach_the_clip_and_the_update, setup)


@pytest.mark.parametrize("setup", [*STAGES, "z0-fp16", "z0-bf16", "z2-fp16-growing", "z3-bf16-offload"])
@pytest.mark.parametrize("loop", [*loops.LOOPS[1:], *loops.SHARING_MEMORY])
def test_loops(loop, setup):
    check_with_grads(loop, setup)


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("setup", ["z1", "z2-bf16", "z3"])
def test_other_numbers_of_ranks(setup, world):
    check_with_grads(loops.edits_reach_the_clip_and_the_update, setup)


@pytest.mark.parametrize("setup", [*STAGES, "z3-persistent"])
def test_weights_that_are_moved_and_moved_back(setup):
    check_with_grads(loops.sharpness_aware, setup)


@pytest.mark.parametrize("setup", ["z1", "z2-bf16", "z2-fp16", "z3-bf16", "z3-fp16-offload"])
def test_a_loop_that_only_looks_keeps_its_bits(setup):
    def train():
        engine = make_engine(setup, gas=2)
        for _ in windows(engine):
            engine.accumulation_boundary()
            engine.step()
        return weights_of(engine)

    expected = train()
    dsdecouple.enable("grads")
    assert_identical(train(), expected)


@pytest.mark.parametrize(
    ("setup", "through"),
    [*((setup, "module") for setup in STAGES), *((setup, "engine") for setup in SHARDED)],
)
def test_after_a_bare_backward(setup, through):
    def loop(engine):
        seen = []
        for number in range(3):
            loss_on(engine, number, engine.module if through == "module" else None).backward()
            seen.append(grads_of(engine))
            edit(engine.module, number)
            engine.optimizer.step()
            engine.optimizer.zero_grad()
        return seen

    check_with_grads(loop, setup, gas=1)


@pytest.mark.parametrize("setup", STAGES)
def test_unused_parameters_have_none_and_ranks_may_differ(setup):
    check_with_grads(
        lambda engine: routes.train(engine, routes.APART, between=grads_of), setup, model=routes.Routed
    )


@pytest.mark.parametrize("setups", [("z2", "z3"), ("z3", "z0"), ("z1-fp16", "z2-bf16")])
def test_two_engines(setups):
    def loop(g, d):
        seen = []
        for number in range(3):
            d.backward(discriminator_loss(d, g(batch(g, number)).detach(), number))
            edit(d.module, number)
            g.backward(generator_loss(g, d, number), inputs=g if number else [g, d])
            seen += [grads_of(g), grads_of(d)]
            edit(g.module, number)
            d.step()
            g.step()
        return seen

    dsdecouple.enable("grads")
    check_many(loop, *pair(*setups))


@pytest.mark.parametrize("setup", ["z1", "z2-bf16", "z3"])
def test_the_optimizers_groups_and_hooks_have_the_gradient(setup):
    def loop(engine):
        optimizer = getattr(engine, "basic_optimizer", engine.optimizer)

        def halve(optimizer, *_):
            for param in optimizer.param_groups[0]["params"]:
                if param.grad is not None:
                    param.grad[0] *= 0.5

        optimizer.register_step_pre_hook(halve)
        for _ in windows(engine):
            for param in optimizer.param_groups[1]["params"]:
                if param.grad is not None:
                    param.grad.neg_()
            engine.step()

    check_with_grads(loop, setup)


@pytest.mark.parametrize("setup", ["z2", "z3"])
@pytest.mark.parametrize("optimizer", [torch.optim.Adafactor, torch.optim.Adagrad])
def test_other_kinds_of_optimizer(optimizer, setup):
    options = {"eps": 1e-2} if optimizer is torch.optim.Adagrad else {}
    check_with_grads(
        loops.a_loop_with_no_call_of_the_layer,
        setup,
        optimizer=lambda model: optimizer(model.parameters(), lr=0.05, **options),
    )


@pytest.mark.parametrize("setup", ["z2", "z3", "z3-offload"])
def test_deepspeeds_accessors_agree_with_it(setup):
    def loop(engine):
        seen, weight = [], engine.module.first.weight
        for _ in windows(engine, 2):
            weight.grad[0] = 0.5
            if isinstance(engine, Reference):
                seen.append(weight.grad.clone())
                weight.grad.neg_()
            else:
                seen.append(safe_get_full_grad(weight).clone())
                safe_set_full_grad(weight, -seen[-1])
                if setup != "z2" and dist.get_rank() == 0:
                    assert safe_get_local_grad(weight)[:5].tolist() == [-0.5] * 5
            seen.append(grads_of(engine))
            engine.step()
        return seen

    check_with_grads(loop, setup)


@pytest.mark.parametrize("setup", ["z2-bf16", "z3"])
def test_a_checkpoint_between_the_backward_and_the_update(setup, tmp_path):
    def loop(engine):
        for number in windows(engine, 2):
            edit(engine.module, number)
            engine.module.first.weight.data[0] = 0.25
            if not isinstance(engine, Reference):
                engine.save_checkpoint(tmp_path, tag=str(number))
            engine.module.first.weight.data[1] = 0.5
            engine.step()

    check_with_grads(loop, setup)
    loaded = make_engine(setup, gas=2)
    loaded.load_checkpoint(tmp_path, tag="0")
    assert weights_of(loaded)["first.weight"][0].tolist() == [0.25] * 5


@pytest.mark.parametrize("setup", SHARDED)
@pytest.mark.parametrize("how", ["noise", "none"])
def test_edits_that_differ_between_ranks_are_refused(how, setup):
    def loop(engine):
        for number in windows(engine, 2):
            weight = engine.module.middle.weight
            if number == 0:
                if how == "noise":
                    weight.grad += loops.noise_like(weight, dist.get_rank())
                elif dist.get_rank() == 1:
                    weight.grad = None
                engine.accumulation_boundary()
                refused(engine, ValueError, r"middle\.weight differs between ranks", engine.optimizer_step)
                engine.zero_grad()
            else:
                engine.step()

    check_with_grads(loop, setup)


@pytest.mark.parametrize("setup", ["z0-fp16-growing", "z2-fp16-growing", "z3-fp16-growing"])
def test_an_edit_cannot_hide_an_overflow(setup):
    dsdecouple.enable("grads")
    engine = make_engine(setup)
    before, scale = weights_of(engine), engine.optimizer.loss_scale
    engine.backward(loss_on(engine, 0) * (math.inf if dist.get_rank() else 1))
    for param in trained(engine).values():
        param.grad.nan_to_num_(0, 0, 0)
    engine.step()
    assert engine.optimizer.loss_scale == scale / 2
    assert len(engine.last_skipped_update().names) == len(trained(engine))
    if not setup.startswith("z0"):  # There, the step from DeepSpeed's set-up is undone.
        assert_identical(weights_of(engine), before)


@pytest.mark.parametrize("setup", ["z0-fp16-growing", "z2-fp16-growing", "z3-fp16"])
def test_zeroing_by_hand_ends_an_overflow(setup):
    def loop(engine):
        applied = []
        for number in range(4):
            engine.backward(loss_on(engine, number) * (math.inf if number == 1 else 1))
            applied.append(engine.optimizer_step())
            for param in trained(engine).values():
                param.grad.zero_()
        assert applied == [True, False, True, True]

    check_with_grads(loop, setup, gas=1)


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_switching_it_off_between_updates(setup):
    def loop(engine):
        dsdecouple.enable("grads")
        for number in windows(engine, 1):
            edit(engine.module, number)
            engine.step()
        dsdecouple.disable()
        dsdecouple.enable("engine")
        seen = []
        for _ in windows(engine, 2):
            assert isinstance(engine, Reference) or type(engine.module.first.weight.grad) is not torch.Tensor
            seen.append(grads_of(engine))
            engine.step()
        return seen

    check(loop, setup, gas=2)


def test_an_engine_that_the_layer_cannot_drive_is_refused():
    dsdecouple.enable("grads")
    engine = make_engine("z0", optimizer=with_outsider)
    with pytest.raises(dsdecouple.UnsupportedError, match=r"The grads opt-in .*outside the model"):
        backward_on(engine, 0)


@pytest.mark.parametrize(("setup", "per_element"), [("z2-bf16", 4), ("z3-bf16", 6), ("z3", 8)])
def test_the_price_is_logged_once_in_bytes(setup, per_element):
    dsdecouple.enable("grads")
    engine = make_engine(setup, gas=2)
    with mock.patch.object(logging.getLogger("dsdecouple"), "warning") as warning:
        for _ in windows(engine, 2):
            engine.step()
    elements = sum(param.numel() for param in models.Net().parameters() if param.requires_grad)
    lines = [call.args[0] for call in warning.call_args_list if "grads opt-in" in call.args[0]]
    assert len(lines) == (dist.get_rank() == 0)
    assert all(f"keeps {per_element * elements} bytes" in line for line in lines)
