"""What an engine remembers of the backward that is running, if torch has started that by itself."""

from enum import Enum, auto

from torch.autograd.graph import Node


class Chore(Enum):
    """What is done once for an engine in such a backward."""

    JOIN = auto()
    REDUCE_AT_THE_END = auto()
    RELEASE_AT_THE_END = auto()


class Tasks:
    """Facts by autograd's number for a run of its engine, which it calls a graph task."""

    def __init__(self) -> None:
        self._done: dict[Chore, int] = {}
        self._dividing: tuple[int, list[Node]] = -1, []

    def has_done(self, chore: Chore, task: int) -> bool:
        return self._done.get(chore) == task

    def claim(self, chore: Chore, task: int) -> bool:
        """Whether this chore is still to do in this task. From now on it counts as done."""
        is_new = not self.has_done(chore, task)
        self._done[chore] = task
        return is_new

    def dividing_nodes(self, task: int) -> list[Node]:
        """The engine's outputs at which DeepSpeed has divided the gradient by the accumulation steps."""
        return self._dividing[1] if self._dividing[0] == task else []

    def note_division(self, task: int, node: Node) -> None:
        self._dividing = task, [*self.dividing_nodes(task), node]

    def forget_divisions(self) -> None:
        self._dividing = -1, []
