"""Decides an optimizer's kind: which tensors its step needs. Importing this does not import DeepSpeed."""

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from dsdecouple.errors import PhaseOrderError
from dsdecouple.optimizers.groups import Groups, nested
from dsdecouple.optimizers.hooks import has_foreign_wrapper
from dsdecouple.optimizers.probe import Probe, ProbeError, probes_for

# Attributes of an optimizer.
_DECLARED = "_dsdecouple_declared_kind"
_NEEDS_CLOSURE = "_dsdecouple_needs_closure"
CHOSEN = "_dsdecouple_kind"
SKIPS_DUMMY_STEP = "_dsdecouple_takes_no_dummy_step"


class Kind(Enum):
    """What an optimizer's step needs: flat shards, whole tensors one at a time, or all tensors at once.

    Each is right for the optimizers of those before it too.
    """

    ELEMENTWISE = "elementwise"
    PER_TENSOR = "per_tensor"
    GLOBAL = "global"

    @property
    def rank(self) -> int:
        return list(Kind).index(self)


class Source(Enum):
    """How an optimizer's kind was found."""

    KNOWN, DECLARED, PROBED = range(3)


class Choice(NamedTuple):
    """An optimizer's kind, with how and why it was chosen."""

    kind: Kind
    source: Source
    reason: str
    """Why it has this kind, in words that complete "because ..."."""


# By exact type, because a subclass may do anything.
_KNOWN = {
    f"{package}.{name}": kind
    for package, names, kind in [
        ("torch", "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD", Kind.ELEMENTWISE),
        ("deepspeed", "DeepSpeedCPUAdagrad DeepSpeedCPUAdam DeepSpeedCPULion", Kind.ELEMENTWISE),
        ("deepspeed", "FusedAdam FusedLion", Kind.ELEMENTWISE),
        ("torch", "Adafactor Muon", Kind.PER_TENSOR),
    ]
    for name in names.split()
}


def declare(optimizer: object, kind: object) -> None:
    is_class = isinstance(optimizer, type) and issubclass(optimizer, Optimizer)
    if not is_class and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer or its class, not {type(optimizer).__name__}.")
    names = [each.value for each in Kind]
    if kind not in names:
        raise ValueError(f"kind must be one of {', '.join(map(repr, names))}, not {kind!r}.")
    for each in [] if is_class else nested(optimizer):
        if CHOSEN in vars(each) and vars(each)[CHOSEN].kind.value != kind:
            raise PhaseOrderError(
                f"This optimizer's state is already laid out as {vars(each)[CHOSEN].kind.value!r}. Call "
                "set_optimizer_kind() before deepspeed.initialize(), prepare() or fit()."
            )
    setattr(optimizer, _DECLARED, Kind(kind))


def known_kind(cls: type) -> Kind | None:
    return _KNOWN.get(f"{cls.__module__.partition('.')[0]}.{cls.__name__}")


def declared_or_known(optimizer: Any) -> Choice | None:
    """The declared or known kind, or None if it has to be probed."""
    if CHOSEN in vars(optimizer):
        chosen: Choice = vars(optimizer)[CHOSEN]
        return chosen
    if declared := vars(optimizer).get(_DECLARED) or vars(type(optimizer)).get(_DECLARED):
        return Choice(declared, Source.DECLARED, "set_optimizer_kind() says so")
    kind = known_kind(type(optimizer))
    if kind is not Kind.ELEMENTWISE and has_foreign_wrapper(optimizer):
        return Choice(Kind.GLOBAL, Source.KNOWN, "other code has wrapped its step()")
    return kind and Choice(kind, Source.KNOWN, "its class is known")


def probed(groups: Groups, trained: list[Tensor], device: torch.device, of_ranks: torch.device) -> Choice:
    """Find an optimizer's kind by trial steps.

    All ranks call this. The trial runs on `device`, and the ranks agree through `of_ranks`.
    """
    probes = probes_for(groups, trained, device)

    failure_of = partial(_failure_of, probes)
    kind = Kind.GLOBAL
    if (reason := failure_of(Probe.run_whole)) is None:
        if (reason := failure_of(Probe.check_elementwise)) is None:
            kind, reason = Kind.ELEMENTWISE, "trial steps on flat shards gave the same result"
        elif (further := failure_of(Probe.check_per_tensor)) is None:
            kind = Kind.PER_TENSOR
        else:
            reason = further
    highest = torch.tensor(kind.rank, device=of_ranks)
    if dist.is_initialized():
        dist.all_reduce(highest, op=dist.ReduceOp.MAX)
    agreed = list(Kind)[int(highest)]
    return Choice(agreed, Source.PROBED, reason if agreed is kind else "another rank's trial says so")


def fails_on(device: torch.device, groups: Groups, trained: list[Tensor]) -> str | None:
    """Why the optimizer cannot step on this device, or None if it can."""
    return _failure_of(probes_for(groups, trained, device)[:1], Probe.check_steps)


def state_keys(groups: Groups, trained: list[Tensor], device: torch.device) -> set[str]:
    """What the optimizer keeps for a parameter, as far as a trial shows."""
    probe = probes_for(groups, trained, device)[0]
    _failure_of([probe], Probe.check_steps)
    return probe.state_keys


def _failure_of(probes: list[Probe], check: Callable[[Probe], None]) -> str | None:
    try:
        for probe in probes:
            with probe.isolated():
                check(probe)
    except ProbeError as error:
        return str(error)
    except Exception as error:
        return f"a trial step raised {type(error).__name__}: {str(error).strip()[:200]}"
    return None


def needs_closure(optimizer: Any, groups: Callable[[], Groups], trained: list[Tensor]) -> bool:
    if _NEEDS_CLOSURE not in vars(optimizer):
        is_known = known_kind(type(optimizer)) is not None
        probe = None if is_known else probes_for(groups(), trained, trained[0].device)[0]
        vars(optimizer)[_NEEDS_CLOSURE] = probe is not None and probe.needs_closure()
    return bool(vars(optimizer)[_NEEDS_CLOSURE])
