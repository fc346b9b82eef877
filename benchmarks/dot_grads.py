"""What a real `.grad` costs: in a loop that never looks at it, and in one that uses every gradient."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import dsdecouple
from benchmarks import measure, models
from benchmarks.measure import Contender
from dsdecouple.backend.params import native_grads
from dsdecouple.gradients import attribute
from dsdecouple.overrides import overridden
from dsdecouple.state import registry

IDLE_HEADER = ["Configuration", "Model", "With `.grad` None, ms", "With `.grad` real"]
USE_HEADER = [
    "Configuration",
    "For each gradient",
    "Tensors",
    "Model, MB",
    "ms",
    "Collectives",
    "Peak memory, MB",
]
USES: dict[str, Callable[[Tensor], object]] = {
    "An elementwise edit": lambda param: param.grad.mul_(0.99),
    "A norm": lambda param: param.grad.norm(),
    "A read": lambda param: param.grad.max(),
    "An assignment": lambda param: setattr(param, "grad", param.grad.flip(0)),
}


def idle_rows(size: str, tokens: Tensor, tensors: int, rounds: int) -> Iterator[list[str]]:
    x = torch.randn(4, 512, device=tokens.device, dtype=torch.bfloat16)
    cases = {
        "The GPT": (lambda: models.GPT(size), lambda engine: engine(tokens)),
        f"{tensors} small tensors": (
            lambda: models.adapters(tensors, 512),
            lambda engine: engine(x).float().square().mean(),
        ),
    }
    for stage, (name, (model, loss_of)) in itertools.product((2, 3), cases.items()):
        none, real = _iterations(model(), stage, loss_of, rounds)
        yield [f"z{stage}-bf16", name, measure.milliseconds(none), measure.ratio(real, none)]


def _iterations(
    model: torch.nn.Module, stage: int, loss_of: Callable[..., Tensor], rounds: int
) -> list[list[float]]:
    dsdecouple.enable("engine")
    engine, stack = models.engine_for(model, stage, "bf16", 1.0), contextlib.ExitStack()
    engine.start_phases()

    def iterate() -> None:
        engine.backward(loss_of(engine))
        engine.step()

    def leave_out() -> None:
        """As if the layer neither answered for `.grad` nor had the ranks compare their calls and edits."""
        attribute.PATCHES.remove()
        stack.callback(attribute.PATCHES.apply)
        stack.enter_context(native_grads)
        stack.enter_context(overridden(registry.controller_of(engine).ledger.agreement, number=0))

    contenders = [
        Contender("None", leave_out, iterate, stack.close, layer=None),
        Contender("real", measure.nothing, iterate, layer=None),
    ]
    measure.take_turns(contenders, rounds)
    engine.destroy()
    return [each.work_times for each in contenders]


def use_rows(counts: Sequence[int], width: int, rounds: int) -> Iterator[list[str]]:
    for stage in (2, 3):
        by_count = [list(_uses(stage, count, width, rounds)) for count in counts]
        yield from itertools.chain.from_iterable(zip(*by_count, strict=True))


def _uses(stage: int, count: int, width: int, rounds: int) -> Iterator[list[str]]:
    dsdecouple.enable("engine")
    engine = models.engine_for(models.mlp(width, count // 2), stage, "fp32", 1.0)
    engine.start_phases()
    engine.backward(engine(torch.randn(4, width, device=engine.device)).square().mean())
    size = sum(param.nbytes for param in engine.parameters())

    def for_each(use: Callable[[Tensor], object]) -> None:
        for param in engine.parameters():
            use(param)

    for name, use in USES.items():
        contender = Contender(name, measure.nothing, lambda use=use: for_each(use), layer=None)
        measure.take_turns([contender], rounds)
        measure.profile_once(contender)
        memory = [f"{each / 1e6:.1f}" for each in (size, contender.peak_bytes)]
        time = measure.milliseconds(contender.work_times)
        yield [f"z{stage}-fp32", name, str(count), memory[0], time, str(contender.collectives), memory[1]]
    engine.destroy()
