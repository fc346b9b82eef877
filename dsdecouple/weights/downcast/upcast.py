"""`Upcast`: a partitioned 16-bit weight in fp32, converted only as far as an operation needs it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsdecouple.weights.aliases import Alias
from dsdecouple.weights.sharded import Sharded
from dsdecouple.weights.stamps import Fact

OnEdit = Callable[[int, Tensor, Tensor], None]
"""Gets the first element's place, the values before an edit, and its result before the rounding."""


class Upcast(Sharded):
    """Another `Sharded` in a wider dtype. Its aliases take no gather where that one's take none."""

    def __init__(self, source: Sharded, dtype: torch.dtype, on_edit: OnEdit | None = None) -> None:
        super().__init__(source.key, source.group, source.readers)
        self.shape, self.dtype, self.device, self.name = source.shape, dtype, source.device, source.name
        self.is_torn, self._source, self._on_edit = source.is_torn, source, on_edit

    def padded(self) -> Tensor:
        return self._source.padded().to(self.dtype)

    def keep(self, padded: Tensor) -> None:
        self._note(padded[: len(self.span)])
        self._source.padded().copy_(padded)

    def read(self) -> Tensor:
        return self._source.read().to(self.dtype)

    def write(self, whole: Tensor, *, is_agreed: bool = False) -> None:
        self._note(whole.reshape(-1)[self.span.start : self.span.stop])
        self._source.write(whole, is_agreed=is_agreed)

    def _note(self, exact: Tensor) -> None:
        if self._on_edit is not None:
            self._on_edit(self.span.start, self._source.padded()[: len(exact)], exact)

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def span(self) -> range:
        return self._source.span

    @property
    def revision(self) -> object:
        return self._source.revision

    @property
    def is_in_setup(self) -> bool:
        return self._source.is_in_setup

    def require_current(self) -> None:
        self._source.require_current()

    def before_write(self) -> None:
        self._source.before_write()

    def facts(self) -> list[Fact]:
        return self._source.facts()

    def note_written(self, facts: Sequence[Fact], *, overwrites: bool, replaces_last: bool = False) -> None:
        self._source.note_written(facts, overwrites=overwrites, replaces_last=replaces_last)


def upcast_alias(alias: Alias, dtype: torch.dtype, on_edit: OnEdit | None = None) -> Tensor:
    """The same view in a wider dtype. It shares the version, by which autograd notices a later edit."""
    whole = Alias.of(Upcast(alias.source, dtype, on_edit), Tensor.detach(alias))
    return whole.as_strided(alias.shape, alias.stride(), alias.start)


class UpcastAlias(torch.autograd.Function):
    """`upcast_alias()` with a gradient."""

    @staticmethod
    def forward(_context: Any, alias: Alias, dtype: torch.dtype) -> Tensor:
        return upcast_alias(alias, dtype)

    @staticmethod
    def backward(_context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
