"""The update of a torch optimizer that has no wrapper around it, as on ZeRO-0 in fp32."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from dsdecouple.backend.store import Store
from dsdecouple.overrides import Stock
from dsdecouple.shards import Master, rebase_all


class Unwrapped:
    """Stands in for a `View` in an update: one call of the optimizer's own `step` takes all parameters."""

    batch_size = sys.maxsize

    def __init__(self, store: Store, step: Stock) -> None:
        self._store, self._step = store, step

    def stepping(self) -> AbstractContextManager[None]:
        return nullcontext()

    def step(self, _batch: Sequence[Master]) -> None:
        rebase_all(self._store.gradients.aligned().values())
        self._step()
