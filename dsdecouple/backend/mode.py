"""The one value that says how much of an engine's training the layer has taken over."""

from enum import IntEnum, auto


class Mode(IntEnum):
    """The modes, in the order that an engine goes through them. It never goes back."""

    STOCK = auto()
    """The loop has made only DeepSpeed's own calls, and keeps stock's bits."""
    MIXED = auto()
    """A stock loop has used `inputs=`, `keep_gathered()` or the like, so its edits of weights are kept."""
    DRIVEN = auto()
    """There has been a phase call. The result is PyTorch's, and the update is the layer's."""


class EngineMode:
    """One engine's `Mode`, which all its parts read. Only its controller advances it."""

    def __init__(self) -> None:
        self.value = Mode.STOCK

    @property
    def is_driven(self) -> bool:
        return self.value is Mode.DRIVEN

    def advance(self, mode: Mode) -> None:
        self.value = max(self.value, mode)
