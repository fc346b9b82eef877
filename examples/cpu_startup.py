"""Lets an example start quietly on a CPU, with no compiler. Import it before DeepSpeed.

dsdecouple itself needs none of this.
"""

import os
import warnings

import torch

# DeepSpeed picks its accelerator when it is imported, and then gives each rank a GPU of its own.
if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
    os.environ.setdefault("DS_ACCELERATOR", "cpu")

import deepspeed

# On a CPU, init_distributed() would spend a minute compiling a shared-memory op. Gloo does the job.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

# DeepSpeed calls two collectives by names that torch has deprecated, and ZeRO-3 warns on each step.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
