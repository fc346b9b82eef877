"""Train a small language model from scratch with Muon and AdamW, on ZeRO-3.

    torchrun --standalone --nproc-per-node 2 examples/muon.py

It needs `accelerate` and `transformers`, and downloads nothing. The text is Python's own help on its
language, byte by byte. It runs on GPUs if there is one for each rank, and otherwise on the CPU.
"""

import argparse
from pydoc_data.topics import topics

import cpu_startup  # noqa: F401 (has to come before deepspeed)

# isort: split
import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import dsdecouple

dsdecouple.enable("accelerate")  # or DSDECOUPLE=1 in the environment

LENGTH = 64  # bytes per row
BATCH = 16  # rows per rank
HELD_OUT = 64  # rows


def rows_of_text() -> torch.Tensor:
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    rows = text[: len(text) // LENGTH * LENGTH].view(-1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stage", type=int, choices=range(4), default=3, help="the ZeRO stage")
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()

    zero = {"stage": args.stage, "reduce_bucket_size": 1_000_000, "stage3_param_persistence_threshold": 1000}
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero}
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False),
        kwargs_handlers=[
            InitProcessGroupKwargs(backend=deepspeed.get_accelerator().communication_backend_name())
        ],
    )
    rows = rows_of_text()
    held_out = rows[:HELD_OUT].to(accelerator.device)
    loader = DataLoader(rows[HELD_OUT:][: args.steps * BATCH * accelerator.num_processes], BATCH)

    torch.manual_seed(0)
    shape = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **shape))

    # From here on, nothing is specific to DeepSpeed or to dsdecouple.
    hidden = {name: param.ndim == 2 and ".layers." in name for name, param in model.named_parameters()}
    muon = torch.optim.Muon([p for name, p in model.named_parameters() if hidden[name]], lr=0.02)
    adamw = torch.optim.AdamW([p for name, p in model.named_parameters() if not hidden[name]], lr=5e-3)
    decays = [torch.optim.lr_scheduler.LinearLR(each, 1.0, 0.1, len(loader)) for each in (muon, adamw)]
    model, loader, muon, adamw, *decays = accelerator.prepare(model, loader, muon, adamw, *decays)

    for step, tokens in enumerate(loader, 1):
        accelerator.backward(model(input_ids=tokens, labels=tokens).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, decay in zip((muon, adamw), decays, strict=True):
            optimizer.step()
            decay.step()
            optimizer.zero_grad()
        if step == 1 or step % 25 == 0 or step == len(loader):
            with torch.no_grad():
                loss = model(input_ids=held_out, labels=held_out).loss.item()
            accelerator.print(f"step {step:3}  held-out loss {loss:.3f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
