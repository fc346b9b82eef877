"""`.grad` on a driven engine, with no opt-in."""

import copy
import io
import math

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_grad, safe_update_full_grad_vectorized
from torch import nn

import dsdecouple
from tests.branches import routes
from tests.dot_grads import loops
from tests.dot_grads.loops import edit, grads_of, noise_like, trained, windows
from tests.engines.loops import discriminator_loss, generator_loss, pair
from tests.gradients.test_experts import sgd as expert_sgd
from tests.harness.experts import Dense, Sparse
from tests.harness.parity import (
    assert_close,
    assert_identical,
    backward_on,
    batch,
    check,
    check_many,
    loss_on,
    make_engine,
    make_reference,
    refused,
    weights_of,
)
from tests.harness.reference import Reference
from tests.harness.setups import EVERY, STAGES, tolerance_of

pytestmark = pytest.mark.ranks(2)
SOME = ["z0-fp16", "z1-bf16-accum32", "z2", "z3-bf16"]


def check_driven(loop, setup, gas=2, **options):
    def driven(engine):
        engine.start_phases()
        return loop(engine)

    return check(driven, setup, gas=gas, **options)


@pytest.mark.parametrize("setup", EVERY)
def test_edits_in_every_configuration(setup):
    check_driven(loops.edits_reach_the_clip_and_the_update, setup)


@pytest.mark.parametrize("setup", ["z0-bf16", "z1", "z2-fp16-growing", "z3-bf16-offload", *SOME])
@pytest.mark.parametrize("loop", [*loops.LOOPS[1:], *loops.SHARING_MEMORY, loops.sharpness_aware])
def test_loops(loop, setup):
    if loop is loops.sharpness_aware:  # In 16 bits, a step there and back would round.
        setup = setup[:2]
    check_driven(loop, setup)


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("setup", ["z1", "z2-bf16", "z3"])
@pytest.mark.parametrize("loop", [loops.edits_reach_the_clip_and_the_update, loops.reads_of_every_kind])
def test_other_numbers_of_ranks(loop, setup, world):
    check_driven(loop, setup)


@pytest.mark.parametrize("setup", ["z0-fp16", "z1", "z1-bf16-accum32", "z2", "z2-offload", "z3"])
def test_in_mid_window_it_is_the_gradient_so_far(setup):
    def loop(engine):
        seen = []
        for number in range(6):
            backward_on(engine, number)
            seen.append(grads_of(engine))
            engine.module.first.weight.grad[:3] = 0
            if number == 3:
                engine.module.last.weight.grad = None
            engine.step()
        return seen

    check_driven(loop, setup, gas=3)


@pytest.mark.parametrize("setup", ["z0-fp16", "z1", "z2", "z3"])
def test_unused_parameters_have_none_and_ranks_may_differ(setup):
    def between(engine):
        missing = [name for name, param in trained(engine).items() if param.grad is None]
        dist.all_reduce(torch.ones(1, device=engine.module.first.weight.device))  # As for a logged loss.
        for param in trained(engine).values():
            if param.grad is not None:
                param.grad.div_(1 + param.grad.norm())
        return missing, grads_of(engine)

    check(lambda engine: routes.train(engine, routes.APART, between=between), setup, model=routes.Routed)


@pytest.mark.parametrize("setup", ["z1", "z2"])
def test_an_edit_reaches_a_gradient_that_came_late(setup):
    def between(engine):
        for param in trained(engine).values():
            if param.grad is not None:
                param.grad.clamp_(-0.05, 0.05)

    def loop(engine):
        routes.train(engine, routes.APART, between=between)

    check(loop, f"{setup}-overlap", model=lambda: routes.Routed(reentrant=True))


@pytest.mark.parametrize("setup", ["z1", "z2", "z3"])
@pytest.mark.parametrize("through", ["module", "engine"])
def test_after_a_bare_backward(setup, through):
    def loop(engine):
        seen = []
        for number in range(3):
            loss_on(engine, number, engine.module if through == "module" else None).backward()
            seen.append(grads_of(engine))
            edit(engine.module, number)
            engine.optimizer.step()
            for param in engine.parameters():
                del param.grad
        return seen

    check_driven(loop, setup, gas=1)


@pytest.mark.parametrize("setup", ["z0", "z1-overlap", "z2", "z2-fp16", "z3", "z3-persistent"])
def test_a_hook_after_the_accumulation_has_this_ranks_gradient(setup):
    def mask(param):
        if param.grad is not None:
            param.grad[:3] = 0

    def loop(engine):
        for param in trained(engine).values():
            param.register_post_accumulate_grad_hook(mask)
        for _ in windows(engine):
            engine.step()

    check_driven(loop, setup)


@pytest.mark.parametrize("setups", [("z2", "z3"), ("z1-fp16", "z2-bf16")])
def test_two_engines_that_clear_by_hand(setups):
    def loop(g, d):
        g.start_phases()
        d.start_phases()
        for number in range(3):
            for param in d.parameters():
                param.grad = None
            d.backward(discriminator_loss(d, g(batch(g, number)).detach(), number))
            d.optimizer_step()
            g.backward(generator_loss(g, d, number), inputs=[g, d])
            g.module.last.bias.grad.add_(d.module.last.bias.grad.mean())
            g.step()

    check_many(loop, *pair(*setups))


@pytest.mark.parametrize("setup", ["z0-bf16", "z1", "z2-bf16", "z3"])
def test_through_the_optimizers_groups_and_its_pre_hook(setup):
    def loop(engine):
        optimizer = getattr(engine, "basic_optimizer", engine.optimizer)
        engine.zero_grad()
        from_the_start = [param for param in optimizer.param_groups[1]["params"] if param.requires_grad]

        def halve(optimizer, *_):
            for param in optimizer.param_groups[0]["params"]:
                if param.grad is not None:
                    param.grad[0] *= 0.5

        optimizer.register_step_pre_hook(halve)
        for _ in windows(engine):
            for param in from_the_start:
                param.grad.neg_()
            engine.optimizer_step()
            for group in optimizer.param_groups:
                for param in group["params"]:
                    param.grad = None

    check_driven(loop, setup)


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_the_state_is_not_missed_through_the_groups(setup):
    engine = make_engine(setup)
    backward_on(engine, 0)
    engine.optimizer_step()
    optimizer = engine.basic_optimizer
    saved = optimizer.state_dict()
    assert (
        [len(group["params"]) for group in saved["param_groups"]]
        == [1, 1]
        == [*map(len, saved["state"].values())]
    )
    optimizer.load_state_dict(saved)
    param, *_ = optimizer.param_groups[0]["params"]
    assert param is engine.module.first.weight
    with pytest.raises(dsdecouple.UnsupportedError, match="gathered_optimizer_state"):
        optimizer.state[param]
    with engine.gathered_optimizer_state():
        assert optimizer.state[param]["momentum_buffer"].shape == param.shape


@pytest.mark.parametrize("setup", ["z2", "z3"])
@pytest.mark.parametrize("optimizer", [torch.optim.Adafactor, torch.optim.Adagrad])
def test_other_kinds_of_optimizer(optimizer, setup):
    options = {"eps": 1e-2} if optimizer is torch.optim.Adagrad else {}
    check_driven(
        loops.a_loop_with_no_call_of_the_layer,
        setup,
        optimizer=lambda model: optimizer(model.parameters(), lr=0.05, **options),
    )


@pytest.mark.parametrize("setup", ["z0-fp16", "z2", "z1-bf16-accum32"])
def test_each_rank_edits_its_own_expert(setup):
    def loop(engine):
        engine.start_phases()
        for _ in windows(engine, 2):
            for param in engine.module.parameters():
                param.grad.div_(1 + param.grad.norm())
            engine.step()

    reference = make_reference(setup, model=Dense, optimizer=expert_sgd, gas=2)
    engine = make_engine(setup, model=lambda: Sparse(2), optimizer=expert_sgd, gas=2)
    start, rename = weights_of(reference), engine.module.dense_name
    loop(engine)
    loop(reference)
    changes = {rename(name): weight - start[rename(name)] for name, weight in weights_of(engine).items()}
    expected = {name: weights_of(reference)[name] - start[name] for name in changes}
    assert_close(changes, expected, tolerance_of(setup))


@pytest.mark.parametrize("setup", ["z2-bf16", "z2-fp16", "z3-fp16-offload"])
def test_a_loop_that_only_looks_keeps_its_bits(setup):
    def train(look):
        engine = make_engine(setup, gas=2, gradient_clipping=0.5)
        for _ in windows(engine):
            look(engine)
            engine.step()
        return weights_of(engine)

    assert_identical(train(grads_of), train(lambda engine: None))


@pytest.mark.parametrize("setup", ["z0-fp16-growing", "z2-fp16-growing", "z3-fp16-growing"])
@pytest.mark.parametrize("how", ["in place", "assignment"])
def test_an_edit_cannot_hide_an_overflow(how, setup):
    engine = make_engine(setup)
    engine.start_phases()
    before, scale = weights_of(engine), engine.optimizer.loss_scale
    engine.backward(loss_on(engine, 0) * (math.inf if dist.get_rank() else 1))
    for param in trained(engine).values():
        if how == "in place":
            param.grad.nan_to_num_(0, 0, 0)
        else:
            param.grad = torch.zeros_like(param)
    engine.step()
    assert engine.optimizer.loss_scale == scale / 2
    assert_identical(weights_of(engine), before)


@pytest.mark.parametrize("setup", ["z0-fp16-growing", "z2-fp16-growing", "z3-fp16"])
@pytest.mark.parametrize("to_none", [False, True])
def test_clearing_by_hand_ends_an_overflow(to_none, setup):
    def loop(engine):
        applied = []
        for number in range(4):
            engine.backward(loss_on(engine, number) * (math.inf if number == 1 else 1))
            applied.append(engine.optimizer_step())
            for param in trained(engine).values():
                param.grad = None if to_none else param.grad.zero_()
        assert applied == [True, False, True, True]

    check_driven(loop, setup, gas=1)


@pytest.mark.parametrize("setup", ["z0-fp16", *STAGES[1:]])
def test_clearing_by_hand_after_an_interrupted_backward(setup):
    def fail(_grad):
        raise MemoryError

    def loop(engine):
        for number in range(3):
            if number == 1:
                with engine.module.first.bias.register_hook(fail), pytest.raises(MemoryError):
                    backward_on(engine, 9)
                for param in engine.parameters():
                    if param.grad is not None:
                        del param.grad
            backward_on(engine, number)
            engine.step()

    check_driven(loop, setup, gas=1)


@pytest.mark.parametrize("setup", ["z0-fp16", "z2-fp16", "z3-fp16"])
def test_deepspeeds_accessors_keep_the_loss_scale(setup):
    engine = make_engine(setup)
    engine.start_phases()
    backward_on(engine, 0)
    weight = engine.module.first.weight
    before = weight.grad.clone()
    assert_close(safe_get_full_grad(weight), 128 * before, 1e-6)
    safe_update_full_grad_vectorized([weight], lambda grad, _: grad + 128)
    assert_close(weight.grad, before + 1, 1e-3)


@pytest.mark.parametrize("setup", ["z2-bf16", "z3"])
def test_the_model_is_copied_moved_saved_and_compiled_with_a_gradient(setup, tmp_path):
    def loop(engine):
        for number in windows(engine, 2):
            edit(engine.module, number)
            assert all(param.grad is None for param in copy.deepcopy(engine.module).parameters())
            engine.module.to(engine.module.first.weight.device)
            torch.save(engine.module.state_dict(keep_vars=False), io.BytesIO())
            if not isinstance(engine, Reference):
                engine.save_checkpoint(tmp_path, tag=str(number))
            if engine.module.last.bias.is_cpu:
                halve = torch.compile(lambda param: param.grad.mul_(0.5), backend="aot_eager")
                halve(engine.module.first.weight)
            engine.step()

    check_driven(loop, setup)


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_what_cannot_be_done_is_refused_and_changes_nothing(setup):
    def loop(engine):
        weight = engine.module.first.weight
        backward_on(engine, 0)
        held = weight.grad
        engine.zero_grad()
        refused(engine, dsdecouple.PhaseOrderError, r"first\.weight.*\.clone\(\)", held.sum)
        wrong = noise_like(engine.module.last.weight, 0)
        for _ in windows(engine, 1):
            refused(
                engine, ValueError, r"first\.weight has the shape", lambda: setattr(weight, "grad", wrong)
            )
            refused(engine, dsdecouple.UnsupportedError, r"t_\(\).*gathered_grads", weight.grad.t_)
            engine.step()

    check_driven(loop, setup)


def test_a_window_that_goes_on_from_a_gradient_of_which_one_rank_has_no_part():
    def loop(engine):
        engine.module.first.bias.grad = held = torch.ones_like(engine.module.first.bias)
        for _ in windows(engine, 1):
            engine.step()
        return held

    check_driven(loop, "z2")


def test_an_assigned_tensor_that_is_edited_in_mid_window_is_refused():
    engine = make_engine("z1", gas=2)
    engine.start_phases()
    engine.module.first.weight.grad = held = torch.zeros_like(engine.module.first.weight)
    backward_on(engine, 0)
    held.add_(1)
    with pytest.raises(dsdecouple.PhaseOrderError, match=r"first\.weight was edited in mid-window"):
        engine.accumulation_boundary(force=True)


def test_a_stock_loop_and_a_program_without_the_layer_have_torchs_own():
    engine, other = make_engine("z2"), make_engine("z2")
    other.start_phases()
    backward_on(engine, 0)
    assert grads_of(engine) == {}
    engine.step()
    dsdecouple.disable()
    assert "grad" not in vars(nn.Parameter)
    assert safe_get_full_grad.__code__.co_name == "safe_get_full_grad"
    dsdecouple.enable("engine")
    backward_on(other, 0)
    assert len(grads_of(other)) == 7
