"""Knows nothing of the layer. The main process saves when the others are done, with no barrier after it."""

import sys

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs

# isort: split
import deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to build.
zero = {"stage": 3, "reduce_bucket_size": 1000}
accelerator = Accelerator(
    deepspeed_plugin=DeepSpeedPlugin(
        hf_ds_config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    ),
    kwargs_handlers=[
        InitProcessGroupKwargs(backend=deepspeed.get_accelerator().communication_backend_name())
    ],
)
model = torch.nn.Linear(400, 400, bias=False)
torch.nn.init.zeros_(model.weight)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
accelerator.backward(model(torch.ones(400, device=accelerator.device)).sum())
optimizer.step()
if accelerator.is_main_process:
    torch.save(accelerator.unwrap_model(model).state_dict(), sys.argv[1])
if sys.argv[2] == "end_training":
    accelerator.end_training()
