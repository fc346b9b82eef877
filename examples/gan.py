"""Train a GAN on handwritten digits, with one DeepSpeed engine for each network.

    torchrun --standalone --nproc-per-node 2 examples/gan.py --stage 2

It runs on GPUs if there is one for each rank, and otherwise on the CPU.
"""

import argparse
import math
from pathlib import Path

import cpu_startup  # noqa: F401 (has to come before deepspeed)

# isort: split
import deepspeed
import digits
import picture
import torch
from deepspeed import DeepSpeedEngine
from torch.nn.functional import softplus
from tqdm import trange

import dsdecouple  # noqa: F401 (adds the phases and inputs= to every engine)

MICRO_BATCH = 64  # images per rank and backward
ACCUMULATION = 2  # micro-batches per step
MAX_NORM = 1.0  # gradients are clipped to this norm
SPIKE = 1.5  # an update is skipped if its norm is this many times the largest of the last ten


def make_engine(model: torch.nn.Module, stage: int, steps: int) -> DeepSpeedEngine:
    """Wrap one network. Nothing in the config is specific to dsdecouple."""
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3, betas=(0.0, 0.99))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, total_iters=steps)
    config = {
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        # The default bucket holds 500 million elements; these networks have 90 thousand.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100_000},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)
    return engine


def update(engine: DeepSpeedEngine, history: list[picture.Update]) -> None:
    """Stand in for engine.step(), but look at the gradient before applying it."""
    if engine.accumulation_boundary():
        norm = engine.clip_grad_norm_(MAX_NORM).item()  # the same on every rank, so all agree
        # Skipped norms count too: a lasting rise must not halt one network while the other trains on.
        recent = [past.norm for past in history[-10:] if math.isfinite(past.norm)]
        applied = False
        if norm < SPIKE * max(recent, default=math.inf):  # never true of inf or NaN
            applied = engine.optimizer_step()
        engine.zero_grad()
        history.append(picture.Update(norm, applied))


def main() -> None:
    """Train, then draw the result."""
    parser = argparse.ArgumentParser(description="Train a two-engine GAN on handwritten digits.")
    parser.add_argument("--stage", type=int, choices=range(4), default=2, help="ZeRO stage")
    parser.add_argument("--steps", type=int, default=800, help="steps to train for")
    parser.add_argument("--seed", type=int, default=0, help="seed of weights, batches and noise")
    parser.add_argument("--out", type=Path, default="out/gan.png", help="picture to write")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    deepspeed.init_distributed()
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    # Each rank draws its own batches and noise. DeepSpeed copies rank 0's weights to the others.
    torch.manual_seed(args.seed * ranks + rank)
    generator = make_engine(digits.Generator(), args.stage, args.steps)
    discriminator = make_engine(digits.Discriminator(), args.stage, args.steps)
    images, all_labels = (tensor.to(generator.device) for tensor in digits.load())
    histories = {"generator": [], "discriminator": []}

    for _ in trange(args.steps, desc=f"ZeRO-{args.stage}", unit="step", disable=rank != 0):
        for _ in range(ACCUMULATION):
            batch = torch.randint(len(images), (MICRO_BATCH,))
            real, labels = images[batch], all_labels[batch]
            fake = generator(labels)

            logits = discriminator(torch.cat([real, fake.detach()]), labels.repeat(2))
            on_real, on_fake = logits.chunk(2)
            loss = softplus(-on_real).mean() + softplus(on_fake).mean()
            discriminator.backward(loss, inputs=discriminator)
            update(discriminator, histories["discriminator"])

            # This loss runs through the discriminator. inputs= keeps its gradient out of there.
            loss = softplus(-discriminator(fake, labels)).mean()
            generator.backward(loss, inputs=generator)
            update(generator, histories["generator"])

    labels = torch.arange(digits.CLASSES).repeat(100)
    with torch.no_grad():  # on every rank: under ZeRO-3 each holds a part of the weights
        samples = generator(labels.to(generator.device)).cpu()
    if rank == 0:
        title = f"ZeRO-{args.stage}, world size {ranks}, {generator.device.type.upper()}"
        picture.save(args.out, title, samples, labels, histories)
        share = digits.legibility(samples, labels)
        print(f"{share:.1%} of the samples are nearest to a real image of the digit asked for")
        print(f"Wrote {args.out}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
