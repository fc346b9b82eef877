"""The Hugging Face Trainer, on a tiny language model."""

import functools

import peft
import pytest
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

import dsdecouple
from tests.accelerate_opt_in import runs
from tests.harness import models
from tests.harness.parity import assert_close
from tests.harness.setups import STAGES

pytestmark = runs.on_two_ranks

# A float32 change of about 1e-2 in a weight of about 1 is rounded by 1e-5, in each of several updates.
TOLERANCE = 1e-4
LOGGED = ("loss", "grad_norm", "learning_rate")


def language_model():
    shape = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=19, tie_word_embeddings=True, use_cache=False, **shape))


def with_lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(language_model(), config)


def texts():
    """Five batches on two ranks, so that the last window is short, with uneven numbers of labels."""
    tokens = torch.randint(19, (20, 6), generator=torch.Generator().manual_seed(0))
    labels = tokens.masked_fill(torch.arange(6) > 2 + torch.arange(20)[:, None] % 4, -100)
    return [{"input_ids": ids, "labels": label} for ids, label in zip(tokens, labels, strict=True)]


def make_trainer(setup, folder, model, kind=Trainer, config=None, options=None, **arguments):
    auto = {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto", **(config or {})}
    defaults = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.3, "save_strategy": "no"}
    args = TrainingArguments(
        output_dir=folder / setup,
        deepspeed=None if setup == runs.DDP else runs.auto_config(setup, **auto),
        use_cpu=runs.ON_CPU,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        logging_steps=1,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **defaults | arguments,
    )
    return kind(model, args, train_dataset=texts(), **(options(model) if options else {}))


def outcome(setup, folder, make_model=language_model, script=Trainer.train, opt_in="accelerate", **options):
    """What the Trainer has logged, and how it has changed the weights."""
    with runs.fresh_process(opt_in):
        model = models.seeded(make_model)
        start = runs.weights(model)
        trainer = make_trainer(setup, folder, model, **options)
        script(trainer)
        assert runs.is_engine(trainer.model_wrapped) == (setup != runs.DDP)
        assert trainer.accelerator.num_processes == dist.get_world_size()
        logs = [[entry[key] for key in LOGGED] for entry in trainer.state.log_history if "loss" in entry]
        changes = {name: weight - start[name] for name, weight in runs.weights(trainer.model_wrapped).items()}
        assert logs
        assert any(change.any() for change in changes.values())
        dist.barrier()
        return logs, changes


def assert_as_ddp(setup, folder, **options):
    expected = outcome(runs.DDP, folder, **options)
    assert_close(outcome(setup, folder, **options), expected, TOLERANCE)
    return expected


class ReversesTheEmbeddingsGradient(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        self.weight = model.get_input_embeddings().weight
        self.updates = dsdecouple.engine_of(model).global_steps if args.deepspeed else None

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        if args.deepspeed:
            engine = dsdecouple.engine_of(model)
            assert engine.global_steps == self.updates == state.global_step
            engine.scale_grads_(-2, params=self.weight)
        else:
            self.weight.grad *= -2


@pytest.mark.parametrize("setup", STAGES)
def test_the_clip_the_callbacks_edit_and_the_logs(setup, tmp_path):
    logs, _ = assert_as_ddp(setup, tmp_path, options=lambda _: {"callbacks": [ReversesTheEmbeddingsGradient]})
    assert [norm > 0.3 for _, norm, _ in logs] == [True] * 3


def test_no_threshold_applies_once_max_grad_norm_is_0(tmp_path):
    def script(trainer):
        trainer.args.max_grad_norm = 0
        trainer.train()

    assert_as_ddp("z1", tmp_path, script=script)


@pytest.mark.parametrize(("setup", "reentrant"), [("z0", True), ("z2", False), ("z3", True), ("z3", False)])
def test_lora_with_gradient_checkpointing(setup, reentrant, tmp_path):
    checkpointing = {"activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    assert_as_ddp(
        setup,
        tmp_path,
        make_model=with_lora,
        activation_checkpointing=True,
        ddp_find_unused_parameters=False,
        learning_rate=1.0,
        **checkpointing,
    )


@pytest.mark.parametrize(
    ("setup", "make_model", "writer"),
    [("z0", language_model, "accelerate"), ("z2", language_model, None), ("z3", with_lora, "accelerate")],
)
def test_resuming(setup, make_model, writer, tmp_path):
    options = {"make_model": make_model, "optim": "adamw_torch", "adam_epsilon": 1e-2, "learning_rate": 0.02}
    _, expected = outcome(setup, tmp_path, opt_in=writer, save_strategy="steps", save_steps=1, **options)
    resume = functools.partial(Trainer.train, resume_from_checkpoint=str(tmp_path / setup / "checkpoint-1"))
    assert_close(outcome(setup, tmp_path, script=resume, **options)[1], expected, TOLERANCE)


class OwnTrainingStep(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, self._prepare_inputs(inputs)) / self.args.gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


def test_a_subclass_that_calls_backward_itself_is_not_divided_twice(tmp_path):
    assert_as_ddp("z2", tmp_path, kind=OwnTrainingStep, max_grad_norm=0)


class NeverDivides(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, self._prepare_inputs(inputs))
        self.accelerator.backward(loss)
        return loss.detach()


def test_a_subclass_that_never_divides_gets_ddps_gradient_which_is_twice_stocks(tmp_path):
    """As docs/migrating.md says."""
    options = {"kind": NeverDivides, "max_grad_norm": 0, "max_steps": 1}
    _, expected = assert_as_ddp("z2", tmp_path, **options)
    _, stocks = outcome("z2", tmp_path, opt_in=None, **options)
    assert_close({name: 2 * change for name, change in stocks.items()}, expected, TOLERANCE)


def own_optimizer(model):
    optimizer = models.sgd(model)
    return {"optimizers": (optimizer, models.decaying(optimizer))}


def test_the_optimizer_and_scheduler_that_it_is_given_are_used(tmp_path):
    assert_as_ddp("z1", tmp_path, options=own_optimizer)


def test_evaluating_first_and_training_twice(tmp_path):
    def script(trainer):
        if trainer.is_deepspeed_enabled:  # After it, the Trainer would not wrap the model in DDP.
            trainer.evaluate(texts()[:4])
        trainer.train()
        trainer.train()

    assert_as_ddp("z3", tmp_path, script=script, optim="adamw_torch", adam_epsilon=1e-2, learning_rate=0.02)


def test_an_optimizer_from_the_config_gives_stocks_weights(tmp_path):
    adam = {"type": "AdamW", "params": {"lr": "auto", "eps": 1e-2, "torch_adam": True}}
    options = {"config": {"optimizer": adam}, "adam_epsilon": 1e-2, "learning_rate": 0.02}
    assert_close(
        outcome("z2", tmp_path, **options), outcome("z2", tmp_path, opt_in=None, **options), TOLERANCE
    )


def test_evaluating_first_below_zero_3_keeps_the_configs_optimizer(tmp_path):
    def script(trainer):
        trainer.evaluate(texts()[:4])
        trainer.train()

    options = {"config": {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}}}
    assert_close(outcome("z1", tmp_path, script=script, **options), outcome("z1", tmp_path, **options), 0)


def test_a_second_trainer_takes_the_model_over(tmp_path):
    results = []
    for setup in (runs.DDP, "z3"):
        with runs.fresh_process():
            first = make_trainer(setup, tmp_path, models.seeded(language_model), max_steps=1)
            first.train()
            first.model.lm_head = models.seeded(lambda: torch.nn.Linear(8, 19))
            second = make_trainer(setup, tmp_path, first.model, max_steps=1)
            second.train()
            results.append(runs.weights(second.model_wrapped))
    assert_close(*results, 1e-6)
