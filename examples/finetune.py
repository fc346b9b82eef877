"""Fine-tune distilgpt2 with Accelerate, logging per-layer norms and skipping a planted bad batch.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py --stage 2

It needs `accelerate` and `transformers`, and downloads 350 MB. The text is Python's own help on its
language. It runs on GPUs if there is one for each rank, and otherwise on the CPU.
"""

import argparse
import re
import statistics
from collections import defaultdict
from pydoc_data.topics import topics

import cpu_startup  # noqa: F401 (has to come before deepspeed)

# isort: split
import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import dsdecouple

dsdecouple.enable("accelerate")  # or DSDECOUPLE=1 in the environment

LENGTH = 64  # tokens per row
MICRO_BATCH = 2  # rows per rank and backward
ACCUMULATION = 2  # micro-batches per step
HELD_OUT = 8  # rows
MAX_NORM = 1.0  # gradients are clipped to this norm
SPIKE = 3.0  # an update is skipped if its norm is this many times the median so far


def rows_of_text(name: str) -> torch.Tensor:
    """The text in rows of tokens, shuffled the same way on every rank."""
    text = " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def layer_norms(engine: deepspeed.DeepSpeedEngine) -> dict[str, float]:
    """One norm for each block, and one for what is outside them. No rank gathers a gradient for it."""
    squares = defaultdict(float)
    for name, norm in engine.grad_norms().items():
        block = re.search(r"\.(\d+)\.", name)
        squares[f"h{block[1]}" if block else "rest"] += norm.item() ** 2
    return {layer: square**0.5 for layer, square in squares.items()}


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, rows: torch.Tensor) -> float:
    model.eval()
    loss = model(input_ids=rows, labels=rows).loss.item()
    model.train()
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stage", type=int, choices=range(4), default=2, help="the ZeRO stage")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--bad-step", type=int, default=6, help="the step whose labels are corrupted")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    args = parser.parse_args()

    # Nothing in the config is specific to dsdecouple. The default buckets are six times the model's size.
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 10_000_000},
    }
    backend = deepspeed.get_accelerator().communication_backend_name()
    accelerator = Accelerator(
        gradient_accumulation_steps=ACCUMULATION,
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False),
        kwargs_handlers=[InitProcessGroupKwargs(backend=backend)],
    )
    torch.manual_seed(accelerator.process_index)

    rows = rows_of_text(args.model)
    held_out = rows[:HELD_OUT].to(accelerator.device)
    rows = rows[HELD_OUT:][: args.steps * ACCUMULATION * MICRO_BATCH * accelerator.num_processes]
    model = AutoModelForCausalLM.from_pretrained(args.model, use_cache=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(rows, MICRO_BATCH))

    before = held_out_loss(model, held_out)
    step, norms = 1, []
    for tokens in loader:
        # The planted fault: on the last rank only, every label is one and the same rare token.
        is_bad = step == args.bad_step and accelerator.is_last_process
        labels = torch.full_like(tokens, model.module.config.vocab_size - 2) if is_bad else tokens

        with accelerator.accumulate(model):
            accelerator.backward(model(input_ids=tokens, labels=labels).loss)
            if accelerator.sync_gradients:
                layers = " ".join(f"{layer} {norm:5.1f}" for layer, norm in layer_norms(model).items())
                # The norm is the same on every rank, so all of them decide alike.
                norm = accelerator.clip_grad_norm_(model.parameters(), MAX_NORM).item()
                is_spike = bool(norms) and not norm < SPIKE * statistics.median(norms)
                if not is_spike:
                    optimizer.step()
                    norms.append(norm)
                optimizer.zero_grad()
                accelerator.print(f"step {step:2}  norm {norm:5.1f}  {layers}{'  SKIPPED' * is_spike}")
                step += 1

    after = held_out_loss(model, held_out)
    accelerator.print(f"{model.global_steps} updates; held-out loss {before:.3f} -> {after:.3f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
