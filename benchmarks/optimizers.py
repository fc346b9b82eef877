"""The update with an optimizer of each kind, against DDP, where every rank does all of it."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

import dsdecouple
from benchmarks import measure, models
from benchmarks.measure import Contender

HEADER = ["Optimizer", "Contender", "Update, ms", "Update", "State, MB", "Peak memory, MB", "Collectives"]


def _muon(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Muon([param for param in model.parameters() if param.requires_grad], lr=1e-4)


def _adamw_as(kind: str) -> Callable[[nn.Module], torch.optim.Optimizer]:
    def make(model: nn.Module) -> torch.optim.Optimizer:
        optimizer = models.adamw([param for param in model.parameters() if param.requires_grad])
        dsdecouple.set_optimizer_kind(optimizer, kind)
        return optimizer

    return make


_OPTIMIZERS = {
    "muon": _muon,
    **{f"adamw-{kind}": _adamw_as(kind) for kind in ("elementwise", "per_tensor", "global")},
}
NAMES = list(_OPTIMIZERS)


def rows(names: Sequence[str], size: str, tokens: Tensor, rounds: int) -> Iterator[list[str]]:
    """Only the matrices in the GPT's blocks are trained, as Muon demands."""
    for name in names:
        contenders = [_contender(size, tokens, _OPTIMIZERS[name], stage) for stage in (None, 2, 3)]
        measure.take_turns([contender for contender, _, _ in contenders], rounds, warm_up=1)
        ddp = contenders[0][0]
        for contender, model, optimizer in contenders:
            measure.profile_once(contender)
            state = sum(leaf.nbytes for leaf in tree_leaves(list(optimizer.state.values())) if leaf.dim())
            largest = torch.tensor(state, device=tokens.device)
            dist.all_reduce(largest, op=dist.ReduceOp.MAX)
            yield [
                name * (contender is ddp),
                contender.name,
                measure.milliseconds(contender.work_times),
                measure.ratio(contender.work_times, ddp.work_times),
                *(f"{size / 1e6:.1f}" for size in (int(largest), contender.peak_bytes)),
                str(contender.collectives),
            ]
            if contender is not ddp:
                model.destroy()
        del contenders, ddp, contender, model, optimizer


def _contender(
    size: str, tokens: Tensor, make: Callable[[nn.Module], torch.optim.Optimizer], stage: int | None
) -> tuple[Contender, nn.Module, torch.optim.Optimizer]:
    dsdecouple.enable("engine")
    held_before = measure.tensor_bytes()
    torch.manual_seed(0)
    module = models.GPT(size).to(tokens.device).requires_grad_(False)
    for param in module.blocks.parameters():
        param.requires_grad = param.dim() == 2
    optimizer = make(module)
    if stage is None:
        model = DistributedDataParallel(module)
        backward, step = (lambda: model(tokens).backward()), optimizer.step
    else:
        model = models.engine_for(module, stage, "fp32", 0.0, optimizer=optimizer)
        model.start_phases()
        backward, step = (lambda: model.backward(model(tokens))), model.optimizer_step

    def update() -> None:
        step()
        optimizer.zero_grad()

    contender = Contender("DDP" if stage is None else f"ZeRO-{stage}", backward, update, layer=None)
    backward()
    update()
    contender.resident_bytes = measure.tensor_bytes() - held_before
    return contender, model, optimizer
