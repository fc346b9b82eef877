"""What DeepSpeed would lose of the program's optimizer and model."""

import pytest
import torch
from accelerate import DistributedDataParallelKwargs
from torch import nn

import dsdecouple
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.runs import assert_as_ddp, loss_of, train
from tests.harness import models
from tests.harness.parity import assert_close

pytestmark = runs.on_two_ranks


@pytest.mark.parametrize("setup", ["z0", "z2"])
def test_empty_and_frozen_groups_keep_their_places(setup, tmp_path):
    def script(accelerator):
        model = runs.net()
        frozen, trained = ([p for p in model.parameters() if p.requires_grad == on] for on in (False, True))
        groups = [[], frozen, trained[:2], trained[2:]]
        own = torch.optim.SGD([{"params": params} for params in groups], 0.05, momentum=0.8)
        scheduler = torch.optim.lr_scheduler.MultiplicativeLR(
            own, [lambda _, n=n: 1 / n for n in (5, 4, 3, 2)]
        )
        model, optimizer = accelerator.prepare(model, own)
        train(accelerator, model, optimizer, [0], scheduler)
        folder = accelerator.save_state(tmp_path / accelerator.distributed_type.value)
        accelerator.wait_for_everyone()
        accelerator.load_state(folder)
        optimizer.param_groups[2]["lr"] = 0.2
        train(accelerator, model, own, [1, 2], scheduler)
        return scheduler.get_last_lr()

    assert_as_ddp(script, setup)


def with_moments(accelerator, make_optimizer=models.adamw):
    model = runs.net()
    optimizer = make_optimizer(model)
    for param in (param for param in model.parameters() if param.requires_grad):
        moments = {"exp_avg": param.detach() * 9, "exp_avg_sq": param.detach().square() + 1}
        optimizer.state[param] = {"step": torch.tensor(3.0), **moments}
    train(accelerator, *accelerator.prepare(model, optimizer), range(2))


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3-subgroups"])
def test_an_optimizers_state_from_before_prepare(setup):
    assert_as_ddp(with_moments, setup)


def test_adagrad_follows_its_scheduler():
    def script(accelerator):
        model = runs.net()
        optimizer = torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.1)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, models.decaying(optimizer))
        train(accelerator, model, optimizer, scheduler=scheduler)

    assert_as_ddp(script, "z2")


def test_an_optimizer_that_cannot_go_on_is_refused():
    with runs.fresh_process():
        accelerator, model = runs.make_accelerator("z2"), runs.net()
        own = models.sgd(model)
        saved = own.state_dict()
        _, optimizer = accelerator.prepare(model, own)
        with pytest.raises(dsdecouple.UnsupportedError, match="load_state"):
            optimizer.load_state_dict(saved)
        accelerator.free_memory()
        for spent in (own, optimizer):
            with pytest.raises(dsdecouple.UnsupportedError, match="new optimizer"):
                accelerator.prepare(model, spent)


def test_the_programs_own_optimizer_over_two_models():
    def script(accelerator):
        parts = nn.Sequential(runs.net(outputs=5), runs.net(1))
        own = models.sgd(parts)
        *parts, _ = accelerator.prepare(*parts, own)
        train(accelerator, nn.Sequential(*parts), own)

    assert_as_ddp(script, "z1")


def test_a_gradient_from_before_prepare_is_not_applied_there():
    with runs.fresh_process():
        model = runs.net()
        before = runs.weights(model)
        model(torch.ones(5)).backward()
        model, _ = runs.make_accelerator("z0").prepare(model, models.sgd(model))
        assert_close(runs.weights(model), before, 0)


def test_parameters_in_no_optimizer_are_clipped_and_saved(tmp_path):
    def script(accelerator):
        model, optimizer = runs.prepared(accelerator, lambda model: models.sgd(model.last))
        folder = accelerator.save_state(tmp_path / accelerator.distributed_type.value)
        accelerator.wait_for_everyone()
        accelerator.free_memory()
        model = runs.net(1)
        model, optimizer = accelerator.prepare(model, models.sgd(model.last))
        accelerator.load_state(folder)
        accelerator.backward(loss_of(model, 0))
        norm = accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return norm, runs.weights(model)

    results = []
    for each in (runs.DDP, "z3"):
        with runs.fresh_process():
            results.append(script(runs.make_accelerator(each)))
    assert_close(*results, 1e-5)


@pytest.mark.parametrize(("setup", "broadcast"), [("z2", True), ("z0", False)])
def test_buffers_follow_rank_0(setup, broadcast):
    def script(accelerator):
        accelerator.ddp_handler = DistributedDataParallelKwargs(broadcast_buffers=broadcast)
        model = nn.Sequential(nn.BatchNorm1d(5, affine=False), runs.net())
        model, optimizer = accelerator.prepare(model, models.sgd(model))
        for number in range(4):
            with accelerator.accumulate(model):
                train(accelerator, model, optimizer, [number])
        with torch.no_grad():
            return model.eval()(runs.rows(5)), model.training

    assert_as_ddp(script, setup, gradient_accumulation_steps=2)
