"""Train the digits GAN as an ordinary LightningModule with two optimizers.

    DSDECOUPLE=1 torchrun --standalone --nproc-per-node 2 examples/gan_lightning.py --stage 2

Nothing here imports dsdecouple. Without the flag, Lightning refuses the second optimizer.
It runs on GPUs if there is one for each rank, and otherwise on the CPU.
"""

import argparse
from pathlib import Path

import cpu_startup  # noqa: F401 (has to come before deepspeed)

# isort: split
import deepspeed
import digits
import picture
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor
from torch.nn.functional import softplus
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LinearLR
from torch.utils.data import DataLoader

BATCH = 128  # images per rank and step
MAX_NORM = 1.0  # gradients are clipped to this norm


class Gan(LightningModule):
    """It knows nothing of DeepSpeed, and trains under DDP as it is."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.steps = steps
        self.generator = digits.Generator()
        self.discriminator = digits.Discriminator()
        self.histories = {"generator": [], "discriminator": []}

    def configure_optimizers(self) -> tuple[list[Optimizer], list[LinearLR]]:
        networks = (self.generator, self.discriminator)
        optimizers = [torch.optim.Adam(net.parameters(), lr=4e-3, betas=(0.0, 0.99)) for net in networks]
        return optimizers, [LinearLR(each, 1.0, 0.05, total_iters=self.steps) for each in optimizers]

    def training_step(self, batch: tuple[Tensor, Tensor]) -> None:
        real, labels = batch
        for_generator, for_discriminator = self.optimizers()

        with self.toggled_optimizer(for_discriminator):
            logits = self.discriminator(torch.cat([real, self.generator(labels)]), labels.repeat(2))
            on_real, on_fake = logits.chunk(2)
            self.manual_backward(softplus(-on_real).mean() + softplus(on_fake).mean())
            self.update("discriminator", for_discriminator)

        with self.toggled_optimizer(for_generator):
            self.manual_backward(softplus(-self.discriminator(self.generator(labels), labels)).mean())
            self.update("generator", for_generator)

        for scheduler in self.lr_schedulers():
            scheduler.step()

    def update(self, network: str, optimizer: Optimizer) -> None:
        norm = torch.nn.utils.clip_grad_norm_(self.get_submodule(network).parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        self.histories[network].append(picture.Update(norm.item(), bool(norm.isfinite())))

    def predict_step(self, labels: Tensor) -> Tensor:
        return self.generator(labels)


class DeepSpeedOnCpu(DeepSpeedStrategy):
    """Lightning's strategy, less its insistence on CUDA. On GPUs use that one itself."""

    def setup_environment(self) -> None:
        self.parallel_devices = [torch.device("cpu", index) for index in range(self.num_processes)]
        DDPStrategy.setup_environment(self)


def main() -> None:
    """Train, then draw the result."""
    parser = argparse.ArgumentParser(description="Train a GAN on handwritten digits with Lightning.")
    parser.add_argument("--stage", type=int, choices=range(4), default=2, help="ZeRO stage")
    parser.add_argument("--steps", type=int, default=800, help="steps to train for")
    parser.add_argument("--seed", type=int, default=0, help="seed of weights, batches and noise")
    parser.add_argument("--out", type=Path, default="out/gan_lightning.png", help="picture to write")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    deepspeed.init_distributed()
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    # Each rank draws its own batches and noise. DeepSpeed copies rank 0's weights to the others.
    torch.manual_seed(args.seed * ranks + rank)
    images, all_labels = digits.load()
    picks = torch.randint(len(images), (args.steps, BATCH))
    batches = DataLoader(picks, batch_size=None, collate_fn=lambda pick: (images[pick], all_labels[pick]))

    device = deepspeed.get_accelerator().device_name()
    strategy = DeepSpeedOnCpu if device == "cpu" else DeepSpeedStrategy
    trainer = Trainer(
        accelerator=device,
        devices=ranks,
        # The default bucket holds 200 million elements; these networks have 90 thousand.
        strategy=strategy(stage=args.stage, reduce_bucket_size=100_000, logging_batch_size_per_gpu=BATCH),
        max_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
    )
    gan = Gan(args.steps)
    trainer.fit(gan, batches)

    labels = torch.arange(digits.CLASSES).repeat(100)
    [samples] = trainer.predict(gan, DataLoader([labels], batch_size=None))
    if rank == 0:
        title = f"Lightning, ZeRO-{args.stage}, world size {ranks}, {device.upper()}"
        picture.save(args.out, title, samples, labels, gan.histories)
        share = digits.legibility(samples, labels)
        print(f"{share:.1%} of the samples are nearest to a real image of the digit asked for")
        print(f"Wrote {args.out}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
