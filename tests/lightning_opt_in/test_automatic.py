"""Automatic optimization, against DDP."""

import logging
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelCheckpoint,
)
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import nn

import dsdecouple
from dsdecouple import DecoupleError, PhaseOrderError
from tests.harness import models
from tests.harness.parity import assert_close, assert_identical, stock
from tests.harness.setups import STAGES
from tests.lightning_opt_in.modules import Regression, error_of
from tests.lightning_opt_in.running import assert_same_changes, check_fit, loader, state_of, trainer_for

pytestmark = pytest.mark.ranks(2)


class Watching(Regression):
    def on_before_optimizer_step(self, optimizer):
        if isinstance(self.trainer.strategy, DeepSpeedStrategy):
            self.seen.append(dsdecouple.engine_of(self).grad_norm())
        else:
            grads = [param.grad for param in self.parameters() if param.grad is not None]
            self.seen.append(nn.utils.get_total_norm(grads))


@pytest.mark.parametrize("setup", [*STAGES, "z1-fp16"])
def test_accumulation_with_a_short_window_and_a_clip_by_norm(setup):
    trainer, module = check_fit(
        Watching, setup, batches=4, max_epochs=2, accumulate_grad_batches=3, gradient_clip_val=2.0
    )
    assert len(module.seen) == trainer.model.global_steps == 4
    assert min(module.seen) < 2.0 < max(module.seen)
    assert trainer.model.global_samples == 2 * 4 * 2 * models.ROWS


def test_a_clip_by_value():
    check_fit(Regression, "z2", gradient_clip_val=0.1, gradient_clip_algorithm="value")


class OwnClip(Regression):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, 0.5 + self.global_step, "norm")


def test_configure_gradient_clipping_wins_over_a_written_threshold():
    check_fit(OwnClip, "z2", config={"gradient_clipping": 0.01})


def test_a_written_threshold_applies_where_the_loop_does_not_clip():
    check_fit(Regression, "z1", config={"gradient_clipping": 0.2}, oracle={"gradient_clip_val": 0.2})


def test_a_hook_that_does_not_clip_turns_the_trainers_threshold_off():
    class NoClip(Regression):
        def configure_gradient_clipping(self, *_args, **_kwargs):
            pass

    check_fit(NoClip, "z2", config={"gradient_clipping": "auto"}, gradient_clip_val=0.01)


@pytest.mark.parametrize("setup", ["z1", "z3"])
def test_a_training_step_that_returns_none_on_all_ranks(setup):
    skipped = (1, 2, 4, 5)  # The end of a window, the start of one, and the whole of one.

    class Skipping(Regression):
        def training_step(self, x, index):
            loss = error_of(self.net, x)
            return None if index in skipped else loss

    dsdecouple.enable("lightning")
    expected, actual = models.seeded(Regression), models.seeded(Skipping)
    start = state_of(expected)
    # Lightning refuses this under DDP, so the oracle is its loop on the global batch.
    [optimizer], [schedule] = expected.configure_optimizers()
    for index in range(8):
        if index not in skipped:
            (error_of(expected.net, models.global_batch(index)) / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
            schedule["scheduler"].step()
    trainer_for(setup, accumulate_grad_batches=2).fit(actual, loader(8))
    assert_same_changes(state_of(actual), state_of(expected), start)


def test_none_on_some_ranks_raises_on_all():
    class Disagreeing(Regression):
        def training_step(self, x, _index):
            return None if self.global_rank else error_of(self.net, x)

    dsdecouple.enable("lightning")
    with pytest.raises(DecoupleError, match="returned None on 1 of 2 ranks"):
        trainer_for("z2").fit(Disagreeing(), loader())


@pytest.mark.parametrize("setup", ["z0", "z2"])
def test_a_backward_hook_of_the_modules_own(setup):
    class Doubling(Regression):
        def backward(self, loss):
            (2 * loss).backward()

    check_fit(Doubling, setup, accumulate_grad_batches=2)


def test_buffers_follow_rank_0_as_on_ddp():
    class Centring(Regression):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.full((5,), float(dist.get_rank())))

        def training_step(self, x, _index):
            self.centre.lerp_(x.mean(0), 0.5)
            return error_of(self.net, x - self.centre)

    check_fit(Centring, "z2", accumulate_grad_batches=2)


def test_an_optimizer_from_the_deepspeed_config():
    class Adam(Regression):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-2, weight_decay=0.1)

    params = {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.1, "torch_adam": True}
    config = {"optimizer": {"type": "AdamW", "params": params}}
    check_fit(Adam, "z2", config=config, accumulate_grad_batches=2, gradient_clip_val=0.5)


def test_rank_0_says_once_that_the_scale_has_changed():
    dsdecouple.enable("lightning")
    handler, logger = BufferingHandler(10), logging.getLogger("dsdecouple")
    logger.addHandler(handler)
    try:
        trainer_for("z0", accumulate_grad_batches=3, gradient_clip_val=0.5).fit(Regression(), loader(1))
    finally:
        logger.removeHandler(handler)
    lines = [record.getMessage() for record in handler.buffer]
    assert len(lines) == (dist.get_rank() == 0)
    for line in lines:
        assert "gradient_clip_val of 0.5, by norm" in line
        assert "now 3 times as large" in line
        assert "Scheduler: Lightning steps it" in line


@pytest.mark.parametrize("setup", ["z0", "z2"])
def test_the_import_alone_keeps_stocks_bits(setup):
    def fit():
        module = models.seeded(Regression)
        trainer_for(setup, accumulate_grad_batches=2, gradient_clip_val=0.5).fit(module, loader(5))
        return state_of(module)

    dsdecouple.enable("lightning")  # Whatever it patched has to be gone again.
    with stock():
        expected = fit()
    assert not torch.equal(expected["net.last.bias"], state_of(models.seeded(Regression))["net.last.bias"])
    assert_identical(fit(), expected)


def test_disable_is_refused_during_fit():
    class Disabling(Regression):
        def on_train_batch_end(self, *_args):
            with pytest.raises(PhaseOrderError, match=r"during Trainer\.fit"):
                dsdecouple.disable()
            self.seen.append(dsdecouple.status().opt_ins)

    dsdecouple.enable("lightning")
    module = Disabling()
    trainer_for("z0").fit(module, loader(1))
    assert module.seen == [("lightning",)]


def test_accumulation_that_changes_between_epochs():
    check_fit(Regression, "z2", max_epochs=2, callbacks=[GradientAccumulationScheduler({0: 3, 1: 2})])


class WithAnEmptyGroup(Regression):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD([{"params": [], "lr": 0.5}, {"params": self.parameters()}], 0.05)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)]


def test_a_scheduler_over_an_empty_group():
    check_fit(WithAnEmptyGroup, "z1", batches=2, max_epochs=2)


def assert_as_ddp(script, setup):
    dsdecouple.enable("lightning")
    assert_close(script(setup, models.seeded(Regression)), script("ddp", models.seeded(Regression)), 1e-5)


def test_a_second_fit_does_not_apply_the_last_gradient_of_the_first():
    def script(setup, module):
        for _ in range(2):
            trainer_for(setup).fit(module, loader(1))
        return state_of(module)

    assert_as_ddp(script, "z0")


def test_the_learning_rate_finder(tmp_path):
    def script(setup, module):
        finder = LearningRateFinder(1e-3, 0.1, num_training_steps=3, update_attr=False)
        trainer_for(setup, callbacks=[finder], default_root_dir=tmp_path).fit(module, loader(3))
        return finder.optimal_lr.results["loss"]

    assert_as_ddp(script, "z1")


def test_weight_averaging_and_its_checkpoint(tmp_path):
    def script(setup, module):
        saver = ModelCheckpoint(tmp_path / setup)
        averager = EMAWeightAveraging(decay=0.5)
        trainer_for(setup, callbacks=[averager, saver], enable_checkpointing=True).fit(module, loader(2))
        tested, resumed, path = Regression(), Regression(), saver.best_model_path
        trainer_for(setup).test(tested, loader(1), ckpt_path=path, verbose=False)
        trainer = trainer_for(setup, callbacks=[EMAWeightAveraging(decay=0.5)], max_epochs=2)
        trainer.fit(resumed, loader(2), ckpt_path=path)
        return [state_of(each) for each in (module, tested, resumed)]

    assert_as_ddp(script, "z3")
