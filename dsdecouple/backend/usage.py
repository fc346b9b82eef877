"""Which parameters any rank has used in a window. The others have no gradient, as on DDP."""

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import deepspeed.comm as dist
from deepspeed import DeepSpeedEngine
from torch import Tensor

from dsdecouple.backend import experts


@dataclass
class Usage:
    """A rank knows only what it has reached itself. Flags that ride on other collectives tell it the rest."""

    in_doubt: set[int] = field(default_factory=set)
    """A backward may have reached these, and the ranks have yet to compare. The same on every rank."""
    reached: set[int] = field(default_factory=set)
    """By this rank."""
    unused: set[int] = field(default_factory=set)
    """By every rank. Their gradient is zeros that DeepSpeed has made up."""
    is_muted: bool = False
    """What arrives now is zeros that stand for no gradient."""

    def expect(self, indices: set[int], with_gradient: set[int]) -> None:
        new = (indices - with_gradient) | (indices & self.unused)
        self.in_doubt |= new
        self.reached -= new
        self.unused -= new
        self.is_muted = False

    def note(self, index: int, grad: Tensor | None) -> None:
        if grad is not None and not self.is_muted:
            self.reached.add(index)

    def decide(self, indices: Collection[int]) -> None:
        """The loop has given these a gradient, or taken it away."""
        self.in_doubt.difference_update(indices)
        self.unused.difference_update(indices)

    def lacks_any(self, indices: Collection[int]) -> bool:
        """If not, this rank need not wait to hear from the others."""
        return not self.reached.issuperset(indices)

    def hear(self, asked: Collection[int], unused: Iterable[int]) -> None:
        self.unused.update(unused)
        self.in_doubt.difference_update(list(asked))


class FlagLayout:
    """Where each parameter's flag is in a message to all ranks. Each expert of an MoE layer has its own."""

    def __init__(self, engine: DeepSpeedEngine, params: Sequence[Tensor]) -> None:
        self._owners: list[int | None] = []
        self._positions: list[int] = []
        for index, param in enumerate(params):
            group = experts.peers_of(engine, param)
            rank, ranks = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
            self._positions.append(len(self._owners) + rank)
            self._owners += [index if at == rank else None for at in range(ranks)]
        self.size = len(self._owners)

    def write(self, indices: Container[int | None]) -> Iterator[bool]:
        return map(indices.__contains__, self._owners)

    def unset(self, indices: Iterable[int], flags: Sequence[float]) -> list[int]:
        return [index for index in indices if not flags[self._positions[index]]]
