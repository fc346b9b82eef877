"""Optimizers of each kind under the Hugging Face Trainer, under Lightning's, and under Fabric."""

import deepspeed
import pytest
import torch
import torch.distributed as dist
from transformers import Trainer
from transformers.integrations import deepspeed as of_transformers

import dsdecouple
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.test_trainer import language_model, make_trainer, texts
from tests.harness import models
from tests.harness.parity import assert_close, make_engine
from tests.harness.setups import config_for
from tests.lightning_opt_in import modules, running
from tests.optimizers import twins, zoo

on_two_ranks = pytest.mark.ranks(2)
CHOICES = [
    "adafactor",
    *["adagrad"] * (not zoo.MERGES_ADAGRADS_GROUPS),
    "rmsprop",
    "adamw_torch_fused",
    "schedule_free_adamw",
    "schedule_free_radam",
    "schedule_free_sgd",
]


def trained(setup, folder, optim, resume=None):
    """With an evaluation and a save after each update. On ZeRO-3 the model is made under `zero.Init`."""
    with runs.fresh_process("engine" if setup == runs.DDP else "accelerate"):
        start = models.seeded(language_model).state_dict()
        with deepspeed.zero.Init(
            config_dict_or_path=config_for(setup) if setup == "z3" else None, enabled=setup == "z3"
        ):
            model = language_model()
        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
            model.load_state_dict(start)
        every = {
            f"{what}_{how}": value
            for what in ("eval", "save")
            for how, value in (("strategy", "steps"), ("steps", 1))
        }
        options = {"optim": optim, "learning_rate": 0.02, "adam_epsilon": 1e-2, "weight_decay": 0.1, **every}
        trainer = make_trainer(
            setup, folder, model, Trainer, options=lambda _: {"eval_dataset": texts()[:4]}, **options
        )
        trainer.train(resume and str(folder / setup / resume))
        dist.barrier()
        of_transformers.unset_hf_deepspeed_config()
        losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return losses, {
                name: (param - start[name].to(param)).detach().cpu()
                for name, param in model.named_parameters()
            }


@on_two_ranks
@pytest.mark.parametrize("optim", CHOICES)
def test_the_trainers_choices(optim, tmp_path):
    expected = trained(runs.DDP, tmp_path, optim)
    assert len(expected[0]) == 3
    for setup in ("z2", "z3") if optim in ("adafactor", "schedule_free_adamw") else ("z3",):
        assert_close(trained(setup, tmp_path, optim), expected, 1e-3)
    assert_close(trained("z3", tmp_path, optim, "checkpoint-1"), expected, 1e-3)


@on_two_ranks
def test_a_state_that_was_made_for_emptied_parameters_is_refused():
    def partitioned():
        with deepspeed.zero.Init(config_dict_or_path=config_for("z3")):
            return torch.nn.Linear(5, 1)

    engine = make_engine("z3", partitioned, zoo.make("subclass of Adagrad"))
    with pytest.raises(dsdecouple.UnsupportedError, match="GatheredParameters"):
        engine.start_phases()


class WithOptimizer(modules.Regression):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def training_step(self, _x, _index):
        return twins.loss_on(self.net, self.global_step)

    def configure_optimizers(self):
        return zoo.make(self.name)(self.net)

    def on_train_epoch_start(self):
        if self.name == "schedule-free":
            self.optimizers().train()

    def on_validation_start(self):
        if self.name == "schedule-free":
            self.optimizers().eval()


class WithTwo(WithOptimizer):
    def __init__(self, name):
        super().__init__(name)
        self.automatic_optimization = False

    def training_step(self, _x, _index):
        self.manual_backward(twins.loss_on(self.net, self.global_step))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adafactor(zoo.matrices(self.net), 0.1), zoo.adamw_for_the_rest(self.net)]


def fitted(setup, name, epochs, resume=None, save=None):
    dsdecouple.enable("lightning")
    module = models.seeded(lambda: (WithTwo if name == "two" else WithOptimizer)(name))
    start, trainer = running.state_of(module), running.trainer_for(setup, max_epochs=epochs)
    trainer.fit(module, running.loader(2), running.loader(1), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return {key: weight - start[key] for key, weight in running.state_of(module).items()}


@on_two_ranks
@pytest.mark.parametrize("setup", ["z1", "z3"])
@pytest.mark.parametrize("name", [*zoo.ONE_OF_EACH, "two"])
def test_lightning_with_a_resume_half_way(name, setup, tmp_path):
    fitted(setup, name, 1, save=tmp_path / "half")
    assert_close(fitted(setup, name, 2, resume=tmp_path / "half"), fitted("ddp", name, 2), 1e-4)


def first_half(name, folder):
    fitted("z3", name, 1, save=folder)


def second_half(name, folder):
    assert_close(fitted("z3", name, 2, resume=folder), fitted("ddp", name, 2), 1e-4)


@pytest.mark.parametrize("name", ["Prodigy", "two"])
def test_lightning_resumes_on_another_number_of_ranks(name, on_ranks, tmp_path):
    on_ranks(2, first_half, name=name, folder=tmp_path / "half")
    on_ranks(3, second_half, name=name, folder=tmp_path / "half")


@on_two_ranks
@pytest.mark.parametrize("name", zoo.ONE_OF_EACH)
def test_fabric_with_a_resume_half_way(name, tmp_path):
    def changes(setup):
        for numbers in (range(2), range(2, 4)):
            fabric, module = running.fabric_for(setup), models.seeded(models.Net)
            start = running.state_of(module)
            model, optimizer = fabric.setup(module, zoo.make(name)(module))
            if numbers.start:
                fabric.load(tmp_path / setup, {"model": model, "optimizer": optimizer})
            for number in numbers:
                fabric.backward(twins.loss_on(model, number))
                optimizer.step()
                optimizer.zero_grad()
            fabric.save(tmp_path / setup, {"model": model, "optimizer": optimizer})
        if name == "schedule-free":
            optimizer.eval()
        return {key: weight - start[key] for key, weight in running.state_of(module).items()}

    dsdecouple.enable("lightning")
    assert_close(changes("z3"), changes("ddp"), 1e-4)
