"""Calls listeners before each collective that the program makes.

Every call of a process group goes through one of the dispatcher's `c10d` operators, whether it comes from
Python, a functional collective, compiled code or C++. A kernel in front of each costs a collective about 10
microseconds, and other operators nothing. Kernels cannot be swapped safely while other threads make
collectives, so they stay from their first use until `unhook()`.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.distributed import distributed_c10d

from dsdecouple.activation.patches import Wrap
from dsdecouple.overrides import Stock
from dsdecouple.requirements import uses

uses(
    "torch",
    """
    _C._dispatch_get_all_op_names _C._dispatch_keyset_full_after ops.c10d.allreduce_.default._schema
    library._scoped_library
    distributed.ProcessGroup._start_coalescing distributed.ProcessGroup._end_coalescing
    distributed.distributed_c10d._world.pg_coalesce_state
    """,
)

_listeners: list[Callable[[], None]] = []
_hooks: list[ExitStack] = []
_is_in_batch = ContextVar("is_in_batch", default=False)


@contextmanager
def before_collectives(listener: Callable[[], None]) -> Iterator[None]:
    """Inside, `listener` is called ahead of each collective of any thread, and may make its own."""
    if not _hooks:
        _hooks.append(_hook())
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def unhook() -> None:
    while _hooks:
        _hooks.pop().close()


def _hook() -> ExitStack:
    below = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def kernel(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        announce()
        return operator.redispatch(keys & below, *args, **kwargs)

    with ExitStack() as stack:
        scoped = torch.library._scoped_library
        libraries = {
            space: stack.enter_context(scoped(space, "IMPL")) for space in ("c10d", "_c10d_functional")
        }
        for name in torch._C._dispatch_get_all_op_names():
            if (operator := _collective(name)) is not None:
                library = libraries[operator.namespace]
                library.impl(operator, partial(kernel, operator), "BackendSelect", with_keyset=True)
        for patch in _COALESCING:
            patch.apply()
            stack.callback(patch.remove)
        return stack.pop_all()


def _collective(name: str) -> Any:
    # The second starts a batch from C++.
    if not name.startswith(("c10d::", "_c10d_functional::batch_p2p_ops")):
        return None
    operator = attrgetter(name.replace("::", ".") + ("" if "." in name else ".default"))(torch.ops)
    return operator if "group" in str(operator._schema) else None


def announce() -> None:
    """Call the listeners, as ahead of a collective."""
    if not _listeners or _is_in_batch.get():
        return
    batches = distributed_c10d._world.pg_coalesce_state
    begun = batches.copy()
    batches.clear()  # Or a listener's collectives would be queued in them.
    try:
        for listener in _listeners.copy():
            listener()
    finally:
        batches.update(begun)


def _start_coalescing(stock: Stock, _group: object, args: Any, kwargs: Any) -> Any:
    """Call the listeners before a batch of coalesced collectives begins.

    NCCL holds back whatever is issued within a batch, so that would be too late for a listener's own.
    """
    announce()
    result = stock(*args, **kwargs)
    _is_in_batch.set(True)
    return result


def _end_coalescing(stock: Stock, _group: object, args: Any, kwargs: Any) -> Any:
    _is_in_batch.set(False)
    return stock(*args, **kwargs)


_COALESCING = [
    Wrap("torch.distributed", "ProcessGroup._start_coalescing", _start_coalescing),
    Wrap("torch.distributed", "ProcessGroup._end_coalescing", _end_coalescing),
]
