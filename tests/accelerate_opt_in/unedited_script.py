"""Knows nothing of the layer. It clips one step to 0.01 and skips another."""

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs

# isort: split
import deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to build.
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2, "reduce_bucket_size": 100}}
accelerator = Accelerator(
    deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config),
    kwargs_handlers=[
        InitProcessGroupKwargs(backend=deepspeed.get_accelerator().communication_backend_name())
    ],
)
model = torch.nn.Linear(4, 1, bias=False)
torch.nn.init.zeros_(model.weight)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
for skips in (False, True):
    accelerator.backward(model(torch.ones(4, device=accelerator.device)).sum())
    accelerator.clip_grad_norm_(model.parameters(), 0.01)
    if not skips:
        optimizer.step()
    optimizer.zero_grad()
accelerator.print(f"{type(model).__name__} on {accelerator.num_processes}: {model.weight.norm():.4f}")
