"""A language model with a vision tower that only some batches go through."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks import measure, models
from benchmarks.measure import Contender

HEADER = ["Images", "Stage", "Contender", "ms", "Iteration", "Forward and backward", "Peak memory"]
MAX_NORM = 0.1
PATCHES = 16


class WithTower(models.GPT):
    def __init__(self, size: str) -> None:
        super().__init__(size)
        self.width, depth = models.SIZES[size]
        self.tower = nn.Sequential(*(models.Block(self.width) for _ in range(depth)))

    def forward(self, tokens: Tensor, image: Tensor | None = None, weight: float = 1.0) -> Tensor:
        x = self.embedding(tokens[:, :-1])
        if image is not None:
            x = x + weight * self.tower(image).mean(1, keepdim=True)
        return self.loss(x, tokens)


def rows(size: str, tokens: Tensor, rounds: int) -> Iterator[list[str]]:
    for images, has_image in {"every rank": True, "one rank": dist.get_rank() == 0, "none": False}.items():
        for stage in (0, 2):
            for row in _compared(size, stage, tokens, rounds, has_image):
                yield [images, str(stage), *row]


def _compared(size: str, stage: int, tokens: Tensor, rounds: int, has_image: bool) -> Iterator[list[str]]:
    image = torch.randn(1, PATCHES, models.SIZES[size][0], device=tokens.device)
    real = (tokens, image if has_image else None)
    with_dummy = (tokens, image, float(has_image))

    def build(make: object, *arguments: object) -> Contender:
        held_before = measure.tensor_bytes()
        torch.manual_seed(0)
        contender = make(WithTower(size).to(tokens.device), *arguments)
        measure.count_resident([contender], held_before)
        return contender

    engines = []

    def on_deepspeed(model: nn.Module, name: str, batch: tuple[object, ...], layer: bool) -> Contender:
        engine = models.engine_for(model, stage, "fp32", MAX_NORM)
        engines.append(engine)
        return Contender(
            name,
            lambda: engine.backward(engine(*batch)),
            lambda: engine.step(),  # noqa: PLW0108 (the layer replaces the method)
            layer=layer,
            start=lambda: engine.start_phases(),  # noqa: PLW0108
        )

    def on_ddp(model: nn.Module) -> Contender:
        ddp = DistributedDataParallel(model, find_unused_parameters=True)
        return Contender("DDP", lambda: ddp(*real).backward(), models.torch_update(ddp, MAX_NORM))

    contenders = [
        build(on_deepspeed, "stock, with a dummy image", with_dummy, False),
        build(on_deepspeed, "phases", real, True),
        *([build(on_ddp)] if stage == 0 else []),
    ]
    measure.take_turns(contenders, rounds, warm_up=1)
    stock = contenders[0]
    for each in contenders:
        measure.profile_once(each)
        yield [
            each.name,
            measure.milliseconds(each.iteration_times),
            measure.ratio(each.iteration_times, stock.iteration_times),
            measure.ratio(each.before_times, stock.before_times),
            f"{each.peak_bytes / stock.peak_bytes:.2f}",
        ]
    for engine in engines:
        engine.destroy()
