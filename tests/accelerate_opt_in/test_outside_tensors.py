"""An optimizer that trains a model and tensors outside it, such as a learned temperature."""

import math
import warnings
from functools import partial

import pytest
import schedulefree
import torch
import torch.distributed as dist
from accelerate.utils import DummyScheduler
from datasets import Dataset
from prodigyopt import Prodigy
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import SoftmaxLoss
from torch import nn
from transformers import BertConfig, BertModel

import dsdecouple
from tests.accelerate_opt_in import runs, tiny
from tests.accelerate_opt_in.runs import assert_as_ddp, loss_of
from tests.harness import models
from tests.harness.parity import assert_close
from tests.harness.setups import STAGES, device, tolerance_of
from tests.lightning_opt_in.running import on_rank_0

pytestmark = runs.on_two_ranks


def adamw(groups):
    return torch.optim.AdamW(groups, lr=0.02, eps=1e-2, weight_decay=0.1)


class Tempered:
    """The temperature has a group of its own, and the offset is in one with the model's parameters."""

    def __init__(self, accelerator, make_optimizer=adamw, count=1, seed=0):
        self.accelerator = accelerator
        nets = [runs.net(seed + number, outputs=5) for number in range(count)]
        self.temperature = nn.Parameter(torch.tensor(0.5, device=accelerator.device))
        self.offset = nn.Parameter(torch.linspace(-1, 1, 5).to(accelerator.device))
        shared = [self.offset, *nn.ModuleList(nets).parameters()]
        self.own = make_optimizer([{"params": [self.temperature], "lr": 0.05}, {"params": shared}])
        *self.models, self.optimizer, self.scheduler = accelerator.prepare(
            *nets, self.own, models.decaying(self.own)
        )

    def loss(self, number):
        return loss_of(lambda x: nn.Sequential(*self.models)(x) * self.temperature + self.offset, number)

    def train(self, numbers, before_step=lambda: None):
        for number in numbers:
            with self.accelerator.accumulate(*self.models):
                self.accelerator.backward(self.loss(number))
                before_step()
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
        return self.outside()

    def outside(self):
        return [self.temperature.detach() - 0.5, self.offset.detach().clone()]

    def average(self):
        for tensor in (self.temperature, self.offset):
            tensor.grad = self.accelerator.reduce(tensor.grad, "mean")

    def clip_every_group(self):
        params = [param for group in self.own.param_groups for param in group["params"]]
        assert len(params) == sum(len(group["params"]) for group in self.optimizer.param_groups)
        assert self.accelerator.clip_grad_norm_(params, 0.1) > 0.1


@pytest.mark.parametrize("setup", [*STAGES, "z0-bf16", "z2-fp16", "z3-bf16", "z2-offload"])
def test_each_rank_steps_them_on_its_own_gradient(setup):
    def script(accelerator):
        result = Tempered(accelerator).train(range(6))
        assert len(accelerator.gather(result[0][None]).unique()) == 2
        return result

    assert_as_ddp(script, setup, gradient_accumulation_steps=2)


@pytest.mark.parametrize("setup", ["z0", "z3"])
def test_with_two_models(setup):
    assert_as_ddp(lambda accelerator: Tempered(accelerator, count=2).train(range(3)), setup)


@pytest.mark.parametrize("setup", ["z0", "z2", "z3"])
def test_a_clip_over_the_optimizers_groups_covers_them(setup):
    def script(accelerator):
        run = Tempered(accelerator, lambda groups: torch.optim.SGD(groups, 0.5))
        return run.train(range(3), lambda: (run.average(), run.clip_every_group()))

    assert_as_ddp(script, setup)


def test_a_clip_that_does_not_bind_with_a_gradient_on_one_rank():
    def script(accelerator):
        run = Tempered(accelerator)

        def clip():
            for tensor in (run.temperature, run.offset)[: 2 * dist.get_rank()]:
                tensor.grad = None
            accelerator.clip_grad_norm_([*run.models[0].parameters(), run.temperature, run.offset], 1000)

        return run.train(range(2), clip)

    assert_as_ddp(script, "z2")


@pytest.mark.parametrize("setup", ["z0", "z2"])
def test_the_state_covers_them(setup):
    def script(accelerator):
        run = Tempered(accelerator)
        run.train(range(2))
        moment = run.own.state[run.offset]["exp_avg"].clone()
        run.optimizer.state.clear()
        return moment, run.train(range(2, 4))

    assert_as_ddp(script, setup)


def test_one_cycle_on_the_prepared_optimizer_and_a_zero_grad_like_fused_adams():
    class NoArgument(torch.optim.SGD):
        def zero_grad(self):
            super().zero_grad()

    def script(accelerator):
        run = Tempered(accelerator, lambda groups: NoArgument(groups, 0.1, momentum=0.9))
        run.scheduler = torch.optim.lr_scheduler.OneCycleLR(run.optimizer, [0.1, 0.2], 6)
        return run.train(range(3))

    assert_as_ddp(script, "z2")


def test_a_clip_that_would_part_the_replicas_is_refused():
    with runs.fresh_process():
        run = Tempered(runs.make_accelerator("z2"))
        before = runs.weights(run.models[0]), run.outside()
        with pytest.raises(dsdecouple.DecoupleError, match="tensor outside the model"):
            run.train([0], run.clip_every_group)
        assert_close((runs.weights(run.models[0]), run.outside()), before, 0)


@pytest.mark.parametrize(("setup", "count"), [("z0", 1), ("z2", 1), ("z0", 2)])
def test_step_hooks_fire_once_around_both(setup, count):
    def script(accelerator):
        run, seen = Tempered(accelerator, count=count), []

        def before(optimizer, *_):
            optimizer.param_groups[-1]["lr"] *= 1.5
            seen.append(run.outside())

        run.own.register_step_pre_hook(before)
        run.own.register_step_post_hook(lambda *_: seen.append(run.outside()))
        run.train(range(2))
        accelerator.backward(run.temperature.square())  # The model gets no gradient.
        run.optimizer.step()
        return seen

    assert_as_ddp(script, setup)


@pytest.mark.parametrize("setup", ["z0", "z3"])
def test_an_optimizer_that_counts_in_its_groups_and_has_methods(setup):
    def script(accelerator):
        run = Tempered(accelerator, lambda groups: schedulefree.AdamWScheduleFree(groups, 0.02, eps=1e-2))
        run.optimizer.train()
        trained = run.train(range(3))
        run.optimizer.eval()
        return trained, run.outside()

    assert_as_ddp(script, setup)


def test_they_step_alone_and_only_the_optimizer_zeroes_them():
    def script(accelerator):
        run = Tempered(accelerator)
        run.train([0])
        for _ in range(2):
            accelerator.backward(run.temperature.square())
            run.own.step()
            run.models[0].zero_grad()
        run.own.zero_grad()
        assert run.temperature.grad is None
        return run.train([1])

    assert_as_ddp(script, "z2")


@pytest.mark.parametrize(("setup", "count"), [("z0", 1), ("z2-fp16-growing", 1), ("z3", 2)])
def test_a_gradient_that_is_not_finite_on_one_rank_skips_everything(setup, count):
    with runs.fresh_process(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = Tempered(runs.make_accelerator(setup), count=count)
        before = [*map(runs.weights, run.models), run.outside()]
        run.train([0], lambda: run.temperature.grad.mul_(math.inf if dist.get_rank() else 1))
        assert run.optimizer.step_was_skipped
        assert_close([*map(runs.weights, run.models), run.outside()], before, 0)
        if "fp16" in setup:
            assert run.models[0].optimizer.loss_scale == 16
        else:
            assert any("skipped the update" in str(each.message) for each in caught) == (not dist.get_rank())
        run.accelerator.backward(run.temperature * math.inf)  # The model gets no gradient.
        run.optimizer.step()
        assert run.optimizer.step_was_skipped
        run.optimizer.zero_grad()
        assert 0 < run.train([1])[0].abs() < 1


@pytest.mark.parametrize(("setup", "count"), [("z0", 1), ("z2", 2), ("z3", 1)])
def test_a_resume_gives_every_rank_the_state_of_rank_0(setup, count, tmp_path):
    def script(accelerator):
        run, folder = Tempered(accelerator, count=count), tmp_path / accelerator.distributed_type
        run.train(range(2))
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        run.train(range(2, 4))
        if setup == "z3" and accelerator.distributed_type == "DEEPSPEED":
            with pytest.warns(UserWarning, match="nothing trains this optimizer's tensors"):
                dsdecouple.disable()
            dsdecouple.enable("accelerate")
        accelerator.load_state(folder)
        return run.train(range(4, 6))

    assert_as_ddp(script, setup)


def test_a_state_that_lacks_them_is_refused(tmp_path):
    with runs.fresh_process():
        accelerator, model = runs.make_accelerator("z0"), runs.net(outputs=5)
        accelerator.prepare(model, adamw(model.parameters()))
        accelerator.save_state(tmp_path)
    with runs.fresh_process():
        run = Tempered(runs.make_accelerator("z0"))
        with pytest.raises(dsdecouple.DecoupleError, match="no state for"):
            run.accelerator.load_state(tmp_path)
        for optimizer in (run.optimizer, run.own):
            for call in (optimizer.state_dict, partial(optimizer.load_state_dict, {})):
                with pytest.raises(dsdecouple.UnsupportedError, match="would miss"):
                    call()


def test_a_probe_on_a_frozen_model():
    def script(accelerator):
        model, head = runs.net().requires_grad_(False), models.seeded(lambda: nn.Linear(1, 1))
        both = nn.Sequential(model, head.to(accelerator.device))
        model, optimizer = accelerator.prepare(model, models.adamw(both))
        runs.train(accelerator, lambda x: head(model(x)), optimizer)
        return runs.weights(head)

    assert_close(runs.run(script, "z2")[0], runs.run(script, runs.DDP)[0], tolerance_of("z2"))


def test_what_cannot_step_in_two_parts_is_refused():
    with runs.fresh_process():
        accelerator, model = runs.make_accelerator("z2"), runs.net()
        with pytest.raises(dsdecouple.UnsupportedError, match=r"Prodigy trains tensors outside.*Register"):
            Tempered(accelerator, lambda groups: Prodigy([p for group in groups for p in group["params"]]))
        optimizer = adamw([{"params": model.parameters()}, {"params": [torch.ones(1, requires_grad=True)]}])
        scheduler = DummyScheduler(optimizer, lr_scheduler_callable=models.decaying)
        with pytest.raises(dsdecouple.UnsupportedError, match="Use a torch scheduler"):
            accelerator.prepare(model, optimizer, scheduler)
        assert accelerator._models == []
        accelerator.prepare(model, optimizer)
        with pytest.raises(dsdecouple.UnsupportedError, match="Use a torch scheduler"):
            accelerator.prepare(scheduler)


@pytest.mark.parametrize("method", ["prepare", "prepare_model"])
def test_a_model_that_is_prepared_apart_from_its_optimizer_is_refused(method):
    with runs.fresh_process():
        accelerator, first, last = runs.make_accelerator("z2"), runs.net(), runs.net(1)
        accelerator.prepare(first, models.sgd(nn.ModuleList([first, last])))
        with pytest.raises(dsdecouple.UnsupportedError, match=r"to one prepare\(\)"):
            getattr(accelerator, method)(last)


def save_encoder(folder):
    shape = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=19, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **shape)
    models.seeded(lambda: BertModel(config)).save_pretrained(folder)
    tiny.tokenizer(model_max_length=8).save_pretrained(folder)


def softmax_loss_changes(setup, folder, resume=None):
    with runs.fresh_process():
        model = SentenceTransformer(str(folder / "encoder"), device=str(device()))
        loss = models.seeded(lambda: SoftmaxLoss(model, 8, num_labels=3))
        start = runs.weights(model), runs.weights(loss.classifier)
        auto = {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto"}
        args = SentenceTransformerTrainingArguments(
            str(folder / setup),
            deepspeed=None if setup == runs.DDP else runs.auto_config(setup, **auto),
            use_cpu=runs.ON_CPU,
            bf16="bf16" in setup,
            per_device_train_batch_size=2,
            max_steps=3,
            learning_rate=0.02,
            adam_epsilon=1e-2,
            ddp_find_unused_parameters=True,
            save_steps=2,
            disable_tqdm=True,
        )
        pairs = {"first": tiny.sentences(12, 0), "second": tiny.sentences(12, 1), "label": [0, 1, 2] * 4}
        trainer = SentenceTransformerTrainer(model, args, train_dataset=Dataset.from_dict(pairs), loss=loss)
        trainer.train(resume and str(folder / setup / resume))
        assert runs.is_engine(trainer.model_wrapped) == (setup != runs.DDP)
        end = runs.weights(trainer.model_wrapped), runs.weights(loss.classifier)
        dist.barrier()
        return [{name: new[name] - old[name] for name in old} for old, new in zip(start, end, strict=True)]


@pytest.mark.parametrize(
    ("setup", "resumes"), [("z0", False), ("z2", True), ("z3", False), ("z2-bf16", False)]
)
def test_sentence_transformers_softmax_loss(setup, resumes, tmp_path):
    on_rank_0(save_encoder, tmp_path / "encoder")
    for resume in [None, "checkpoint-2"][: 1 + resumes]:
        expected = softmax_loss_changes(runs.DDP, tmp_path, resume)
        assert expected[1]["weight"].any()
        for actual, wanted in zip(softmax_loss_changes(setup, tmp_path, resume), expected, strict=True):
            assert_close(actual, wanted, max(1e-4, tolerance_of(setup)))
