"""Which parameters any rank has used in a window. The others have no gradient, as on DDP."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import deepspeed.comm as dist
from deepspeed import DeepSpeedEngine
from torch import Tensor

from dsdecouple.backend import parallelism


@dataclass
class Usage:
    """What this rank knows: its own backwards, and the others' flags, which ride on other collectives."""

    in_doubt: set[int] = field(default_factory=set)
    """A backward may have reached these, and the ranks have yet to compare. The same on every rank."""
    reached: set[int] = field(default_factory=set)
    """This rank has a gradient of these."""
    unused: set[int] = field(default_factory=set)
    """No rank has one of these, so theirs is zeros that DeepSpeed has made up."""
    is_muted: bool = False
    """What arrives now is zeros that stand for no gradient."""


class FlagLayout:
    """Where each parameter's flag is in a message to all ranks. Each part of a split one has its own."""

    def __init__(self, engine: DeepSpeedEngine, params: Sequence[Tensor]) -> None:
        self._owners: list[int | None] = []
        self._positions: list[int] = []
        for index, param in enumerate(params):
            group = parallelism.split_over(engine, param)
            rank, ranks = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
            self._positions.append(len(self._owners) + rank)
            self._owners += [index if at == rank else None for at in range(ranks)]
        self.size = len(self._owners)

    def write(self, indices: Container[int | None]) -> Iterator[bool]:
        """The flags, of which those of these parameters are set."""
        return map(indices.__contains__, self._owners)

    def unset(self, indices: Iterable[int], flags: Sequence[float]) -> list[int]:
        """Those of these parameters whose flag is not set."""
        return [index for index in indices if not flags[self._positions[index]]]
