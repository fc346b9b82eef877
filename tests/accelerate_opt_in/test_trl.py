"""TRL's trainers, unedited, on a tiny language model."""

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
import trl
from datasets import Dataset
from packaging.version import Version
from transformers import LlamaConfig, LlamaForCausalLM

from tests.accelerate_opt_in import runs, tiny
from tests.accelerate_opt_in.test_trainer import TOLERANCE
from tests.harness import models
from tests.harness.parity import assert_close
from tests.lightning_opt_in.running import on_rank_0

pytestmark = runs.on_two_ranks

PROMPTS = tiny.sentences(24, 0)
GOOD, BAD = ([f" {text}" for text in tiny.sentences(24, seed)] for seed in (1, 2))


def early_letters(completions, **_):
    return [float(sum(word < "i" for word in text.split())) for text in completions]


JOBS = {
    "SFT": ({"prompt": PROMPTS, "completion": GOOD}, {}, {}),
    "DPO": ({"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD}, {"beta": 1.0}, {}),
    "GRPO": (
        {"prompt": PROMPTS},
        {"num_generations": 4, "max_completion_length": 4, "beta": 0.1},
        {"reward_funcs": early_letters},
    ),
}


def save_model(folder):
    shape = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=19, pad_token_id=0, bos_token_id=None, eos_token_id=1, **shape)
    models.seeded(lambda: LlamaForCausalLM(config)).save_pretrained(folder)


def arguments_for(kind, setup, folder, **options):
    auto = {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto"}
    return kind(
        str(folder / setup),
        deepspeed=None if setup == runs.DDP else runs.auto_config(setup, **auto),
        use_cpu=runs.ON_CPU,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        adam_epsilon=1e-2,
        logging_steps=1,
        save_steps=2,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
        **{"bf16": False, "max_steps": 3, "learning_rate": 0.02, "max_grad_norm": 0.05, **options},
    )


def changes_in(trainer, setup, checkpoint=None):
    with deepspeed.zero.GatheredParameters(list(trainer.model.parameters())):
        start = runs.weights(trainer.model)
    trainer.train(checkpoint)
    assert runs.is_engine(trainer.model_wrapped) == (setup != runs.DDP)
    changes = {name: weight - start[name] for name, weight in runs.weights(trainer.model_wrapped).items()}
    assert any(change.any() for change in changes.values())
    dist.barrier()
    return changes


def outcome(job, setup, folder, with_lora, resume):
    """The norms that the trainer has logged, and how it has changed the weights."""
    columns, options, arguments = JOBS[job]
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    with runs.fresh_process():
        args = arguments_for(getattr(trl, f"{job}Config"), setup, folder, **options)
        torch.manual_seed(0)  # For LoRA's weights.
        trainer = getattr(trl, f"{job}Trainer")(
            str(folder / "model"),
            args=args,
            train_dataset=Dataset.from_dict(columns),
            processing_class=tiny.tokenizer(padding_side="left" if job == "GRPO" else "right"),
            peft_config=lora if with_lora else None,
            **arguments,
        )
        changes = changes_in(trainer, setup, resume and str(folder / setup / resume))
        return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry], changes


@pytest.mark.parametrize(
    ("job", "setup", "with_lora"),
    [
        *(("SFT", "z1", False), ("SFT", "z3", True)),
        *(("DPO", "z0", True), ("DPO", "z3", False)),
        *(("GRPO", "z2", False), ("GRPO", "z3", True)),
    ],
)
def test_a_job_and_its_resume_equal_ddp(job, setup, with_lora, tmp_path):
    on_rank_0(save_model, tmp_path / "model")
    for resume in (None, "checkpoint-2"):
        expected_logs, expected = outcome(job, runs.DDP, tmp_path, with_lora, resume)
        assert len(expected_logs) == 3
        logs, actual = outcome(job, setup, tmp_path, with_lora, resume)
        assert_close(logs, expected_logs, TOLERANCE, "the logged norms")
        assert_close(actual, expected, TOLERANCE, "the change of the weights")


@pytest.mark.oldest
@pytest.mark.skipif(Version(trl.__version__) >= Version("1.21"), reason="TRL 1.21 has no OnlineDPO")
def test_online_dpo_gets_ddps_gradient_which_is_twice_stocks(tmp_path):
    """As docs/migrating.md says."""
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    def change(setup, opt_in):
        with runs.fresh_process(opt_in):
            options = {"optim": "sgd", "max_grad_norm": 0, "max_steps": 1, "learning_rate": 1.0}
            args = arguments_for(OnlineDPOConfig, setup, tmp_path, max_new_tokens=4, **options)
            trainer = OnlineDPOTrainer(
                LlamaForCausalLM.from_pretrained(tmp_path / "model"),
                reward_funcs=early_letters,
                args=args,
                train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
                processing_class=tiny.tokenizer(padding_side="left"),
            )
            return changes_in(trainer, setup)

    on_rank_0(save_model, tmp_path / "model")
    expected = change(runs.DDP, "engine")
    assert_close(change("z2", "accelerate"), expected, TOLERANCE)
    assert_close({name: 2 * each for name, each in change("z2", None).items()}, expected, TOLERANCE)
