"""Scripts that were written for stock, which leave the step or the clip to DeepSpeed."""

import contextlib
import warnings

import pytest
import torch
from accelerate.utils import DummyOptim
from transformers import Trainer

from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.runs import assert_as_ddp, loss_of, train
from tests.accelerate_opt_in.test_trainer import TOLERANCE, OwnTrainingStep, outcome
from tests.harness import models
from tests.harness.parity import assert_close

pytestmark = runs.on_two_ranks


@contextlib.contextmanager
def warnings_with(text):
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [warning for warning in caught if text in str(warning.message)]


@pytest.mark.parametrize(("steps", "expected"), [(False, 1), (True, 0)])
def test_a_loop_that_never_steps_gets_one_warning(steps, expected):
    with runs.fresh_process():
        accelerator = runs.make_accelerator("z2", gradient_accumulation_steps=3)
        runs.prepared(accelerator)  # No loss reaches this one.
        model, optimizer = runs.prepared(accelerator)
        with warnings_with("optimizer.step()") as found:
            for number in range(15):
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(model, number))
                    if steps:
                        optimizer.step()
                    optimizer.zero_grad()
        assert len(found) == expected


@pytest.mark.parametrize(
    ("threshold", "clips", "expected"),
    [("auto", False, 1), (None, False, 1), ("auto", True, 0), (0, False, 0), (0.5, False, 0)],
)
def test_the_first_update_that_stock_would_have_clipped_warns(threshold, clips, expected):
    with runs.fresh_process():
        accelerator = runs.make_accelerator("z1", {"gradient_clipping": threshold})
        model, optimizer = runs.prepared(accelerator)
        counts = []
        for number in range(2):
            accelerator.backward(loss_of(model, number))
            with warnings_with("would have clipped") as found:
                accelerator.clip_grad_norm_(model.parameters(), 5 if clips else float("inf"))
                optimizer.step()
            counts.append(len(found))
            optimizer.zero_grad()
        assert counts == [expected, 0]


def test_the_engines_own_step_takes_no_threshold_that_nobody_wrote():
    def on_ddp(accelerator):
        model, optimizer = runs.prepared(accelerator)
        accelerator.backward(loss_of(model, 0))
        norm = accelerator.clip_grad_norm_(model.parameters(), float("inf"))
        optimizer.step()
        return norm

    def script(accelerator):
        model, _ = runs.prepared(accelerator)
        model.backward(loss_of(model, 0))
        with pytest.warns(UserWarning, match="would have clipped"):
            model.step()
        return accelerator.clip_grad_norm_(model.parameters(), 0.1)

    assert assert_as_ddp(script, "z2", oracle=on_ddp) > 1


class StepsTheEngine(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.deepspeed.backward(self.compute_loss(model, self._prepare_inputs(inputs)))
        self.deepspeed.step()
        return loss.detach()


@pytest.mark.parametrize(("setup", "max_grad_norm"), [("z0", 0.3), ("z2", 0), ("z3", 0.3)])
def test_a_trainer_that_steps_the_engine_logs_and_clips_as_on_ddp(setup, max_grad_norm, tmp_path):
    expected = outcome(runs.DDP, tmp_path, kind=OwnTrainingStep, max_grad_norm=max_grad_norm)
    with warnings_with("would have clipped") as found:
        actual = outcome(setup, tmp_path, kind=StepsTheEngine, max_grad_norm=max_grad_norm)
    assert_close(actual, expected, TOLERANCE)
    assert not found


def test_an_update_that_the_engines_own_step_has_skipped_holds_the_scheduler():
    with runs.fresh_process():
        accelerator, model = runs.make_accelerator("z2", {"gradient_clipping": 0}), runs.net()
        optimizer = models.sgd(model)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, models.decaying(optimizer))
        model.backward(loss_of(model, 0) * torch.nan)
        model.step()
        optimizer.step()
        scheduler.step()
        assert (optimizer.step_was_skipped, scheduler.get_last_lr()) == (True, [0.05, 0.05])
        train(accelerator, model, optimizer, [1])
        assert not optimizer.step_was_skipped


def test_a_dummy_optimizer_with_none_in_the_config_is_named():
    with runs.fresh_process():
        accelerator, model = runs.make_accelerator("z2"), runs.net()
        optimizer = models.sgd(model)
        scheduler = models.decaying(optimizer)
        with pytest.raises(ValueError, match=r"DummyOptim.*this config has none"):
            accelerator.prepare(model, DummyOptim(model.parameters()), scheduler)
        assert runs.is_engine(accelerator.prepare(model, optimizer, scheduler)[0])
