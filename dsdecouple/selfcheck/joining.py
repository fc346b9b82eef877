"""Gives each rank a device, and joins the ranks over the backend that those devices allow."""

import os
import socket
from datetime import timedelta
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from dsdecouple.backend import lifetime
from dsdecouple.selfcheck import interfaces
from dsdecouple.selfcheck.meeting import meet
from dsdecouple.selfcheck.report import RankError, one_line

TIMEOUT = timedelta(minutes=5)  # For imports from a network drive, and for ops that compile.
_DRIVER = Path("/dev/nvidiactl")


def join_ranks() -> tuple[torch.device, list[str]]:
    """Set up the process group. Returns this rank's device, and notes for the report."""
    accelerator = deepspeed.get_accelerator()
    kind = accelerator.device_name()
    identity = _take_cpu() if kind == "cpu" else _take_gpu(accelerator)
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)  # An engine refuses a LOCAL_RANK that differs from it.
    try:
        store, rank, ranks = next(rendezvous("env://", timeout=TIMEOUT))
        places = meet(store, rank, ranks, [kind, identity], TIMEOUT)
        interfaces.choose_for_gloo(lambda own: meet(store, rank, ranks, own, TIMEOUT))
    except (RuntimeError, ValueError, OSError) as error:
        cause = "Rank {RANK} of {WORLD_SIZE} cannot meet the others at {MASTER_ADDR}:{MASTER_PORT}."
        raise RankError(
            f"{cause.format_map(os.environ)} Start every rank, and set MASTER_ADDR to the host of rank 0 "
            f"and MASTER_PORT to a free port there. {one_line(error)}"
        ) from error
    backend, notes = choose_backend(places, accelerator.communication_backend_name())
    device = torch.device(accelerator.current_device_name())
    try:
        if backend != accelerator.communication_backend_name():
            dist.init_process_group(
                backend, timeout=TIMEOUT
            )  # DeepSpeed would bind it to a GPU, as for NCCL.
        deepspeed.init_distributed(timeout=TIMEOUT)
        probe = torch.ones(1, device=device)  # A broken network must not be blamed on a scenario.
        dist.all_reduce(probe)
        probe.item()
    except RuntimeError as error:
        raise RankError(
            f"Rank {rank} cannot connect over {backend}. If it takes the wrong network interface, set "
            f"{backend.upper()}_SOCKET_IFNAME. {one_line(error)}"
        ) from error
    return device, notes


def choose_backend(places: list[list[str]], usual: str) -> tuple[str, list[str]]:
    """Choose the backend from each rank's kind of device and its identity. Also returns report notes."""
    kinds = [kind for kind, _ in places]
    if other := next((rank for rank, kind in enumerate(kinds) if kind != kinds[0]), None):
        raise RankError(f"Rank 0 is on {kinds[0]}, but rank {other} on {kinds[other]}. Give each rank a GPU.")
    if kinds[0] == "cpu":
        return usual, ["No GPU is in use, so the result holds for CPUs only."]
    gpus = len({identity for _, identity in places})
    if gpus == len(places) or usual == "gloo":
        return usual, []
    shared = f"{len(places)} ranks share {gpus} GPU{'s' * (gpus > 1)}"
    return "gloo", [f"{shared} over gloo, since {usual} needs one for each rank. {usual} is not checked."]


def _take_cpu() -> str:
    is_chosen = "DS_ACCELERATOR" in os.environ or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if _DRIVER.exists() and not is_chosen:
        raise RankError(
            f"This machine has NVIDIA's driver, but torch {torch.__version__} finds no GPU. Give the job a "
            "GPU and a torch that suits the driver, or set DS_ACCELERATOR=cpu to check on the CPU."
        )
    lifetime.prepare_cpu()
    return socket.gethostname()


def _take_gpu(accelerator: Any) -> str:
    """Select this rank's GPU, and return a name that tells it from other GPUs.

    An index does not, where each rank sees only its own.
    """
    if not (count := accelerator.device_count()):
        raise RankError(f"DS_ACCELERATOR is {accelerator.device_name()}, but torch finds no such device.")
    index = int(os.environ["LOCAL_RANK"]) % count
    os.environ["LOCAL_RANK"] = str(index)  # DeepSpeed takes it for the device's index.
    accelerator.set_device(index)
    module = torch.get_device_module(accelerator.device_name())
    properties = module.get_device_properties(index) if hasattr(module, "get_device_properties") else None
    return f"{socket.gethostname()} {getattr(properties, 'uuid', index)}"
