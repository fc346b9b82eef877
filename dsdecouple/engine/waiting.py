"""The calls of torch.distributed in which a rank serves the others' reads of weights and gradients."""

import atexit
import inspect
import sys
from typing import Any

import torch.distributed as dist

from dsdecouple import rendezvous
from dsdecouple.activation.patches import Patch, Wrap, WrapInside
from dsdecouple.devices import collectives
from dsdecouple.overrides import Stock

_MODULE = "torch.distributed.distributed_c10d"


def _wait(stock: Stock, _instance: None, args: Any, kwargs: Any) -> Any:
    if rendezvous.within():
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        if not given.get("async_op") and given.get("group") != dist.GroupMember.NON_GROUP_MEMBER:
            collectives.announce()  # Within a backward, a rank may owe the others a reduction first.
            rendezvous.serve_others(rendezvous.BARRIER, given.get("group"), given.get("timeout"))
    return stock(*args, **kwargs)


def _destroy(stock: Stock, _instance: None, args: Any, kwargs: Any) -> Any:
    if (args[0] if args else kwargs.get("group")) in (None, dist.group.WORLD):
        _end()
    return stock(*args, **kwargs)


def _end() -> None:
    """Many scripts end with a save on the main process. A rank that fails does not wait for that."""
    if sys.exc_info()[0] is None and not hasattr(sys, "last_value"):
        for each in rendezvous.within():
            each.end()


def switch_on() -> None:
    atexit.register(_end)


def switch_off() -> None:
    atexit.unregister(_end)


PATCHES: list[Patch] = [
    *(WrapInside(_MODULE, name, _wait) for name in ("barrier", "all_gather_object", "gather_object")),
    Wrap("torch.distributed", "destroy_process_group", _destroy),
]
