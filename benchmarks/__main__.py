"""Run under torchrun, as `make bench` does. Prints Markdown tables."""

import argparse
import gc
import itertools
import logging
import os
import warnings
from collections.abc import Iterable

import cpuinfo
import deepspeed
import torch
import torch.distributed as dist

from benchmarks import (
    branches,
    dot_grads,
    features,
    growth,
    layouts,
    loading,
    models,
    optimizers,
    precision,
    update,
    weights,
    whole_grads,
)
from dsdecouple.backend import lifetime

CONFIGURATIONS = {
    "usual": [
        *(f"z{stage}-{precision}" for stage in range(4) for precision in models.PRECISIONS),
        *("z2-bf16-offload", "z3-bf16-offload", "z2-bf16-offload-cpuadam", "z3-bf16-offload-cpuadam"),
        "z3-bf16-frozen",
    ],
    "large": ["z2-bf16", "z3-bf16"],
    "small": ["z2-bf16", "z3-bf16"],
    "tiny": ["z2-bf16", "z3-bf16"],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("--sizes", nargs="*", choices=models.SIZES, default=["usual", "large"])
    parser.add_argument("--configurations", nargs="+", help="such as z2-bf16 or z3-fp16-offload")
    parser.add_argument("--rounds", type=int, default=15, help="turns of each contender; 2 or more")
    parser.add_argument("--tokens", type=int, default=16, help="tokens in each rank's micro-batch")
    parser.add_argument("--no-features", action="store_true", help="leave out inputs=, norms and checkpoints")
    parser.add_argument("--tensors", nargs="*", type=int, default=[300, 3000], help="counts of small tensors")
    parser.add_argument("--optimizers", nargs="*", choices=optimizers.NAMES, default=optimizers.NAMES)
    parser.add_argument("--optimizer-size", choices=models.SIZES, default="small", help="of their model")
    parser.add_argument("--branches", nargs="*", choices=models.SIZES, default=["usual"], help="model sizes")
    parser.add_argument("--grads", nargs="*", choices=models.SIZES, default=["usual"], help="model sizes")
    parser.add_argument("--weights", nargs="*", choices=models.SIZES, default=["usual"], help="model sizes")
    parser.add_argument("--precision", nargs="*", choices=models.SIZES, default=["small"], help="model sizes")
    parser.add_argument("--layouts", nargs="*", type=int, default=[16, 64], help="counts of layers")
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")

    device, hardware = _join()
    _say(
        f"{dist.get_world_size()} ranks on {hardware}, "
        f"torch {torch.__version__}, DeepSpeed {deepspeed.__version__}"
    )
    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(models.VOCABULARY, (1, args.tokens + 1), device=device)
    for size in args.sizes:
        with torch.device("meta"):
            count = sum(param.numel() for param in models.GPT(size).parameters())
        _say(f"\n{count / 1e6:.0f}M parameters")
        names = args.configurations or CONFIGURATIONS[size]
        _table(update.HEADER, (row for name in names for row in update.rows(size, name, tokens, args.rounds)))
    if args.tensors:
        _table(growth.HEADER, growth.rows(args.tensors, args.rounds))
    for size in args.branches:
        _table(branches.HEADER, branches.rows(size, tokens, args.rounds))
    for size in args.grads:
        count, width = _small_tensors(size)
        _table(dot_grads.IDLE_HEADER, dot_grads.idle_rows(size, tokens, count, args.rounds))
        _table(dot_grads.USE_HEADER, dot_grads.use_rows([count // 10, count], width, args.rounds))
        _table(whole_grads.HEADER, whole_grads.rows(size, tokens, args.rounds))
    for size in args.weights:
        count, width = _small_tensors(size)
        _table(weights.IDLE_HEADER, weights.idle_rows(size, tokens, count, args.rounds))
        _table(weights.USE_HEADER, weights.use_rows([count // 10, count], width, args.rounds))
    for size in args.precision:
        _table(precision.HEADER, precision.rows(size, tokens, args.rounds))
    if args.layouts:
        _table(layouts.HEADER, layouts.rows(args.layouts, args.rounds))
    if args.optimizers:
        _table(optimizers.HEADER, optimizers.rows(args.optimizers, args.optimizer_size, tokens, args.rounds))
    if not args.no_features:
        shrink = 8 if args.sizes == ["tiny"] else 1
        norms = (features.per_parameter_norms(256 // shrink, stage, args.rounds) for stage in (2, 3))
        _table(features.HEADER, itertools.chain(features.generator_pass(1024 // shrink, args.rounds), *norms))
        _table(loading.HEADER, loading.rows(1024 // shrink))
    dist.destroy_process_group()


def _small_tensors(size: str) -> tuple[int, int]:
    """Their count and their width."""
    return (30, 64) if size == "tiny" else (300, 512)


def _join() -> tuple[torch.device, str]:
    accelerator, rank = deepspeed.get_accelerator(), int(os.environ["LOCAL_RANK"])
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would print into the tables.
    if accelerator.device_name() == "cpu":
        lifetime.prepare_cpu()
        torch.set_num_threads(1)
        if hasattr(os, "sched_setaffinity"):
            # Otherwise gloo's threads preempt each other, and every collective costs a time slice.
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, {cores[rank % len(cores)]})
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        hardware = f"one core each of {cpuinfo.get_cpu_info()['brand_raw']}"
    else:
        if accelerator.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
            lifetime.share_devices()
        accelerator.set_device(rank)
        hardware = f"{accelerator.device_count()} x {torch.get_device_module().get_device_name()}"
    deepspeed.init_distributed()
    hardware += f", over {dist.get_backend()}"
    gc.freeze()  # Switching the layer on looks through all objects for engines.
    return torch.device(accelerator.current_device_name()), hardware


def _table(header: list[str], rows: Iterable[list[str]]) -> None:
    _say("")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        _say(f"| {' | '.join(row)} |")


def _say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


main()
