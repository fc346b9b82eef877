"""The backend for `init_process_group`. The collectives themselves are in `native/collectives.cpp`."""

import torch
import torch.distributed as dist

from tests.harness.simulated.module import NAME

BACKEND = "simulated"


def register():
    dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=[NAME])
    get_backend = dist.get_backend

    def as_on_a_gpu(group=None):
        backend = get_backend(group)
        return "nccl" if backend == BACKEND else backend

    dist.get_backend = as_on_a_gpu
    torch.cuda.nccl.version = lambda: (0, 0, 0)  # torch logs it when a collective raises.
