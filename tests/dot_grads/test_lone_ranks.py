"""Reads and edits of `.grad`, and calls of the engine, that only some ranks make."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.accelerate_opt_in import runs
from tests.dot_grads.loops import grads_of, noise_like, trained
from tests.harness.models import Net
from tests.harness.parity import (
    assert_identical,
    backward_on,
    check,
    loss_on,
    make_engine,
    update,
    weights_of,
)
from tests.harness.reference import Reference
from tests.harness.setups import STAGES
from tests.weights.test_lone_ranks import impatient, is_rank

pytestmark = pytest.mark.ranks(2)
SHARDED = STAGES[1:]

WAITS = {
    "barrier": lambda engine: dist.barrier(),
    "clip": lambda engine: engine.clip_grad_norm_(1.0),
    "torch's clip": lambda engine: nn.utils.clip_grad_norm_(engine.parameters(), 1.0),
    "clip by value": lambda engine: engine.clip_grad_value_(0.1),
    "edit": lambda engine: [param.grad.mul_(0.5) for param in trained(engine).values()],
    "update": lambda engine: None,
    "set_grad": lambda engine: engine.set_grad(
        engine.module.last.bias, noise_like(engine.module.last.bias, 0).float()
    ),
    "a part's zero_grad": lambda engine: engine.module.last.zero_grad(),
}


def logged(engine):
    grads = [param.grad for param in trained(engine).values()]
    total = nn.utils.clip_grad_norm_(engine.parameters(), math.inf)
    return [grads_of(engine), total, torch.stack([grad.norm() + grad.mean() for grad in grads])]


def logging_loop(wait):
    def loop(engine):
        engine.start_phases()
        seen = []
        for number in range(3):
            backward_on(engine, number)
            if is_rank(number % dist.get_world_size()):
                seen.append(logged(engine))
            WAITS[wait](engine)
            engine.step()
        return seen

    return loop


@pytest.mark.parametrize("setup", ["z0", "z0-fp16", "z1-bf16-accum32", "z2-fp16", "z3-offload"])
@pytest.mark.parametrize("wait", WAITS)
def test_one_rank_logs_while_the_others_wait(wait, setup):
    check(logging_loop(wait), setup)


@pytest.mark.parametrize("world", [3])
@pytest.mark.parametrize("setup", SHARDED)
def test_one_of_three_logs(setup, world):
    check(logging_loop("edit"), setup)


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_one_rank_logs_each_gradient_ahead_of_its_edit(setup):
    def loop(engine):
        engine.start_phases()
        backward_on(engine, 0)
        seen = []
        for param in trained(engine).values():
            seen += [param.grad.norm()] if is_rank(0) else []
            param.grad.mul_(0.5).clamp_(-0.1, 0.1)
        engine.step()
        return seen

    check(loop, setup)


def test_zero_grad_after_an_exception_on_one_rank_does_not_wait_for_long():
    def fail(_grad):
        raise MemoryError

    engine = make_engine("z1", lambda: Net().requires_grad_(True))  # Frozen ones would have the ranks meet.
    engine.start_phases()
    if is_rank(0):
        with engine.module.first.bias.register_hook(fail), pytest.raises(MemoryError):
            backward_on(engine, 0)
        with impatient(), pytest.raises(ValueError, match=r"has waited .* in zero_grad\(\)"):
            engine.zero_grad()
    dist.all_reduce(torch.ones(1, device=engine.device))


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_one_rank_logs_in_mid_window_ahead_of_a_forced_boundary(setup):
    def loop(engine):
        engine.start_phases()
        backward_on(engine, 0)
        seen = logged(engine) if is_rank(0) else None
        engine.accumulation_boundary(force=True)
        engine.step()
        return seen

    check(loop, setup, gas=4)


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_a_read_that_is_not_served_raises_and_the_loop_goes_on(setup):
    def loop(engine):
        engine.start_phases()
        for number in range(2):
            backward_on(engine, number)
            engine.optimizer_step()
            if is_rank(0) and not isinstance(engine, Reference):
                assert engine.module.first.weight.grad.shape == (7, 5)
                with impatient(), pytest.raises(ValueError, match=r"\.grad of first\.weight.*barrier"):
                    engine.module.first.weight.grad.norm()
            engine.zero_grad()

    check(loop, setup)


@pytest.mark.parametrize("setup", ["z2", "z3"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_read_of_what_the_others_have_dropped_raises(set_to_none, setup):
    engine = make_engine(setup)
    backward_on(engine, 0)
    engine.optimizer_step()
    if is_rank(0):
        with pytest.raises(ValueError, match=r"first\.weight, which other ranks have .* dropped"):
            engine.module.first.weight.grad.clone()
    else:
        engine.zero_grad(set_to_none)
    dist.barrier()


def edits_what_it_has_assigned(weight):
    weight.grad = held = torch.zeros_like(weight)
    held.add_(dist.get_rank())
    return held


EDITS = {
    "one rank's": lambda weight: is_rank(1) and weight.grad.mul_(2),
    "a factor": lambda weight: weight.grad.mul_(2 + dist.get_rank()),
    "noise": lambda weight: weight.grad.add_(noise_like(weight, dist.get_rank())),
    "an assignment": lambda weight: setattr(weight, "grad", noise_like(weight, dist.get_rank())),
    "None": lambda weight: is_rank(0) and setattr(weight, "grad", None),
    "through another name": edits_what_it_has_assigned,
}


@pytest.mark.parametrize("setup", ["z1", "z2-fp16", "z3"])
@pytest.mark.parametrize("how", EDITS)
def test_edits_that_differ_raise_by_the_update(how, setup):
    def loop(engine):
        engine.start_phases()
        if not isinstance(engine, Reference):
            backward_on(engine, 9)
            engine.clip_grad_norm_(1.0)
            _held = EDITS[how](engine.module.middle.weight)
            for _ in range(2):
                with pytest.raises(ValueError, match=r"middle\.weight differs between ranks.*zero_grad"):
                    engine.optimizer_step()
            engine.zero_grad()
        backward_on(engine, 0)
        update(engine)

    check(loop, setup)


@pytest.mark.parametrize("setup", SHARDED)
def test_a_gradient_that_only_one_rank_has_cleared_raises(setup):
    engine = make_engine(setup)
    backward_on(engine, 0)
    engine.optimizer_step()
    for param in engine.parameters() if is_rank(0) else ():
        param.grad = None
    backward_on(engine, 1)
    with pytest.raises(ValueError, match="differs between ranks"):
        engine.optimizer_step()


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_a_zero_grad_of_one_rank_in_mid_window_raises_by_the_update(setup):
    engine = make_engine(setup, gas=2)
    engine.start_phases()
    backward_on(engine, 0)
    engine.step()
    if is_rank(0):
        engine.zero_grad()
    backward_on(engine, 1)
    with pytest.raises(ValueError, match="differs between ranks"):
        engine.step()


@pytest.mark.parametrize("setup", ["z0", "z2"])
def test_one_rank_drops_a_leftover_gradient_ahead_of_the_others(setup):
    def loop(engine):
        engine.start_phases()
        for number in range(2):
            engine.zero_grad()
            backward_on(engine, number)
            engine.optimizer_step()
            backward_on(engine, 9)  # As a generator's loss reaches the discriminator.
            if is_rank(0):
                engine.module.zero_grad()
            dist.barrier()

    check(loop, setup)


def test_one_rank_goes_on_to_a_bare_backward():
    engine = make_engine("z2")
    engine.start_phases()
    loss_on(engine, 0).backward()
    with pytest.raises(ValueError, match="rank 0 to an update; rank 1 to a further backward"):
        engine.optimizer_step() if is_rank(0) else loss_on(engine, 1).backward()


def clears_by_hand(engine):
    for param in engine.parameters():
        param.grad = None
    backward_on(engine, 5)


LONE_CALLS = {  # The last rank's, and what the error calls it. The others update.
    "zero_grad": (lambda engine: engine.zero_grad(), r"zero_grad\(\)"),
    "the optimizer's": (lambda engine: engine.optimizer.zero_grad(), r"zero_grad\(\)"),
    "the module's": (lambda engine: engine.module.zero_grad(), r"zero_grad\(\)"),
    "goes on": (lambda engine: engine.backward(loss_on(engine, 5)), "a (forward|further backward)"),
    "clears by hand": (clears_by_hand, "a (forward|further backward)"),
    "barrier": (lambda engine: dist.barrier(), "a barrier"),
    "clip": (lambda engine: engine.clip_grad_norm_(1.0), "a clip"),
    "norm": (lambda engine: engine.grad_norm(), "a norm"),
    "norms": (lambda engine: engine.grad_norms(), r"grad_norms\(\)"),
    "get_grad": (lambda engine: engine.get_grad(engine.module.first.weight), r"get_grad\(\)"),
}


def disagree(call, setup, others):
    work, name = LONE_CALLS[call]

    def loop(engine):
        engine.start_phases()
        if not isinstance(engine, Reference):
            before, last = weights_of(engine), dist.get_world_size() - 1
            backward_on(engine, 9)
            with pytest.raises(
                ValueError, match=rf"{others} to an update; rank {last} to {name}.*all-reduce"
            ):
                work(engine) if is_rank(last) else engine.optimizer_step()
            assert_identical(weights_of(engine), before)
            if call == "clears by hand":
                backward_on(engine, 9)
            engine.zero_grad()
        for number in range(2):
            backward_on(engine, number)
            update(engine, 1.0)

    check(loop, setup)


@pytest.mark.parametrize("setup", STAGES)
@pytest.mark.parametrize("call", LONE_CALLS)
def test_every_rank_raises_where_one_does_not_update(call, setup):
    disagree(call, setup, "rank 0")


@pytest.mark.parametrize("world", [3])
@pytest.mark.parametrize("setup", ["z2-fp16", "z3"])
@pytest.mark.parametrize("call", ["zero_grad", "goes on"])
def test_the_error_names_the_ranks_of_three(call, setup, world):
    disagree(call, setup, "ranks 0, 1")


def test_ranks_that_update_different_engines_raise():
    engines = [make_engine("z2"), make_engine("z2")]
    for engine in engines:
        engine.start_phases()
        backward_on(engine, 0)
    with pytest.raises(ValueError, match=r"rank 0 to an update of engine \d+; rank 1 to an update of engine"):
        engines[dist.get_rank()].optimizer_step()


@pytest.mark.parametrize("setup", STAGES)
def test_an_accelerate_script_in_which_one_rank_leaves_out_its_step(setup):
    with runs.fresh_process():
        accelerator = runs.make_accelerator(setup)
        model, optimizer = runs.prepared(accelerator)
        runs.train(accelerator, model, optimizer, range(1))
        before, loss = weights_of(model), runs.loss_of(model, 1) * (math.nan if is_rank(1) else 1)
        accelerator.backward(loss)
        with pytest.raises(ValueError, match=r"rank 0 to an update; rank 1 to zero_grad\(\)"):
            optimizer.zero_grad() if loss.isnan() else optimizer.step()
        assert_identical(weights_of(model), before)


@pytest.mark.parametrize(("own", "given"), [(True, False), (False, None), (False, True)])
def test_join_uneven_inputs_is_refused_where_it_would_hang(own, given):
    with runs.fresh_process():
        accelerator = runs.make_accelerator("z2")
        model, optimizer = runs.prepared(accelerator)
        with pytest.warns(UserWarning, match="no effect"), accelerator.join_uneven_inputs([model]):
            runs.train(accelerator, model, optimizer, range(1))
        accelerator.even_batches = own
        with pytest.raises(RuntimeError, match=r"join_uneven_inputs\(\).*drop_last"):
            accelerator.join_uneven_inputs([model], even_batches=given).__enter__()
