"""What the `grads` opt-in adds to an iteration."""

import logging
from collections.abc import Iterator

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import dsdecouple
from benchmarks import measure, models
from benchmarks.measure import Contender

HEADER = ["Configuration", "Contender", "ms", "Iteration", "Peak memory, MB", "After the backward, MB"]
CONFIGURATIONS = ["z0-fp32", "z2-fp32", "z2-bf16", "z3-fp32", "z3-bf16"]
MAX_NORM = 0.1


def rows(size: str, tokens: Tensor, rounds: int) -> Iterator[list[str]]:
    logging.getLogger("dsdecouple").setLevel(logging.ERROR)  # Each turn would log the price again.
    for name in CONFIGURATIONS:
        for row in _compared(size, name, tokens, rounds):
            yield [name, *row]


def _compared(size: str, name: str, tokens: Tensor, rounds: int) -> Iterator[list[str]]:
    stage, precision = name.split("-")
    at_start = measure.tensor_bytes()
    engine = models.engine_for(models.GPT(size), int(stage[1]), precision, MAX_NORM)

    def start(*opt_ins: str) -> None:
        dsdecouple.disable()
        dsdecouple.enable("engine", *opt_ins)
        engine.start_phases()

    def backward() -> None:
        engine.backward(engine(tokens))

    def step() -> None:
        engine.step()

    contenders = [
        Contender("phases", backward, step, layer=True, start=start),
        Contender("with `grads`", backward, step, layer=True, start=lambda: start("grads")),
    ]
    measure.count_resident(contenders, at_start)
    if name == "z0-fp32":
        at_start = measure.tensor_bytes()
        ddp = DistributedDataParallel(models.GPT(size).to(tokens.device))
        update = models.torch_update(ddp, MAX_NORM)
        contenders.append(Contender("DDP", lambda: ddp(tokens).backward(), update, layer=None))
        measure.count_resident(contenders[-1:], at_start)
    measure.take_turns(contenders, rounds, warm_up=1)
    plain = contenders[0]
    for each in contenders:
        measure.profile_once(each)
        yield [
            each.name,
            measure.milliseconds(each.iteration_times),
            measure.ratio(each.iteration_times, plain.iteration_times),
            f"{each.peak_bytes / 1e6:.0f}",
            f"{measure.held_between(each) / 1e6:.0f}",
        ]
    engine.destroy()
    dsdecouple.disable()
