"""Gives the Trainer a dataloader under Ulysses that begins each epoch anew, and that a resume can skip in.

DeepSpeed's is one iterator. The Trainer never exhausts it, so the next epoch would begin with its end.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from dsdecouple.overrides import do_nothing, overridden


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
