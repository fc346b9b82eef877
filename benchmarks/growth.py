"""How the cost grows with the number of small tensors, as LoRA and experts have them."""

from collections.abc import Iterator, Sequence

import torch

from benchmarks import measure, models
from benchmarks.measure import Contender

HEADER = ["Configuration", "Tensors", "Work", "Stock, ms", "Phases, ms", "Phases"]
CONFIGURATIONS = [(0, "fp32"), (0, "bf16"), (2, "bf16"), (3, "bf16")]
WIDTH = 512
MAX_NORM = 1e-3  # Below every norm in the run.


def rows(counts: Sequence[int], rounds: int) -> Iterator[list[str]]:
    for stage, precision in CONFIGURATIONS:
        for count in counts:
            # ZeRO-3's forward and backward take seconds with thousands of tensors.
            own_rounds = max(rounds * min(counts) // count, 3) if stage == 3 else rounds
            for work, (stock, ours) in _timed(stage, precision, count, own_rounds).items():
                times = [measure.milliseconds(each) for each in (stock, ours)]
                yield [f"z{stage}-{precision}", str(count), work, *times, measure.ratio(ours, stock)]


def _timed(stage: int, precision: str, count: int, rounds: int) -> dict[str, list[list[float]]]:
    """Stock's times and the layer's, for each kind of work."""
    torch.manual_seed(0)
    engine = models.engine_for(models.adapters(count, WIDTH), stage, precision, MAX_NORM, accumulation=2)
    x = torch.randn(4, WIDTH, device=engine.device, dtype=models.PRECISIONS[precision])

    def backward() -> None:
        engine.backward(engine(x).float().square().mean())

    def step() -> None:
        engine.step()

    def start() -> None:
        engine.start_phases()

    def phases() -> None:
        if engine.accumulation_boundary():
            engine.clip_grad_norm_(MAX_NORM)
            engine.optimizer_step()
            engine.zero_grad()

    def up_to_the_update(end: measure.Work) -> measure.Work:
        return lambda: (backward(), end(), backward())

    updates = [
        Contender("stock", up_to_the_update(step), step),
        Contender("phases", up_to_the_update(phases), phases, layer=True, start=start),
    ]
    measure.take_turns(updates, rounds, warm_up=1)
    times = {
        "Update": [each.work_times for each in updates],
        "Two micro-batches": [each.before_times for each in updates],
    }

    def by_torch() -> None:
        for param in engine.module.parameters():
            torch.nn.utils.clip_grad_norm_(param, MAX_NORM / count)

    def by_engine() -> None:
        for param in engine.module.parameters():
            engine.clip_grad_norm_(MAX_NORM / count, params=param)

    if (stage, precision) == (0, "fp32"):  # Only here has stock a `.grad` to clip.
        loops = [
            Contender("torch", up_to_the_update(step), by_torch, step),
            Contender("engine", up_to_the_update(phases), by_engine, phases, layer=True, start=start),
        ]
        measure.take_turns(loops, max(rounds // 5, 2), warm_up=0)
        times["A clip of each tensor"] = [each.work_times for each in loops]
    engine.destroy()
    return times
