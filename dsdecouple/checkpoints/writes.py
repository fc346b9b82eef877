"""Makes a failed write of a save, as on a full disk, raise on every rank."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import wrapt

from dsdecouple.checkpoints import ranks
from dsdecouple.overrides import overridden


@contextmanager
def failing_together(folder: Path, methods: Iterable[tuple[object, str]] = ()) -> Iterator[None]:
    """Put off a failure of these methods, or of a `torch.save` into `folder`, until the end of the block.

    Raised at once, it would leave the other ranks waiting at one of the writer's barriers.
    """
    failures: list[Exception] = []

    def attempt(write: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        try:
            write(*args, **kwargs)
        except Exception as error:  # torch reports a full disk as a RuntimeError.
            failures.append(error)

    def save(stock: Callable[..., None], _instance: None, args: Any, kwargs: Any) -> None:
        target = args[1] if len(args) > 1 else kwargs.get("f")
        if isinstance(target, str | os.PathLike) and Path(target).is_relative_to(folder):
            attempt(stock, *args, **kwargs)
            attempt(flush, Path(target))  # Only the machine that has written a file can.
        else:
            stock(*args, **kwargs)

    def raise_first() -> None:
        if failures:
            raise failures[0]

    with ExitStack() as stack:
        stack.enter_context(wrapt.scoped_function_wrapper(torch, "save", save))
        for owner, name in methods:
            stack.enter_context(overridden(owner, **{name: partial(attempt, getattr(owner, name))}))
        yield
    ranks.gathered("Writing the checkpoint", raise_first)


def flush(file: Path) -> None:
    """Wait until a file is on the disk. A machine that dies takes its cache with it."""
    with file.open("rb") as content:
        os.fsync(content.fileno())
