"""What it costs to lay an engine out again: for parameters that are unfrozen, and for other ranks."""

import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import dsdecouple
from benchmarks import loading, models
from dsdecouple.backend import lifetime

HEADER = ["Work", "Stage", "Model, MB", "ms", "In iterations", "Peak, MB", "An iteration's peak, MB"]
WIDTH, STAGES = 1024, (2, 3)


def rows(depths: Sequence[int], rounds: int) -> Iterator[list[str]]:
    """For fp32 models with AdamW, of which a quarter is frozen at first."""
    dsdecouple.enable("engine")
    with loading.shared_folder() as folder:
        _save_on_one_rank(folder, depths)
        for stage in STAGES:
            for name, work in (("Unfreezing", _unfreeze), ("A resume from one rank", _resume)):
                for depth in depths:
                    case = work, stage, depth, folder / f"{stage}-{depth}"
                    times = [_run(_seconds, *case) for _ in range(max(rounds // 3, 1))]
                    with loading.watching_host() as peak_of:
                        peaks = _run(peak_of, *case)
                    yield [
                        *(name, str(stage), f"{4 * depth * WIDTH**2 / 1e6:.0f}"),
                        f"{1000 * statistics.median(own for own, _ in times):.0f}",
                        f"{statistics.median(own / iteration for own, iteration in times):.1f}",
                        *(f"{peak / 1e6:.0f}" for peak in peaks),
                    ]


def _run(
    measure: Callable[[Callable[[], object]], float], work: Any, stage: int, depth: int, saved: Path
) -> tuple[float, float]:
    """The measure of the work, and of an iteration after it."""
    engine = _trained_engine(stage, depth)
    own = measure(lambda: work(engine, saved))
    _iterate(engine)
    iteration = measure(lambda: _iterate(engine))
    engine.destroy()
    return own, iteration


def _seconds(work: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


def _unfreeze(engine: Any, _saved: Path) -> None:
    engine.module.requires_grad_(True)
    engine.grad_norm()  # The first call that follows a change.


def _resume(engine: Any, saved: Path) -> None:
    engine.load_checkpoint(saved)


def _trained_engine(stage: int, depth: int) -> Any:
    model = models.mlp(WIDTH, depth)
    model[: len(model) // 4].requires_grad_(False)
    engine = models.engine_for(model, stage, "fp32", 0.0)
    engine.start_phases()
    _iterate(engine)
    return engine


def _iterate(engine: Any) -> None:
    engine.backward(engine(torch.ones(1, WIDTH, device=engine.device)).square().mean())
    engine.step()


def _save_on_one_rank(folder: Path, depths: Sequence[int]) -> None:
    if dist.get_rank() == 0:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        alone = {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "LOCAL_SIZE": "1", "MASTER_PORT": str(port)}
        environment = os.environ | alone | {"TORCHELASTIC_USE_AGENT_STORE": "False"}
        command = [sys.executable, "-m", __name__, str(folder), *map(str, depths)]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL, timeout=900)
    dist.barrier()


def _save(folder: str, *depths: str) -> None:
    if not torch.accelerator.is_available():
        lifetime.prepare_cpu()
    for stage in STAGES:
        for depth in depths:
            _trained_engine(stage, int(depth)).save_checkpoint(Path(folder, f"{stage}-{depth}"))


if __name__ == "__main__":
    _save(*sys.argv[1:])
