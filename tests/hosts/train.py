"""An Accelerate script that knows nothing of the layer. It resumes from its checkpoint, if there is one."""

import argparse
import os
import signal
from pathlib import Path

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from accelerate.utils import ProjectConfiguration

# isort: split
import deepspeed

STEPS = 6


def make():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
    optimizer = torch.optim.Adafactor(model.parameters(), lr=0.05)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def loss_of(model, step, rank=0, ranks=1):
    x = torch.randn(8, 5, generator=torch.Generator().manual_seed(step)).chunk(ranks)[rank]
    return (model(x) - x.sum(1, keepdim=True).sin()).square().mean()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--interface")
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--kill-at", type=int, help="the step whose save the last rank does not survive")
    parser.add_argument("--on-each-node", action="store_true")
    parser.add_argument("--local_rank")
    args = parser.parse_args()

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to build.
    # gloo stands in for NCCL, which finds its interface by itself. Only its groups are told.
    os.environ["GLOO_SOCKET_IFNAME"] = args.interface
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 40},
        "checkpoint": {"use_node_local_storage": args.on_each_node},
    }
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config),
        kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")],
        project_config=ProjectConfiguration(save_on_each_node=args.on_each_node),
        step_scheduler_with_optimizer=False,
    )
    model, optimizer, scheduler = accelerator.prepare(*make())
    del os.environ["GLOO_SOCKET_IFNAME"]

    def die(_models, _weights, _folder):
        if model.global_steps == args.kill_at and accelerator.is_last_process:
            os.kill(os.getpid(), signal.SIGKILL)

    accelerator.register_save_state_pre_hook(die)
    if (args.folder / "state").exists():
        accelerator.load_state(args.folder / "state")
    accelerator.print(f"Starting at step {model.global_steps}")
    for step in range(model.global_steps, STEPS):
        accelerator.backward(loss_of(model, step, accelerator.process_index, accelerator.num_processes))
        accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % 2:
            accelerator.save_state(args.folder / "state")
    if accelerator.is_main_process:
        torch.save(accelerator.unwrap_model(model).state_dict(), args.folder / "model.pt")
    accelerator.end_training()


if __name__ == "__main__":
    main()
