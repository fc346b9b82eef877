"""The update, alone and within an iteration of a GPT-style model."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks import measure, models
from benchmarks.measure import Contender
from dsdecouple.devices.cpu import broadcast_partitions

MAX_NORM = 0.1  # Below every norm in the run, so that each update clips.
HEADER = [
    "Configuration",
    "Contender",
    "Update, ms",
    "Update",
    "Iteration",
    "Peak memory",
    "Collectives",
    "MB in them",
]


def rows(size: str, configuration: str, tokens: Tensor, rounds: int) -> Iterator[list[str]]:
    """`configuration` is such as "z2-bf16", "z3-bf16-offload-cpuadam" or "z3-bf16-frozen"."""
    stage_name, precision, *options = configuration.split("-")
    stage = int(stage_name[1])
    offload = (
        {"offload_optimizer": {"device": "cpu", "pin_memory": not tokens.is_cpu}}
        if "offload" in options
        else {}
    )
    held_before = measure.tensor_bytes()
    torch.manual_seed(0)
    model = models.GPT(size)
    if "frozen" in options:  # Its norms and biases, as under LoRA. ZeRO-3 keeps those gathered.
        for param in model.parameters():
            param.requires_grad_(param.dim() > 1)
    optimizer = DeepSpeedCPUAdam(model.parameters(), lr=1e-5) if "cpuadam" in options else None
    engine = models.engine_for(model, stage, precision, MAX_NORM, optimizer=optimizer, **offload)

    def backward() -> None:
        engine.backward(engine(_redrawn(tokens)))

    def phases() -> None:
        engine.accumulation_boundary()
        assert engine.clip_grad_norm_(MAX_NORM) > MAX_NORM
        assert engine.optimizer_step()
        engine.zero_grad()

    def step() -> None:
        engine.step()

    def start() -> None:
        engine.start_phases()

    # One engine for all, so that they work on the same memory. The stock loop has its turns first, since an
    # engine stays driven after its first phase call.
    loops = [Contender("stock", backward, step), Contender("stock loop", backward, step, layer=True)]
    contenders = [
        Contender("stock", backward, step),
        Contender("phases", backward, phases, layer=True, start=start),
    ]
    measure.count_resident([*loops, *contenders], held_before)
    yield from _compared(configuration, loops, rounds)
    baseline = None if options else _BASELINES.get((stage, precision))
    if baseline is not None:
        held_before = measure.tensor_bytes()
        contenders.append(baseline(size, precision, tokens))
        measure.count_resident(contenders[-1:], held_before)
    yield from _compared("", contenders, rounds)
    engine.destroy()


def _compared(label: str, contenders: list[Contender], rounds: int) -> Iterator[list[str]]:
    """A row for each contender, with its ratios to the first."""
    measure.take_turns(contenders, rounds)
    stock = contenders[0]
    for contender in contenders:
        measure.profile_once(contender)
        whole = contender.before is not measure.nothing
        yield [
            label if contender is stock else "",
            contender.name,
            measure.milliseconds(contender.work_times),
            measure.ratio(contender.work_times, stock.work_times),
            measure.ratio(contender.iteration_times, stock.iteration_times) * whole,
            f"{contender.peak_bytes / stock.peak_bytes:.2f}" * whole,
            str(contender.collectives),
            f"{contender.collective_bytes / 1e6:.1f}",
        ]


def _redrawn(tokens: Tensor) -> Tensor:
    """A model would learn one batch by heart, and its norm would fall below the threshold."""
    return tokens.random_(models.VOCABULARY)


def _torch_loop(name: str, model: torch.nn.Module, tokens: Tensor) -> Contender:
    return Contender(name, lambda: model(_redrawn(tokens)).backward(), models.torch_update(model, MAX_NORM))


def _ddp(size: str, _precision: str, tokens: Tensor) -> Contender:
    return _torch_loop("DDP", DistributedDataParallel(models.GPT(size).to(tokens.device)), tokens)


def _fsdp2(size: str, precision: str, tokens: Tensor) -> Contender:
    model = models.GPT(size).to(tokens.device)
    mesh = init_device_mesh(tokens.device.type, (dist.get_world_size(),))
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(models.PRECISIONS[precision]))
    return _torch_loop("FSDP2", model, tokens)


def _floor(size: str, precision: str, tokens: Tensor) -> Contender:
    """The bare optimizer on one rank's shard, and the all-gather that ZeRO-1 and ZeRO-2 need."""
    with torch.device("meta"):
        count = sum(param.numel() for param in models.GPT(size).parameters()) // dist.get_world_size()
    shard = torch.randn(count, device=tokens.device, requires_grad=True)
    shard.grad = torch.randn_like(shard)
    whole = torch.zeros(
        dist.get_world_size() * count, dtype=models.PRECISIONS[precision], device=shard.device
    )
    partitions = whole.chunk(dist.get_world_size())
    optimizer = models.adamw([shard])

    def update() -> None:
        optimizer.step()
        if dist.get_backend() == "gloo":  # The faster way there, which the phases take too.
            broadcast_partitions([partitions], [dist.group.WORLD])
        else:
            dist.all_gather_into_tensor(whole, partitions[dist.get_rank()])

    return Contender("floor", measure.nothing, update)


_BASELINES: dict[tuple[int, str], Callable[[str, str, Tensor], Contender]] = {
    (0, "fp32"): _ddp,
    (2, "fp32"): _floor,
    (2, "bf16"): _floor,
    (3, "fp32"): _fsdp2,
    (3, "bf16"): _fsdp2,
}
