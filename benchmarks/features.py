"""What `inputs=` and `grad_norms()` save."""

from collections.abc import Iterator

import torch
from deepspeed.utils import safe_get_full_grad

from benchmarks import measure, models
from benchmarks.measure import Contender

HEADER = ["Work", "Contender", "ms", "Ratio", "Collectives", "MB in them"]


def generator_pass(width: int, rounds: int) -> Iterator[list[str]]:
    """Forward and backward of a generator through a discriminator eight times its size, on ZeRO-2."""
    generator, discriminator = (
        models.engine_for(models.mlp(width, depth), 2, "fp32", 1.0) for depth in (2, 16)
    )
    noise = torch.randn(64, width, device=generator.device)

    def leaking() -> None:
        generator.backward(discriminator(generator(noise)).mean())

    def with_inputs() -> None:
        generator.backward(discriminator(generator(noise)).mean(), inputs=generator)

    def frozen() -> None:
        discriminator.requires_grad_(False)
        # Past the engine, whose hooks fail in stock when nothing in it gets a gradient.
        generator.backward(discriminator.module(generator(noise)).mean())
        discriminator.requires_grad_(True)

    def start() -> None:
        generator.start_phases()

    def step_generator() -> None:
        generator.step()

    def step_both() -> None:
        generator.step()
        discriminator.step()

    contenders = [
        Contender("stock", measure.nothing, leaking, step_both),
        Contender("`inputs=`", measure.nothing, with_inputs, step_generator, layer=True, start=start),
        Contender("stock, frozen by `requires_grad`", measure.nothing, frozen, step_generator),
    ]
    yield from _rows("Generator pass", contenders, rounds)
    generator.destroy()
    discriminator.destroy()


def per_parameter_norms(width: int, stage: int, rounds: int) -> Iterator[list[str]]:
    engine = models.engine_for(models.mlp(width, 150), stage, "bf16", 1.0)
    x = torch.randn(4, width, device=engine.device, dtype=torch.bfloat16)

    def backward() -> None:
        engine.backward(engine(x).float().mean())

    def one_by_one() -> object:
        return {name: safe_get_full_grad(param).norm() for name, param in engine.module.named_parameters()}

    def at_once() -> object:
        return engine.grad_norms()

    def step() -> None:
        engine.step()

    contenders = [
        Contender("a loop of `safe_get_full_grad`", backward, one_by_one, step),
        Contender("`grad_norms()`", backward, at_once, step, layer=True),
    ]
    yield from _rows(f"Norms of 300 tensors, ZeRO-{stage}", contenders, rounds)
    engine.destroy()


def _rows(work: str, contenders: list[Contender], rounds: int) -> Iterator[list[str]]:
    measure.take_turns(contenders, rounds)
    stock = contenders[0]
    for contender in contenders:
        measure.profile_once(contender)
        yield [
            work if contender is stock else "",
            contender.name,
            measure.milliseconds(contender.work_times),
            measure.ratio(contender.work_times, stock.work_times),
            str(contender.collectives),
            f"{contender.collective_bytes / 1e6:.1f}",
        ]
