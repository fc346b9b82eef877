"""The `lockstep` opt-in: ZeRO-3's ranks compare each step before they take it, and raise where they part."""

import zlib
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dsdecouple import rendezvous
from dsdecouple.activation.patches import Patch, method
from dsdecouple.backend import patch_points as points
from dsdecouple.backend.partitioning import ds_ids_of, gathered_by_lookup, params_in_bucket
from dsdecouple.backprop import autograd
from dsdecouple.errors import RankMismatchError
from dsdecouple.overrides import Stock
from dsdecouple.state import registry

_PATIENCE = timedelta(minutes=5)  # Less than NCCL's, whose watchdog would end the job without a name.
_PURPOSE = rendezvous.Purpose("a step of ZeRO-3")
_REDUCES, _BY_NAME = "reduces gradients", "gathers a weight of another module"
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)  # They have no forward.


class _Step(NamedTuple):
    action: str
    inside: list[str] | None = None
    """The modules whose forward has decided on it, outermost first."""
    params: dict[str, list[str]] | None = None
    """The parameters that it gathers or reduces, and the modules that hold each."""
    numbers: tuple[int, ...] = ()
    """ZeRO-3's ids of the parameters that it gathers. They tell two models of one architecture apart."""


_paths: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()


def _start(stock: Stock, _coordinator: object) -> None:
    _compare(_Step("starts a forward"))
    stock()


def _enter(stock: Stock, _coordinator: object, module: nn.Module) -> None:
    path, when = _path_of(module), "" if autograd.current_task() == -1 else " in the backward"
    _compare(_Step(f"gathers {path[-1]}{when}", path[:-1], numbers=ds_ids_of(module)))
    stock(module)


def _look_up(stock: Stock, parameters: Any, name: str) -> Any:
    if (param := gathered_by_lookup(parameters, name)) is not None:
        _compare(_Step(_BY_NAME, params=_holders_of([param])))
    return stock(name)


def _leave(stock: Stock, _coordinator: object, module: nn.Module, forward: bool = False) -> None:
    if forward:
        path = _path_of(module)
        _compare(_Step(f"returns from {path[-1]}", path))
    stock(module, forward)


def _reduce(stock: Stock, optimizer: Any, dtype: torch.dtype) -> None:
    _compare(_Step(_REDUCES, params=_holders_of(params_in_bucket(optimizer, dtype))))
    stock(dtype)


def _gather_by_hand(stock: Stock, block: Any) -> None:
    if block.enabled:
        _compare(_Step("enters GatheredParameters", params=_holders_of(block.params)))
    stock()


def _compare(step: _Step) -> None:
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    channel = rendezvous.side_channel("lockstep")  # Its meetings must never be taken for the usual ones.
    checksum = zlib.crc32(repr((step.action, sorted(step.params or ()), step.numbers)).encode())
    try:
        checksums = channel.wait(_PURPOSE, checksum, _PATIENCE)
    except RuntimeError as error:
        raise RankMismatchError(
            f"Rank {dist.get_rank()} {step.action}, and some rank has not followed within {_PATIENCE}, or "
            "has ended. On ZeRO-3, every rank has to make each forward, backward and gather."
        ) from error
    if len(checksums) > 1:
        by_rank = dict(channel.wait(_PURPOSE, [dist.get_rank(), step], _PATIENCE))
        raise RankMismatchError(_explain([_Step(*by_rank[rank]) for rank in range(len(by_rank))]))


def _explain(steps: list[_Step]) -> str:
    first = steps[0]
    others = (
        at for at, step in enumerate(steps) if (step.action, step.params) != (first.action, first.params)
    )
    if (rank := next(others, None)) is None:
        return (
            f"On ZeRO-3, every rank {first.action}, but not of the same model. Every rank has to make the "
            "forwards of all engines, in one order."
        )
    actions, paths = [], []
    for step, other in ((first, steps[rank]), (steps[rank], first)):
        own = {name: path for name, path in (step.params or {}).items() if name not in (other.params or {})}
        names = ", ".join(sorted(own)[:3])
        actions.append(f"{step.action} ({names})" if names else step.action)
        paths += [*own.values(), *([] if step.inside is None else [step.inside])]
    found = (
        f"On ZeRO-3, the ranks have taken different paths: rank 0 {actions[0]}, but rank {rank} {actions[1]}."
    )
    is_in_model = all(step.inside or step.action in (_REDUCES, _BY_NAME) for step in (first, steps[rank]))
    parents = [names[0] for names in zip(*paths, strict=False) if is_in_model and len(set(names)) == 1]
    if not parents:
        return (
            f"{found} Every rank has to make the same forwards, backwards and gathers. With generate(), pass "
            "synced_gpus=True."
        )
    return (
        f"{found} Mark {parents[-1]} as a leaf, with deepspeed.utils.set_z3_leaf_modules() before the engine "
        "is made, or use ZeRO-2."
    )


def _path_of(module: nn.Module) -> list[str]:
    """The names of the modules that lead to this one and have a forward, and its own."""
    if module not in _paths:
        # An engine around a skeleton has no forward, and one around a part of a model has shorter names.
        for controller in registry.controllers():
            _name_modules(controller.engine.module)
    return _paths.setdefault(module, [type(module).__name__])


def _name_modules(root: nn.Module) -> None:
    paths: dict[str, list[str]] = {}
    for name, module in root.named_modules(remove_duplicate=False):
        outer = paths[name.rpartition(".")[0]] if name else []
        own = f"{name or 'the whole model'} ({type(module).__name__})"
        paths[name] = outer if isinstance(module, _CONTAINERS) else [*outer, own]
        _paths.setdefault(module, paths[name] or [own])


def _holders_of(params: Iterable[Tensor]) -> dict[str, list[str]]:
    holders = {}
    for param in params:
        engines = (each.engine for each in registry.controllers() if param in each.engine.param_names)
        if (engine := next(engines, None)) is not None:
            name = engine.param_names[param]
            holders[name] = _path_of(engine.module.get_submodule(name.rpartition(".")[0]))
    return holders


PATCHES: list[Patch] = [
    method(*points.ZERO3_START, _start),
    method(*points.ZERO3_ENTER, _enter),
    method(*points.ZERO3_LOOK_UP, _look_up),
    method(*points.ZERO3_LEAVE, _leave),
    method(*points.ZERO3_REDUCE, _reduce),
    method(*points.ENTER_GATHERED[0], _gather_by_hand),
]
