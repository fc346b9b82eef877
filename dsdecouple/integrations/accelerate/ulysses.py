"""Has Ulysses's dataloader begin each epoch anew and end it once, and lets the Trainer's resume skip in it.

DeepSpeed's is one iterator, so after a loop that has not exhausted it, the next would begin with its rest.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from dsdecouple.activation.patches import method
from dsdecouple.overrides import Stock, do_nothing, overridden


def _iterate(stock: Stock, adapter: Any) -> Any:
    return _epoch(adapter) if hasattr(adapter.dl, "end_of_dataloader") else stock()


def _epoch(adapter: Any) -> Iterator[Any]:
    """The prepared loader's last batch becomes several, and `accumulate()` would update after each."""
    loader, has_ended = adapter.dl, False
    adapter.iter = iter(loader)
    adapter.micro_batches.clear()
    while (batch := next(adapter, None)) is not None:
        has_ended = has_ended or loader.end_of_dataloader
        loader.end_of_dataloader = has_ended and not adapter.micro_batches
        yield batch


@contextmanager
def with_epochs(accelerator: Any) -> Iterator[None]:
    if getattr(getattr(accelerator, "parallelism_config", None), "sp_size", 1) == 1:
        yield
        return
    stock = accelerator.deepspeed_ulysses_dl_adapter

    def adapt(loader: Any, model: object) -> _Epochs:
        return _Epochs(loader, lambda: stock(loader, model))

    def skip(epochs: _Epochs, count: int) -> _Epochs:
        return replace(epochs, skipped=count)

    with (
        overridden(accelerator, deepspeed_ulysses_dl_adapter=adapt),
        overridden(sys.modules["transformers.trainer"], skip_first_batches=skip),
    ):
        yield


@dataclass
class _Epochs:
    loader: Any
    new_adapter: Callable[[], Any]
    skipped: int = 0

    def set_epoch(self, epoch: int) -> None:
        getattr(self.loader, "set_epoch", do_nothing)(epoch)

    def __len__(self) -> int:
        return len(self.new_adapter()) - self.skipped

    def __iter__(self) -> Iterator[Any]:
        return islice(self.new_adapter(), self.skipped, None)


PATCHES = [
    method("deepspeed.runtime.sequence_parallel.ulysses_sp", "UlyssesSPDataLoaderAdapter.__iter__", _iterate)
]
