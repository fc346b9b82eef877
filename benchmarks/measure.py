"""Timing, collectives and memory of contenders that take turns."""

import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from deepspeed import get_accelerator
from torch.profiler import ProfilerActivity, profile, record_function

import dsdecouple
from dsdecouple.backend.params import native_grads, unwatched

WARM_UP = 3  # ZeRO-3 records the order of its modules first, and Adam allocates its moments.
_BYTES = {"c10::BFloat16": 2, "c10::Half": 2, "float": 4, "double": 8, "long int": 8, "unsigned char": 1}

Work = Callable[[], object]


def nothing() -> None:
    return None


@dataclass
class Contender:
    """`before` and `work` make one iteration. `work` is also timed by itself, and `after` not at all."""

    name: str
    before: Work
    work: Work
    after: Work = nothing
    layer: bool | None = False
    """Whether the layer is switched on for its turns. None leaves it as it is."""
    start: Work = nothing
    """Follows each switching on."""
    resident_bytes: int = 0
    work_times: list[float] = field(default_factory=list)
    before_times: list[float] = field(default_factory=list)
    collectives: int = 0
    collective_bytes: int = 0
    peak_bytes: int = 0

    @property
    def iteration_times(self) -> list[float]:
        return [before + work for before, work in zip(self.before_times, self.work_times, strict=True)]


def take_turns(contenders: Sequence[Contender], rounds: int, warm_up: int = WARM_UP) -> None:
    for number in range(-warm_up, rounds):
        # The order rotates, so that no contender always follows the same one.
        shift = number % len(contenders)
        for contender in [*contenders[shift:], *contenders[:shift]]:
            with _turn_of(contender):
                start = _now()
                contender.before()
                middle = _now()
                contender.work()
                end = _now()
            if number >= 0:
                contender.work_times.append(end - middle)
                contender.before_times.append(middle - start)


def profile_once(contender: Contender) -> None:
    """Count the collectives of `work`, and find the most memory that tensors hold in an iteration."""
    accelerator = get_accelerator()
    on_cpu = accelerator.device_name() == "cpu"
    with _turn_of(contender):
        if not on_cpu:
            accelerator.reset_peak_memory_stats()
            at_start = accelerator.memory_allocated()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True, record_shapes=True) as trace:
            contender.before()
            with record_function("work"):
                contender.work()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    [work_starts] = [event.start_ns() for event in events if event.name() == "work"]
    for event in events:
        if event.start_ns() >= work_starts and event.name().startswith(("gloo:", "nccl:")):
            contender.collectives += 1
            for shape, dtype in zip(event.shapes()[:1], event.dtypes(), strict=False):
                contender.collective_bytes += math.prod(shape) * _BYTES.get(dtype, 4)
    if on_cpu:
        changes = (event.nbytes() for event in events if event.name() == "[memory]")
        transient = max(itertools.accumulate(changes), default=0)
    else:
        transient = accelerator.max_memory_allocated() - at_start
    peak = torch.tensor(contender.resident_bytes + transient, device=accelerator.current_device_name())
    dist.all_reduce(peak, op=dist.ReduceOp.MAX)
    contender.peak_bytes = int(peak)


def count_resident(contenders: Sequence[Contender], held_before: int) -> None:
    """What stays between iterations, for contenders that share one model."""
    with _turn_of(contenders[0]):
        contenders[0].before()
        contenders[0].work()
    held = tensor_bytes() - held_before
    for contender in contenders:
        contender.resident_bytes = held


def held_between(contender: Contender) -> int:
    """What tensors hold after `before`, and ahead of `work`."""
    with _turn_of(contender):
        at_rest = tensor_bytes()
        contender.before()
        added = tensor_bytes() - at_rest
        contender.work()
    return contender.resident_bytes + added


def tensor_bytes() -> int:
    """What all live tensors on the device hold."""
    gc.collect()
    accelerator = get_accelerator()
    if accelerator.device_name() != "cpu":
        return accelerator.memory_allocated()
    with unwatched(), native_grads:
        kinds = ((found, type(found)) for found in gc.get_objects())
        tensors = [found for found, kind in kinds if issubclass(kind, torch.Tensor) and _is_plain(kind)]
        tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
        storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _is_plain(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def milliseconds(times: Sequence[float]) -> str:
    median = statistics.median(times) * 1000
    return f"{median:.{2 if median < 1 else 1 if median < 20 else 0}f}"


def ratio(times: Sequence[float], stock_times: Sequence[float]) -> str:
    """The median over rounds of the ratio within a round, and its quartiles. A baseline's own is "1"."""
    if times == stock_times:
        return "1"
    ratios = [mine / stock for mine, stock in zip(times, stock_times, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    digits = 3 if median < 0.2 else 2
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


@contextmanager
def _turn_of(contender: Contender) -> Iterator[None]:
    if contender.layer:
        dsdecouple.enable("engine")
        # Switching it on has made the layer meet the engine anew, which a training run does only once.
        contender.start()
        contender.before()
        contender.work()
        contender.after()
    elif contender.layer is not None:
        dsdecouple.disable()
    gc.collect()
    yield
    contender.after()


def _now() -> float:
    get_accelerator().synchronize()
    dist.barrier()
    return time.perf_counter()
