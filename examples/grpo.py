"""Teach distilgpt2 to write kind reviews, with TRL's GRPO, LoRA and Muon on ZeRO.

    torchrun --standalone --nproc-per-node 2 examples/grpo.py --stage 2

The reward is a sentiment classifier's probability that the text is positive. Muon needs whole matrices and
the callback needs `.grad`, and under stock ZeRO neither gets them. Nothing below is written for DeepSpeed
but the config. It needs `trl` and `peft`, and downloads 620 MB.
"""

import argparse
import statistics
import tempfile

import cpu_startup  # noqa: F401 (has to come before deepspeed)

# isort: split
import deepspeed
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    TrainerCallback,
    TrainerState,
    pipeline,
)
from trl import GRPOConfig, GRPOTrainer

import dsdecouple

dsdecouple.enable("accelerate")  # or DSDECOUPLE=1 in the environment

SUBJECTS = ("movie", "book", "hotel", "meal", "concert", "game", "album", "trip")
PROMPTS = [text.format(each) for each in SUBJECTS for text in ("The {} was", "I thought the {}")]


class Progress(TrainerCallback):
    """Prints each step's reward, and the layer with the largest gradient."""

    def __init__(self) -> None:
        self.rewards: list[float] = []
        self.largest = ""

    def on_pre_optimizer_step(self, *_: object, model: torch.nn.Module, **_others: object) -> None:
        norms = {name: p.grad.norm().item() for name, p in model.named_parameters() if p.grad is not None}
        self.largest = max(norms, key=norms.get).removeprefix("base_model.model.")

    def on_log(self, _args: object, state: TrainerState, *_: object, logs: dict, **_others: object) -> None:
        if "reward" in logs:
            self.rewards.append(logs["reward"])
            if state.is_world_process_zero:
                print(f"step {state.global_step:2}  reward {logs['reward']:.2f}  largest in {self.largest}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stage", type=int, choices=range(4), default=2, help="the ZeRO stage")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--judge", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    args = parser.parse_args()

    accelerator = deepspeed.get_accelerator()
    is_on_cpu = accelerator.device_name() == "cpu"
    deepspeed.init_distributed(accelerator.communication_backend_name())
    # Loaded before the trainer's config exists, under which ZeRO-3 would partition them.
    judge = pipeline("text-classification", args.judge, top_k=None, device=accelerator.current_device_name())
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    torch.manual_seed(0)
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), lora)
    optimizer = torch.optim.Muon([param for param in model.parameters() if param.requires_grad], lr=args.lr)

    def kindness(prompts: list[str], completions: list[str], **_: object) -> list[float]:
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        verdicts = judge(texts, batch_size=len(texts))
        return [each["score"] for verdict in verdicts for each in verdict if each["label"] == "POSITIVE"]

    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 1_000_000},
        "zero_allow_untested_optimizer": True,
    }
    progress = Progress()
    with tempfile.TemporaryDirectory() as folder:
        options = GRPOConfig(
            folder,
            deepspeed=config,
            use_cpu=is_on_cpu,
            bf16=False,
            max_steps=args.steps,
            per_device_train_batch_size=16,
            num_generations=8,
            max_completion_length=10,
            activation_checkpointing=False,
            disable_dropout=True,
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model,
            reward_funcs=kindness,
            args=options,
            train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
            processing_class=tokenizer,
            callbacks=[progress],
            optimizers=(optimizer, None),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()

    first, last = statistics.mean(progress.rewards[:3]), statistics.mean(progress.rewards[-3:])
    trainer.accelerator.print(f"mean reward of three steps: {first:.2f} at first, {last:.2f} at the end")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
