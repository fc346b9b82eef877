"""An elementwise optimizer resumes on any number of ranks, as if the run had gone on."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import dsdecouple
from benchmarks.loading import host_peak
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.test_trainer import language_model, make_trainer, texts
from tests.harness import models
from tests.harness.parity import assert_close, assert_identical, make_engine, stock, weights_of
from tests.harness.setups import device, tolerance_of
from tests.lightning_opt_in import modules, running

WORLDS = [(2, 3), (4, 2), (2, 1)]


def rows(number):
    """A share of twelve rows, so that the global batch is the same on any number of ranks."""
    x = (torch.randn(12, 5, generator=torch.Generator().manual_seed(number)) * 16).round() / 16
    return x.chunk(dist.get_world_size())[dist.get_rank()].to(device())


def compare(folder, resumes, start, end, tolerance):
    """The first run leaves the weights at its save and at its end, and the second has to have the same."""
    if not resumes:
        running.on_rank_0(torch.save, (start, end), folder / "expected.pt")
        return
    saved, expected = torch.load(folder / "expected.pt")
    assert_identical(start, saved)
    assert_close(*({name: each[name] - saved[name] for name in saved} for each in (end, expected)), tolerance)


def on_both(on_ranks, worlds, half, **arguments):
    for world, resumes in zip(worlds, (0, 1), strict=True):
        on_ranks(world, half, resumes=resumes, **arguments)


def of_an_engine(setup, folder, resumes, writer, optimizer):
    def train(numbers):
        for number in numbers:
            # After the layer's save, the last layer has missed an update, and so has a count of its own.
            skips = writer == "layer" and number == 1
            inputs = {"inputs": [engine.module.first, engine.module.middle]} if skips else {}
            engine.backward(runs.loss_of(engine, rows(number)), **inputs)
            engine.step()

    with stock() if writer == "stock" and not resumes else contextlib.nullcontext():
        engine = make_engine(setup, optimizer=optimizer, scheduler=models.decaying, seed=resumes)
        if writer == "layer":
            engine.start_phases()
        if resumes:
            engine.load_checkpoint(folder)
        else:
            train(range(3))
            engine.save_checkpoint(folder)
        start = weights_of(engine)
        assert engine.global_steps == 3
        train(range(3, 6))
        compare(folder, resumes, start, weights_of(engine), tolerance_of(setup))


@pytest.mark.parametrize("writer", ["layer", "stock"])
@pytest.mark.parametrize(
    ("setup", "optimizer", "worlds"),
    [
        *((setup, models.adamw, worlds) for setup in ("z2", "z3") for worlds in WORLDS),
        *(
            (setup, models.adamw, (2, 3))
            for setup in ("z0-bf16", "z1", "z1-bf16-accum32", "z2-fp16", "z2-aligned")
        ),
        *((setup, models.sgd, (3, 2)) for setup in ("z2-bf16-offload", "z3-offload-params", "z3-subgroups")),
        *((setup, models.adamw, (1, 2)) for setup in ("z1-roundrobin", "z3-persistent", "z3-bf16")),
    ],
)
def test_through_the_engine(setup, optimizer, worlds, writer, on_ranks, tmp_path):
    on_both(on_ranks, worlds, of_an_engine, setup=setup, folder=tmp_path, writer=writer, optimizer=optimizer)


def of_accelerate(setup, folder, resumes):
    with runs.fresh_process():
        accelerator, module = runs.make_accelerator(setup), runs.net(resumes)
        model, optimizer = accelerator.prepare(module, models.adamw(module))
        if resumes:
            accelerator.load_state(folder / "state")
        else:
            runs.train(accelerator, model, optimizer, map(rows, range(3)))
            accelerator.save_state(folder / "state")
        start = runs.weights(model)
        runs.train(accelerator, model, optimizer, map(rows, range(3, 6)))
        compare(folder, resumes, start, runs.weights(model), tolerance_of(setup))


def of_the_trainer(setup, folder, resumes):
    with runs.fresh_process():
        options = {"optim": "adamw_torch", "adam_epsilon": 1e-2, "learning_rate": 0.02, "max_steps": 4}
        model = models.seeded(language_model, resumes)
        trainer = make_trainer(setup, folder, model, save_strategy="steps", save_steps=2, **options)
        # Every window has the same rows, however the ranks share them out.
        trainer.train_dataset = texts()[:1] * 200
        trainer.train(str(folder / setup / "checkpoint-2") if resumes else None)
        start = runs.weights(models.seeded(language_model))
        compare(folder, resumes, start, runs.weights(trainer.model_wrapped), 1e-4)


class WithAdam(modules.Regression):
    def configure_optimizers(self):
        return models.adamw(self.net)


class WithTwo(modules.Manual):
    def training_step(self, x, _index):
        self.manual_backward(modules.error_of(self.net, x))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [models.adamw(self.net.first), models.sgd(self.net.last)]


def of_lightning(setup, folder, resumes, make_module):
    def fit(module, epochs, checkpoint=None):
        trainer = running.trainer_for(setup, max_epochs=epochs)
        trainer.fit(
            module, DataLoader([rows(n).cpu() for n in range(3)], batch_size=None), ckpt_path=checkpoint
        )
        return trainer

    dsdecouple.enable("lightning")
    if not resumes:
        fit(models.seeded(make_module), 1).save_checkpoint(folder / "saved")
    module = models.seeded(make_module, resumes)
    fit(module, 2, folder / "saved" if resumes else None)
    compare(folder, resumes, running.state_of(models.seeded(make_module)), running.state_of(module), 1e-5)


@pytest.mark.parametrize(("setup", "worlds"), zip(["z3", "z2", "z1"], WORLDS, strict=True))
@pytest.mark.parametrize("half", [of_accelerate, of_the_trainer])
def test_through_accelerate_and_the_trainer(half, setup, worlds, on_ranks, tmp_path):
    on_both(on_ranks, worlds, half, setup=setup, folder=tmp_path)


@pytest.mark.parametrize(("setup", "worlds"), zip(["z2", "z3", "z3"], WORLDS, strict=True))
@pytest.mark.parametrize("make_module", [WithAdam, WithTwo])
def test_through_lightning(make_module, setup, worlds, on_ranks, tmp_path):
    on_both(on_ranks, worlds, of_lightning, setup=setup, folder=tmp_path, make_module=make_module)


def deep():
    return torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(40)))


def within_its_share(setup, folder, resumes):
    engine = make_engine(setup, deep, models.adamw)
    engine.start_phases()
    if resumes:
        weight, moments = 4 * 64 * 64, 2 * 40 * 4 * 64 * 64 / dist.get_world_size()
        assert host_peak(lambda: engine.load_checkpoint(folder)) <= moments + 6 * weight
    else:
        engine.backward(engine(torch.ones(64, device=device())).sum())
        engine.step()
        engine.save_checkpoint(folder)


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_a_rank_holds_its_share_and_a_few_tensors(setup, on_ranks, tmp_path):
    on_both(on_ranks, (2, 3), within_its_share, setup=setup, folder=tmp_path)
