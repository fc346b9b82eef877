"""Several models and optimizers on one Accelerator, however they reach prepare()."""

import functools
import itertools
import math

import pytest
import torch
from accelerate import Accelerator
from torch import nn

import dsdecouple
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.runs import assert_as_ddp, loss_of, train
from tests.harness import models
from tests.harness.setups import STAGES

pytestmark = runs.on_two_ranks


def _generator():
    return nn.Sequential(
        nn.ConvTranspose2d(5, 3, 2, bias=False),
        nn.BatchNorm2d(3),
        nn.ReLU(True),
        nn.ConvTranspose2d(3, 1, 2, bias=False),
        nn.Tanh(),
    )


def _discriminator():
    return nn.Sequential(
        nn.Conv2d(1, 3, 2, bias=False),
        nn.BatchNorm2d(3),
        nn.LeakyReLU(0.2, True),
        nn.Conv2d(3, 1, 2, bias=False),
        nn.Sigmoid(),
    )


def dcgan(accelerator, backward):
    """The order of calls in PyTorch's DCGAN tutorial."""
    generator, discriminator = models.seeded(_generator), models.seeded(_discriminator)
    generator, discriminator, optimizer_d, optimizer_g = accelerator.prepare(
        generator, discriminator, models.sgd(discriminator), models.sgd(generator)
    )
    backward = functools.partial(backward, accelerator)
    criterion, losses = nn.BCELoss(), []
    for number in range(3):
        discriminator.zero_grad()
        real = runs.rows(10 + number).repeat(1, 2)[:, :9].view(-1, 1, 3, 3)
        label = torch.ones(len(real), device=accelerator.device)
        backward(criterion(discriminator(real).view(-1), label))
        fake = generator(runs.rows(number).view(-1, 5, 1, 1))
        backward(criterion(discriminator(fake.detach()).view(-1), label.fill_(0)))
        optimizer_d.step()

        generator.zero_grad()
        losses.append(criterion(discriminator(fake).view(-1), label.fill_(1)))
        backward(losses[-1])
        optimizer_g.step()
    return losses


@pytest.mark.parametrize("setup", STAGES)
@pytest.mark.parametrize("through", ["accelerator", "tensor"])
def test_the_dcgan_tutorial(setup, through):
    def backward(accelerator, loss):
        accelerator.backward(loss) if through == "accelerator" else loss.backward()

    assert_as_ddp(functools.partial(dcgan, backward=backward), setup)


def _three_models():
    return runs.net(1, outputs=5), runs.net(2, outputs=5).requires_grad_(False), runs.net(3)


def chain(accelerator, calls):
    """A frozen model between two that train. `calls` says which items go to each prepare()."""
    first, frozen, last = _three_models()
    first_optimizer, last_optimizer = models.sgd(first), models.adamw(last)
    items = {"a": first, "f": frozen, "b": last, "A": first_optimizer, "B": last_optimizer}
    items |= {"s": models.decaying(first_optimizer), "l": runs.loader(3)}
    for call in calls.split():
        results = accelerator.prepare(*(items[key] for key in call))
        items.update(zip(call, results if len(call) > 1 else [results], strict=True))
    first, frozen, last, first_optimizer, last_optimizer, scheduler, loader = items.values()
    norms = []
    for x in loader:
        with accelerator.accumulate(first, frozen, last):
            accelerator.backward(loss_of(lambda x: last(frozen(first(x))), x))
            if accelerator.sync_gradients:
                both = itertools.chain(first.parameters(), last.parameters())
                norms.append(accelerator.clip_grad_norm_(both, 0.5))
            for optimizer in (first_optimizer, last_optimizer):
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
    return norms, scheduler.get_last_lr()


@pytest.mark.parametrize(
    ("setup", "calls"),
    [
        *((setup, "BsaflbA") for setup in [*STAGES, "z2-bf16"]),
        ("z1", "f aAs bB l"),
        ("z0", "a f b A B s l"),
        ("z2-fp16", "l a f b AB s"),
        ("z3", "afb l ABs"),
        ("z2", "As B afb l"),
    ],
)
def test_any_grouping_into_prepare_calls(setup, calls):
    config = {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto"}
    assert_as_ddp(functools.partial(chain, calls=calls), setup, config=config, gradient_accumulation_steps=2)


@pytest.mark.parametrize("setup", ["z1", "z3"])
def test_an_optimizer_and_a_scheduler_made_after_prepare(setup):
    def script(accelerator):
        model = accelerator.prepare(runs.net())
        optimizer = accelerator.prepare_optimizer(models.sgd(model))
        scheduler = accelerator.prepare_scheduler(models.decaying(optimizer))
        if runs.is_engine(model):
            assert accelerator.prepare(model, optimizer, scheduler) == (model, optimizer, scheduler)
        train(accelerator, model, optimizer, scheduler=scheduler)
        return scheduler.get_last_lr()

    assert_as_ddp(script, setup)


@pytest.mark.parametrize("setup", ["z0", "z3"])
def test_inputs_keeps_the_gradient_from_the_other_model(setup):
    def script(accelerator):
        first, _, last = _three_models()
        first, last, *optimizers = accelerator.prepare(first, last, models.sgd(first), models.sgd(last))
        trained = [param for param in first.parameters() if param.requires_grad]
        accelerator.backward(loss_of(lambda x: last(first(x)), 0), inputs=trained)
        for optimizer in optimizers:
            optimizer.step()

    assert_as_ddp(script, setup)


def one_optimizer_for_two_models(accelerator, max_norm=None):
    first, _, last = _three_models()
    optimizer = models.sgd(nn.ModuleList([first, last]))
    first, last, optimizer, scheduler = accelerator.prepare(
        first, last, optimizer, models.decaying(optimizer)
    )
    if runs.is_engine(first):
        accelerator.backward(first(runs.rows(0)).sum() + math.inf * last(runs.rows(0)).sum())
        optimizer.step()
        assert optimizer.step_was_skipped
        with pytest.raises(dsdecouple.UnsupportedError, match="save_state"):
            optimizer.state_dict()
    for number in range(3):
        optimizer.zero_grad()
        accelerator.backward(loss_of(lambda x: last(first(x)), number))
        if max_norm:
            accelerator.clip_grad_norm_([*first.parameters(), *last.parameters()], max_norm)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("setup", STAGES)
def test_one_optimizer_for_two_models(setup):
    oracle = functools.partial(one_optimizer_for_two_models, max_norm=0.5)
    assert_as_ddp(one_optimizer_for_two_models, setup, oracle, config={"gradient_clipping": 0.5})


@pytest.mark.parametrize("setup", ["z0", "z3-fp16"])
def test_an_optimizer_for_a_tensor_outside_the_models(setup):
    def script(accelerator):
        model, gain = runs.net(), torch.ones(1, device=accelerator.device, requires_grad=True)
        model, *optimizers = accelerator.prepare(model, models.sgd(model), torch.optim.SGD([gain], 0.1))
        for number in range(4):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(lambda x: gain * model(x), number))
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        return gain - 1

    assert_as_ddp(script, setup, gradient_accumulation_steps=2)


@pytest.mark.parametrize(("setup", "method"), [("z1", "prepare"), ("z3", "prepare"), ("z1", "prepare_model")])
def test_an_optimizer_that_no_engine_stands_behind_is_refused(setup, method):
    with runs.fresh_process():
        accelerator = runs.make_accelerator(setup)
        model = getattr(accelerator, method)(runs.net())
        before = runs.weights(model)
        with pytest.raises(dsdecouple.UnsupportedError, match="not averaged"):
            train(accelerator, model, models.sgd(model))
        assert all(torch.equal(weight, before[name]) for name, weight in runs.weights(model).items())


@pytest.mark.parametrize("setup", ["z2-bf16", "z3"])
def test_a_module_without_parameters(setup):
    def script(accelerator):
        model = runs.net()
        criterion, model, optimizer = accelerator.prepare(nn.MSELoss(), model, models.sgd(model))
        accelerator.backward(criterion(model(runs.rows(0)), runs.rows(1)[:, :1]))
        optimizer.step()

    assert_as_ddp(script, setup)


def test_an_accelerator_for_each_model():
    def script(accelerator):
        first, _, last = _three_models()
        first, first_optimizer = accelerator.prepare(first, models.sgd(first))
        last, last_optimizer = Accelerator(cpu=accelerator.distributed_type == "MULTI_CPU").prepare(
            last, models.sgd(last)
        )
        for number in range(2):
            train(accelerator, lambda x: last(first(x)), first_optimizer, [number])
            last_optimizer.step()
            last_optimizer.zero_grad()
        return runs.weights(last)

    assert_as_ddp(script, "z2")


def test_free_memory_destroys_every_engine():
    with runs.fresh_process():
        accelerator, (first, _, last) = runs.make_accelerator("z2"), _three_models()
        accelerator.prepare(first, last, models.sgd(first), models.sgd(last))
        accelerator.free_memory()
        for model in (first, last):
            with pytest.raises(ValueError, match="No engine"):
                dsdecouple.engine_of(model)
