"""What the opt-in adds to a micro-batch: collectives, hooks and memory."""

import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsdecouple
from benchmarks.loading import host_peak
from dsdecouple import DecoupleError
from dsdecouple.integrations.core import meeting
from tests.changes.loops import trained_only
from tests.harness import models
from tests.harness.parity import assert_close, assert_identical
from tests.harness.traffic import Traffic
from tests.lightning_opt_in.modules import Regression, error_of
from tests.lightning_opt_in.running import fabric_for, loader, rows, state_of, trainer_for

pytestmark = pytest.mark.ranks(2)


def buckets_of(size):
    return mock.patch("dsdecouple.integrations.core.buckets.BUCKET_BYTES", size)


def test_a_micro_batch_inside_a_window_has_no_collective():
    class Counting(Regression):
        def on_train_batch_start(self, *_):
            self.traffic = Traffic().__enter__()

        def on_train_batch_end(self, *_):
            self.traffic.__exit__(None, None, None)
            self.seen.append(len(self.traffic.collectives))

    dsdecouple.enable("lightning")
    module = Counting()
    trainer_for("z1", accumulate_grad_batches=3).fit(module, loader(6))
    assert [bool(count) for count in module.seen[1:]] == [False, True, False, False, True]


class SkippingUnseen(Regression):
    """It passes on a helper's None."""

    def __init__(self, *skips):
        super().__init__()
        self.skips = skips

    def training_step(self, x, index):
        return self.loss_or_none(x, index)

    def loss_or_none(self, x, index):
        return None if (index, self.global_rank) in self.skips else error_of(self.net, x)


def test_a_none_from_a_helper_skips_the_batch_and_is_then_checked_on_all_ranks():
    dsdecouple.enable("lightning")
    expected = models.seeded(Regression)
    trainer_for("ddp").fit(expected, loader(1))
    actual = models.seeded(lambda: SkippingUnseen((1, 0), (1, 1), (2, 1)))
    with pytest.raises(DecoupleError, match="returned None on 1 of 2 ranks"):
        trainer_for("z2").fit(actual, loader(3))
    assert_close(state_of(actual), state_of(expected), 1e-5)


@pytest.mark.parametrize(("setup", "accumulate"), [("z0", 1), ("z1", 1), ("z2", 2)])
def test_a_first_none_from_a_helper_on_one_rank_raises_on_all(setup, accumulate):
    dsdecouple.enable("lightning")
    with pytest.raises(DecoupleError, match="returned None on 1 of 2 ranks"):
        trainer_for(setup, accumulate_grad_batches=accumulate).fit(SkippingUnseen((0, 1)), loader(2))


def test_a_rank_that_skips_alone_after_its_forward_raises_on_all_on_zero3():
    class SkippingLate(Regression):
        def training_step(self, x, _index):
            loss = error_of(self.net, x)
            return None if self.global_rank else loss

    dsdecouple.enable("lightning")
    with pytest.raises(DecoupleError, match="returned None on 1 of 2 ranks"):
        trainer_for("z3").fit(SkippingLate(), loader(2))


@pytest.mark.parametrize(
    ("skips", "text"), [([(1, 1)], "on 1 of 2 ranks"), ([(0, 1), (1, 0)], "for different batches")]
)
@pytest.mark.parametrize("setup", ["z0", "z1"])
def test_skips_that_differ_inside_a_window_raise_on_all_before_the_update(setup, skips, text):
    dsdecouple.enable("lightning")
    trainer = trainer_for(setup, accumulate_grad_batches=3)
    with pytest.raises(DecoupleError, match=text):
        trainer.fit(SkippingUnseen(*skips), loader(3))
    assert trainer.strategy.model.global_steps == 0


@pytest.mark.parametrize(("setup", "accumulate"), [("z1", 2), ("z3", 1)])
def test_a_slow_rank_may_skip_too(setup, accumulate):
    class Slow(SkippingUnseen):
        def on_train_batch_start(self, _x, index):
            time.sleep(0.3 if (index, self.global_rank) == (2, 0) else 0)

    dsdecouple.enable("lightning")
    trainer = trainer_for(setup, accumulate_grad_batches=accumulate)
    with mock.patch.object(meeting, "PATIENCE", timedelta(seconds=0.01)):
        trainer.fit(Slow((2, 0), (2, 1)), loader(4))
    assert trainer.strategy.model.global_steps == {1: 3, 2: 2}[accumulate]


def test_a_rank_that_skips_its_forward_alone_on_zero3_raises_without_a_collective():
    class Waiting(SkippingUnseen):
        def training_step(self, x, index):
            self.traffic = Traffic().__enter__()
            if self.global_rank == 0:  # In place of its next collective, which would never end.
                raise DecoupleError("None on this rank")
            return super().training_step(x, index)

    dsdecouple.enable("lightning")
    module = Waiting((0, 1))
    try:
        with (
            mock.patch.object(meeting, "almost_the_timeout", return_value=timedelta(seconds=1)),
            pytest.raises(DecoupleError, match="None on this rank"),
        ):
            trainer_for("z3").fit(module, loader(2))
    finally:
        module.traffic.__exit__(None, None, None)
    assert module.traffic.collectives == []


def test_buffers_go_in_buckets():
    dsdecouple.enable("lightning")

    def make():
        module = nn.Linear(5, 1)
        for number in range(100):  # Four buckets.
            module.register_buffer(f"small{number}", torch.rand(50, 20).t())
        module.register_buffer("large", torch.rand(100_000))
        module.register_buffer("flag", torch.rand(3, 3)[0] > 0.5)
        return module

    module = models.seeded(make)
    expected = state_of(module)
    with buckets_of(100_000):
        model = fabric_for("z2").setup(module)
        x = rows(0)
        for buffer in module.buffers() if dist.get_rank() else ():
            buffer.zero_()
        with Traffic() as traffic:
            model(x)
        assert_identical(state_of(module), expected)
        assert len(traffic.collectives) == 4 + 1 + 1
        assert host_peak(lambda: model(x)) < 3 * 100_000


def test_gradients_that_no_optimizer_has_are_averaged_in_buckets():
    def make():
        return nn.Sequential(*(nn.Linear(5, 5) for _ in range(20)))

    dsdecouple.enable("lightning")
    fabric, module, expected = fabric_for("z2"), models.seeded(make), models.seeded(make)
    expected(models.global_batch(0)).mean().backward()
    loss = fabric.setup(module)(rows(0)).mean()
    with buckets_of(10 * 30 * 4), Traffic() as traffic:
        fabric.backward(loss)
    assert len(traffic.collectives) == 1 + 2
    assert_close(
        [each.grad.cpu() for each in module.parameters()], [p.grad for p in expected.parameters()], 1e-5
    )


def test_fabric_hooks_outputs_only_for_gradients_that_no_optimizer_has():
    dsdecouple.enable("lightning")
    module = models.Net()
    model, _ = fabric_for("z2").setup(module, trained_only(module))
    hooks = []
    for is_thawed in (False, True):
        module.frozen.requires_grad_(is_thawed)
        with mock.patch.object(torch.Tensor, "register_hook", autospec=True) as register:
            model(rows(0))
        hooks.append(register.call_count)
    assert hooks[1] == hooks[0] + 1
