"""Fine-tune distilgpt2 with Accelerate, logging per-layer norms and skipping two planted faults.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py --stage 2

It needs `accelerate` and `transformers`, `matplotlib` for `--plot`, and downloads 350 MB. The text is
Python's own help on its language. It runs on GPUs if there is one for each rank, and otherwise on the CPU.
"""

import argparse
import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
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
NAN_BLOCK = 3  # the block whose backward gives NaN


def rows_of_text(name: str) -> torch.Tensor:
    """The text in rows of tokens, shuffled the same way on every rank."""
    text = " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def layer_norms(engine: deepspeed.DeepSpeedEngine) -> dict[str, float]:
    """One norm for each block, and for each module outside them. No rank gathers a gradient for it."""
    squares = defaultdict(float)
    for name, norm in engine.grad_norms().items():
        block = re.search(r"\.(\d+)\.", name)
        squares[f"h{block[1]}" if block else name.split(".")[-2]] += norm.item() ** 2
    return {layer: square**0.5 for layer, square in squares.items()}


def plant_root_of_zero(model: torch.nn.Module, when: Callable[[], bool]) -> None:
    """As in a norm without an epsilon: the value is sound, and the gradient is not."""

    def hook(_module: object, _inputs: object, output: torch.Tensor) -> torch.Tensor:
        return output + (output - output.detach()).square().sqrt() if when() else output

    for name, module in model.named_modules():
        if name.endswith(f".{NAN_BLOCK}.mlp"):
            module.register_forward_hook(hook)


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
    parser.add_argument("--nan-step", type=int, default=4, help="the step at which one block gives NaN")
    parser.add_argument("--plot", type=Path, help="where to draw the norms, such as out/norms.png")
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
    step, norms, history = 1, [], []
    # The planted faults are on the last rank only. The first is in the backward of one block.
    plant_root_of_zero(model, lambda: step == args.nan_step and accelerator.is_last_process)
    for tokens in loader:
        # In the second, every label is one and the same rare token.
        is_bad = step == args.bad_step and accelerator.is_last_process
        labels = torch.full_like(tokens, model.module.config.vocab_size - 2) if is_bad else tokens

        with accelerator.accumulate(model):
            accelerator.backward(model(input_ids=tokens, labels=labels).loss)
            if accelerator.sync_gradients:
                history.append(layer_norms(model))
                layers = " ".join(f"{layer} {norm:5.1f}" for layer, norm in history[-1].items())
                # The norm is the same on every rank, so all of them decide alike.
                norm = accelerator.clip_grad_norm_(model.parameters(), MAX_NORM).item()
                is_spike = bool(norms) and norm > SPIKE * statistics.median(norms)
                if not is_spike:
                    optimizer.step()  # This skips a gradient that is not finite, and names the tensors.
                is_skipped = is_spike or optimizer.step_was_skipped
                if not is_skipped:
                    norms.append(norm)
                optimizer.zero_grad()
                accelerator.print(f"step {step:2}  norm {norm:5.1f}  {layers}{'  SKIPPED' * is_skipped}")
                step += 1

    after = held_out_loss(model, held_out)
    accelerator.print(f"{len(norms)} updates; held-out loss {before:.3f} -> {after:.3f}")
    if args.plot and accelerator.is_main_process:
        import heat_map

        heat_map.save(args.plot, history)
    accelerator.end_training()


if __name__ == "__main__":
    main()
