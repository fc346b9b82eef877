"""Weights that the loop edits in place, although DeepSpeed updates master copies of them."""

import contextlib
import io

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param

import dsdecouple
from dsdecouple.shards import Run
from dsdecouple.weights.fingerprints import Fingerprints
from tests.harness import models
from tests.harness.parity import (
    assert_as_stock,
    assert_identical,
    assert_same_changes,
    backward_on,
    batch,
    check,
    check_many,
    is_released,
    loss_on,
    make_engine,
    make_reference,
    refused,
    update,
    weights_of,
)
from tests.harness.reference import Reference
from tests.harness.setups import BASIC, EVERY, STAGES, device, tolerance_of

pytestmark = pytest.mark.ranks(2)


def clamp(engine, bound=0.25):
    with engine.keep_gathered():
        for param in engine.parameters():
            param.data.clamp_(-bound, bound)


def clamping(engine):
    clamp(engine, 0.375)
    for number in range(3):
        backward_on(engine, number)
        update(engine)
        if number < 2:
            clamp(engine)


@pytest.mark.parametrize("setup", EVERY)
def test_a_clamp_after_each_update(setup):
    check(clamping, setup)


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("setup", ["z1", "z2-bf16", "z3-bf16"])
def test_on_one_and_three_ranks(world, setup):
    check(clamping, setup)


@pytest.mark.parametrize("setup", ["z0-bf16", "z1-bf16-accum32", "z2", "z3-bf16-persistent", "z3-persistent"])
def test_other_ways_to_edit_a_parameter_that_is_whole(setup):
    def loop(engine):
        module = engine.module
        edits = [
            lambda: module.first.weight.copy_(module.first.weight.flip(0)),
            module.middle.weight.neg_,
            lambda: setattr(module.first.bias, "data", module.first.bias.data * 2),
            lambda: module.frozen.weight.data.mul_(2),
            lambda: module.last.bias.data.fill_(0),
        ]
        for number, edit in enumerate(edits):
            backward_on(engine, number)
            with torch.no_grad():
                edit()
            update(engine)

    check(loop, setup)


@pytest.mark.parametrize("setup", ["z2-bf16", "z3", "z3-bf16"])
def test_edits_in_the_other_blocks_that_gather(setup):
    def loop(engine):
        weight = engine.module.first.weight
        backward_on(engine, 0)
        with engine.gathered_grads():
            weight.data.mul_(2)
        update(engine)
        with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
            weight.data.neg_()
        with engine.keep_gathered():
            backward_on(engine, 1)
            engine.module.frozen.weight.data.mul_(2)
            engine.module.middle.weight.data.zero_()
            update(engine)
            engine.module.last.weight.data.neg_()
        backward_on(engine, 2)
        update(engine)

    check(loop, setup)


@pytest.mark.parametrize("rows", [[0, 1], [0, 2048]])
def test_an_edit_that_keeps_the_sum_of_a_large_weight(rows):
    def loop(engine):
        weight = engine.module.weight
        for number in range(2):
            if number:
                weight.data[rows, 1] *= -1
            else:
                weight.data[rows] = weight.data[rows[::-1]]
            engine.backward(engine(batch(engine, number, 4)).square().sum(1).mean())
            update(engine)

    check(loop, "z2", model=lambda: torch.nn.Linear(4, 5000))


@pytest.mark.parametrize("rows", [1, 16, 24, 29])
def test_an_edit_of_one_element_is_found_anywhere_in_a_large_weight(rows):
    weight = torch.randn(rows * 2042 + 3, device=device())
    fingerprints = Fingerprints()
    runs = {0: Run(weight, 0, len(weight))}
    fingerprints.note(runs)
    for position in [*range(0, len(weight), 997), len(weight) - 1]:
        assert fingerprints.changed(runs) == []
        weight[position] *= -1
        assert fingerprints.changed(runs) == [0]
        weight[position] *= -1


@pytest.mark.parametrize("setup", BASIC)
def test_a_critic_that_stock_steps_beside_a_generator_with_inputs(setup):
    def loop(critic, other):
        for number in range(3):
            backward_on(other, number, inputs=other)
            other.step()
            clamp(critic)
            backward_on(critic, number)
            critic.step()

    check_many(loop, (setup, {"optimizer": models.plain_sgd}), "z1")


@pytest.mark.parametrize("setup", STAGES)
def test_a_target_network_follows_by_soft_updates(setup):
    def loop(online, target):
        for number in range(3):
            with torch.no_grad():
                wanted = target(batch(target, number))
            online.backward(
                loss_on(online, number) + (online(batch(online, number)) - wanted).square().mean()
            )
            update(online)
            with online.keep_gathered(), target.keep_gathered():
                for own, followed in zip(target.parameters(), online.parameters(), strict=True):
                    own.data.lerp_(followed.data, 0.5)

    check_many(loop, setup, ("z3", {"optimizer": None, "seed": 1}))


@pytest.mark.parametrize("setup", ["z1-bf16", "z1-bf16-accum32", "z3", "z3-persistent", "z3-bf16-persistent"])
def test_an_edit_of_the_master_weights_counts_too(setup, tmp_path):
    def loop(engine):
        weight = engine.module.first.weight
        for number in range(3):
            backward_on(engine, number)
            update(engine)
            if isinstance(engine, Reference):
                weight.data[:3] *= -1
            else:
                if number == 1:
                    engine.save_checkpoint(tmp_path)
                    backward_on(engine, 9)
                    update(engine)
                    engine.load_checkpoint(tmp_path)
                with engine.keep_gathered() if number else contextlib.nullcontext():
                    value = safe_get_full_fp32_param(weight)
                    value[:3] *= -1
                    safe_set_full_fp32_param(weight, value)
            with engine.keep_gathered():
                engine.module.last.weight.data.mul_(0.5)
            # The forward would not see the master weights before the next update.
            engine.set_grad(weight, torch.zeros(6, 6))
            engine.set_grad(engine.module.last.weight, torch.zeros(1, 6))
            update(engine)

    check(loop, setup, model=EvenNet, optimizer=models.plain_sgd)


class EvenNet(torch.nn.Module):
    """DeepSpeed's setter fails on ZeRO-3 for a weight that needs padding."""

    def __init__(self):
        super().__init__()
        self.stem, self.first, self.last = torch.nn.Linear(5, 6), torch.nn.Linear(6, 6), torch.nn.Linear(6, 1)

    def forward(self, x):
        return self.last(self.first(self.stem(x.to(self.stem.weight.dtype))).tanh()).float()


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-bf16"])
def test_elements_that_an_edit_leaves_keep_their_fp32_bits(setup):
    def run(edit):
        engine = make_engine(setup)
        backward_on(engine, 0)
        update(engine)
        backward_on(engine, 1)
        with engine.keep_gathered():
            edit(engine.module.first.weight.data)
        update(engine)
        return weights_of(engine)["first.weight"]

    edited, unedited = run(lambda weight: weight[0].zero_()), run(lambda _: None)
    assert torch.equal(edited[1:], unedited[1:])
    assert not torch.equal(edited[0], unedited[0])


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-bf16", "z3-persistent"])
def test_a_checkpoint_holds_the_edit(setup, tmp_path):
    unbroken, resumed = make_engine(setup), make_engine(setup)
    backward_on(unbroken, 0)
    update(unbroken)
    clamp(unbroken)
    unbroken.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    assert max(weight.abs().max() for weight in weights_of(resumed).values()) < 0.26
    for engine in (unbroken, resumed):
        backward_on(engine, 1)
        update(engine)
    assert_identical(weights_of(resumed), weights_of(unbroken))


def clamping_after_stock_steps(engine):
    for number in range(3):
        backward_on(engine, number)
        engine.step()
        for param in engine.parameters():
            param.data.clamp_(-0.25, 0.25)
        if dsdecouple.status().enabled:  # A read changes no loop.
            with engine.gathered_grads():
                pass


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3-persistent"])
def test_a_stock_loop_keeps_its_bits(setup):
    assert_as_stock(clamping_after_stock_steps, setup)


@pytest.mark.oldest
def test_a_stock_loop_keeps_its_bits_when_gathers_end_late():
    backend = deepspeed.comm.comm.cdb
    gather, handles = backend.all_gather_function, []

    class Late:
        """The worst that gloo may do: the result arrives only when it is waited for."""

        def __init__(self, output, arrived):
            self.pending = [(output.fill_(torch.nan), arrived)]
            handles.append(self)

        def wait(self):
            if self.pending:
                torch.Tensor.copy_(*self.pending.pop())

    def gather_late(output_tensor, input_tensor, group, async_op):
        if not async_op or dist.get_backend() == "nccl":  # It ends them in order.
            return gather(output_tensor, input_tensor, group=group, async_op=async_op)
        gather(arrived := torch.empty_like(output_tensor), input_tensor, group=group)
        return Late(output_tensor, arrived)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "all_gather_function", gather_late)
        assert_as_stock(clamping_after_stock_steps, "z3-persistent")
    assert handles or dist.get_backend() == "nccl"


@pytest.mark.parametrize("setup", ["z2", "z3-bf16"])
def test_keep_gathered_keeps_edits_between_stock_steps(setup):
    def loop(engine):
        for number in range(3):
            if number:
                clamp(engine)
            backward_on(engine, number)
            engine.step()

    check(loop, setup)


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_keep_gathered_holds_only_what_it_is_given(setup):
    def loop(engine):
        module = engine.module
        for params, error in [([], ValueError), (torch.ones(1), ValueError), ("first", TypeError)]:
            refused(engine, error, "params", lambda params=params: engine.keep_gathered(params).__enter__())
        with engine.keep_gathered(module.first):
            assert is_released(module.last.weight) == (setup == "z3" and not isinstance(engine, Reference))
            module.first.weight.data.neg_()
        backward_on(engine, 0)
        update(engine)

    check(loop, setup)


def _gather_and_release(engine, _folder):
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        pass


def _round_trip(engine, folder):
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)


def _reload_optimizer(engine, _folder):
    torch.save(engine.optimizer.state_dict(), saved := io.BytesIO())
    state = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    engine.optimizer.load_state_dict([state] * dist.get_world_size())


def _switch_off_and_on(_engine, _folder):
    dsdecouple.disable()
    dsdecouple.enable("engine")


RELEASES = {
    "gather": _gather_and_release,
    "export": lambda engine, folder: engine.save_16bit_model(folder),
    "cache": lambda engine, _: engine.empty_partition_cache(),
    "checkpoint": _round_trip,
}
EXPORTING = {"stage3_gather_16bit_weights_on_model_save": True}


@pytest.mark.parametrize("release", RELEASES)
def test_keep_gathered_outlasts_a_release(release, tmp_path):
    def loop(engine):
        with engine.keep_gathered():
            engine.module.first.weight.data.neg_()
            if not isinstance(engine, Reference):
                RELEASES[release](engine, tmp_path)
            engine.module.last.weight.data.neg_()
        backward_on(engine, 0)
        update(engine)

    check(loop, "z3-bf16", zero=EXPORTING)
    if release == "export":
        saved = torch.load(tmp_path / "pytorch_model.bin")["first.weight"]
        assert torch.equal(saved.float().cpu(), -models.seeded(models.Net).first.weight)


@pytest.mark.parametrize("call", [_gather_and_release, _reload_optimizer, _switch_off_and_on])
@pytest.mark.parametrize("setup", ["z2-bf16", "z3-bf16-persistent"])
def test_an_edit_outlasts_other_calls_before_the_update(call, setup):
    def loop(engine):
        for number in range(2):
            if number:
                engine.module.first.weight.data.neg_()
                if not isinstance(engine, Reference):
                    call(engine, None)
            backward_on(engine, number)
            update(engine)

    check(loop, setup)


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3-bf16"])
def test_an_edit_inside_gathered_grads_in_a_loop_of_steps(setup):
    def loop(engine):
        for number in range(2):
            backward_on(engine, number)
            with engine.gathered_grads(engine.module.first):
                engine.module.first.weight.data.neg_()
            engine.step()

    check(loop, setup)


@pytest.mark.parametrize("setup", ["z0-bf16", "z0-fp16", "z2-bf16", "z3-bf16"])
def test_a_checkpoint_without_its_optimizer_states(setup, tmp_path):
    saved = make_engine(setup, seed=1)
    backward_on(saved, 5)
    update(saved)
    saved.save_checkpoint(tmp_path)
    engine, reference = (make(setup, optimizer=models.adamw) for make in (make_engine, make_reference))
    engine.load_checkpoint(tmp_path, load_optimizer_states=False)
    with saved.keep_gathered():
        reference.module.load_state_dict(saved.module.state_dict())
    start = weights_of(reference)
    for each in (engine, reference):
        backward_on(each, 0)
        update(each)
    assert_same_changes(engine, reference, start, tolerance_of("z0-bf16"))


def test_keep_gathered_passes_over_a_parameter_that_came_later():
    engine = make_engine("z3")
    engine.module.late = torch.nn.Parameter(torch.ones(2))
    with engine.keep_gathered():
        assert engine.module.first.weight.shape == (7, 5)


@pytest.mark.parametrize("setup", ["z0-bf16", "z1-bf16-accum32", "z2"])
def test_parameters_that_are_given_new_data(setup):
    def loop(engine):
        for param in engine.parameters():
            param.data = param.data.clone()
        for number in range(3):
            backward_on(engine, number)
            update(engine)
        return loss_on(engine, 0) if isinstance(engine, Reference) else mean_over_ranks(loss_on(engine, 0))

    def mean_over_ranks(loss):
        dist.all_reduce(loss := loss.detach())
        return loss / dist.get_world_size()

    check(loop, setup)
