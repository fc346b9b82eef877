"""Classify digits from a few labels with a moving-average teacher, on ZeRO-3, and save the teacher.

    DSDECOUPLE=1 torchrun --standalone --nproc-per-node 2 examples/mean_teacher.py

It is an Accelerate script as one would write it for DDP, and never mentions dsdecouple. It downloads nothing,
and runs on GPUs if there is one for each rank, and otherwise on the CPU.
"""

import argparse
import copy
from pathlib import Path

import cpu_startup  # noqa: F401 (has to come before deepspeed)

# isort: split
import deepspeed
import digits
import torch
import torch.nn.functional as F
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs

LABELLED, HELD_OUT = 200, 400  # images
BATCH = 32  # images per rank
DECAY = 0.9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("out/teacher.pt"))
    args = parser.parse_args()

    zero = {"stage": 3, "reduce_bucket_size": 1_000_000, "stage3_param_persistence_threshold": 1000}
    config = {"train_micro_batch_size_per_gpu": BATCH, "gradient_clipping": 0, "zero_optimization": zero}
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False),
        kwargs_handlers=[
            InitProcessGroupKwargs(backend=deepspeed.get_accelerator().communication_backend_name())
        ],
    )
    images, labels = (each.to(accelerator.device) for each in digits.load())

    torch.manual_seed(0)
    student = digits.mlp(digits.PIXELS, digits.CLASSES)
    teacher = copy.deepcopy(student).requires_grad_(False)
    student, optimizer = accelerator.prepare(student, torch.optim.AdamW(student.parameters(), lr=3e-3))
    teacher = accelerator.prepare(teacher)

    def noisy(rows: torch.Tensor) -> torch.Tensor:
        return images[rows] + 0.3 * torch.randn_like(images[rows])

    torch.manual_seed(1 + accelerator.process_index)
    for _ in range(args.steps):
        known, unknown = torch.randint(LABELLED, (BATCH,)), torch.randint(len(images) - HELD_OUT, (BATCH,))
        with torch.no_grad():
            wanted = teacher(noisy(unknown)).softmax(1)
        of_known, of_unknown = student(noisy(torch.cat([known, unknown]))).chunk(2)
        loss = F.cross_entropy(of_known, labels[known]) + 10 * F.mse_loss(of_unknown.softmax(1), wanted)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        for average, weight in zip(teacher.parameters(), student.parameters(), strict=True):
            average.data.lerp_(weight.data, 1 - DECAY)

    if accelerator.is_main_process:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        torch.save(accelerator.unwrap_model(teacher).state_dict(), args.out)
    accelerator.wait_for_everyone()

    plain = digits.mlp(digits.PIXELS, digits.CLASSES)
    plain.load_state_dict(torch.load(args.out))
    is_right = plain(images[-HELD_OUT:].cpu()).argmax(1) == labels[-HELD_OUT:].cpu()
    accelerator.print(
        f"Saved {args.out}. Loaded in plain PyTorch, it has accuracy {is_right.float().mean():.3f}"
    )
    accelerator.end_training()


if __name__ == "__main__":
    main()
