"""torch's Adam on a CPU, which updates large master weights a piece at a time."""

import functools
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from dsdecouple.devices import piecewise
from dsdecouple.state import registry
from tests.gradients import loops
from tests.gradients.test_costs import backward_through_wide, wide
from tests.harness import models
from tests.harness.parity import assert_identical, backward_on, check, make_engine, update, weights_of
from tests.harness.traffic import Traffic
from tests.phases import loops as orders

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="a device updates them whole")

SETUPS = ["z0-bf16", "z1-fp16", "z2", "z2-bf16-aligned", "z3-fp16-subgroups"]


def tiny_pieces():
    return mock.patch.object(piecewise, "_PIECE", 6)


def trained(setup, optimizer):
    """The weights, the optimizer's state, and the most elements that the last update made at once."""
    engine = make_engine(
        setup, model=wide, optimizer=optimizer, scheduler=models.decaying, zero={"reduce_bucket_size": 10**7}
    )
    for number in range(3):
        backward_through_wide(engine, number)
        engine.clip_grad_norm_(0.1)
        with Traffic() as traffic:
            assert engine.optimizer_step()
        engine.zero_grad()
    store = registry.controller_of(engine).store
    # Without the padding, which DeepSpeed 0.19 leaves uninitialized.
    moments = {
        (slot.index, key): value if key == "step" else value.view(-1).narrow(0, slot.offset, slot.numel)
        for master in store.masters
        for slot in master.slots
        for key, value in store.inner_optimizer.state[master.tensor].items()
    }
    return weights_of(engine), moments, traffic.largest_allocation


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["z0-bf16", "z1-fp16", "z2", "z3-bf16"])
@pytest.mark.parametrize(
    ("kind", "options"), [(torch.optim.AdamW, {"fused": True}), (torch.optim.Adam, {"amsgrad": True})]
)
def test_pieces_give_the_same_bits_without_a_whole_copy_of_the_gradient(setup, kind, options):
    def optimizer(model):
        return kind(models.groups_of(model), lr=1e-3, **options)

    weights, moments, largest = trained(setup, optimizer)
    with mock.patch.object(piecewise, "_PIECE", 10**9):
        whole_weights, whole_moments, whole_largest = trained(setup, optimizer)
    assert_identical(weights, whole_weights)
    assert_identical(moments, whole_moments)
    assert largest <= piecewise._PIECE < whole_largest


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", SETUPS)
def test_orders_reads_and_edits(setup):
    def weights_after(loop):
        engine = make_engine(setup, gas=2, optimizer=models.adamw, scheduler=models.decaying)
        loop(engine)
        weights = weights_of(engine)
        engine.destroy()
        return weights

    for loop in [*orders.LOOPS, *loops.LOOPS]:
        expected = weights_after(loop)
        with tiny_pieces():
            assert_identical(weights_after(loop), expected)
    with tiny_pieces():
        check(orders.LOOPS[0], setup, gas=2, optimizer=models.adamw, scheduler=models.decaying)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3-bf16"])
def test_what_inputs_leaves_out_stays_put(setup):
    engine = make_engine(setup, optimizer=models.adamw)
    with tiny_pieces():
        for number, chosen in enumerate([engine, engine.module.last, engine.module.first.bias]):
            before = weights_of(engine)
            backward_on(engine, number, inputs=chosen)
            update(engine)
            moved = {name for name, now in weights_of(engine).items() if not torch.equal(now, before[name])}
            assert number == 0 or moved == [{"last.weight", "last.bias"}, {"first.bias"}][number - 1]


def halve(optimizer, *_):
    for group in optimizer.param_groups:
        for param in (param for param in group["params"] if param.grad is not None):
            param.grad.mul_(0.5)


class Halving(torch.optim.AdamW):
    def step(self):
        halve(self)
        super().step()


def subclassed(model):
    return Halving(model.parameters(), lr=0.01, eps=1e-2)


def hooked(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2)
    optimizer.register_step_pre_hook(halve)
    optimizer.register_step_post_hook(halve)
    return optimizer


@pytest.mark.ranks(2)
@pytest.mark.parametrize("optimizer", [subclassed, hooked])
def test_code_that_runs_within_the_step_sees_the_whole_gradient(optimizer):
    def loop(engine):
        inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
        with mock.patch.object(inner, "_optimizer_step_code") as at_each_step, tiny_pieces():
            for number in range(3):
                backward_on(engine, number)
                update(engine)
        return at_each_step.call_count

    check(loop, "z2", optimizer=optimizer)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["wrapped", "global hook"])
def test_a_wrapper_or_a_global_hook_runs_once_for_each_update(way):
    engine = make_engine("z3-bf16", optimizer=lambda model: torch.optim.AdamW(model.parameters()))
    inner, finite = engine.optimizer.optimizer, []
    original = inner.step

    def look(*_):
        finite.append(bool(inner.param_groups[0]["params"][0].grad.isfinite().all()))

    @functools.wraps(original)
    def step():
        look()
        original()

    handle = register_optimizer_step_post_hook(look if way == "global hook" else lambda *_: None)
    if way == "wrapped":
        handle.remove()
        inner.step = step
    with handle, tiny_pieces():
        for number in range(3):
            backward_on(engine, number)
            update(engine)
    assert finite == [True] * 3
