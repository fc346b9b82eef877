"""How a framework asks for mixed precision as on DDP. Importing this does not import DeepSpeed.

Its engines cast only what an optimizer trains, in `casts.py`, and leave autocast to the framework.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dsdecouple.backend.params import has_partition
from dsdecouple.backend.precision import keep_dtypes
from dsdecouple.overrides import Stock

_log = logging.getLogger("dsdecouple")
_IS_AS_ON_DDP = "_dsdecouple_is_as_on_ddp"


class _Request(NamedTuple):
    module: nn.Module | None
    params: set[Tensor]
    trained: list[Tensor]


_request: ContextVar[_Request | None] = ContextVar("request", default=None)
uncast = WeakIdKeyDictionary()
"""The parameters that stock would have cast, each with whether its memory is yet to be logged."""


@contextmanager
def as_on_ddp(module: nn.Module | None = None, trained: Iterable[Tensor] = ()) -> Iterator[None]:
    """Have this module's engines keep the script's dtypes, or with no module a `zero.Init`, if made within.

    `trained` is what an optimizer from the config is to train, if not everything.
    """
    token = _request.set(_Request(module, set(() if module is None else module.parameters()), list(trained)))
    try:
        yield
    finally:
        _request.reset(token)


def is_as_on_ddp(owner: object) -> bool:
    """Whether `as_on_ddp()` has applied to this engine or `zero.Init`."""
    return _IS_AS_ON_DDP in vars(owner)


def take_request(engine: Any, module: nn.Module) -> set[Tensor] | None:
    """What a new engine is to train, or None if it is to cast as its config says."""
    request, optimizer, params = _request.get(), engine.client_optimizer, list[Tensor]()
    if request is None or not (module is request.module or request.params.issuperset(module.parameters())):
        return None
    vars(engine)[_IS_AS_ON_DDP] = True
    if hasattr(optimizer, "param_groups"):
        params = [param for group in optimizer.param_groups for param in group["params"]]
    elif optimizer is not None or engine.optimizer_name():
        made_since = [param for param in module.parameters() if param not in request.params]  # As by AutoEP.
        params = [*(request.trained or request.params), *made_since]
    return {param for param in params if param.requires_grad}


def new_zero_init(stock: Stock, init: Any, *args: Any, **kwargs: Any) -> None:
    stock(*args, **kwargs)
    if (request := _request.get()) is not None and request.module is None and keep_dtypes(init):
        vars(init)[_IS_AS_ON_DDP] = True


def note_partitioned(init: Any, param: Tensor) -> None:
    if is_as_on_ddp(init) and param.is_floating_point():
        uncast[param] = init.dtype.itemsize == 2


def autocast(stock: Stock, _instance: None, engine: Any) -> Any:
    """Leave autocast to the framework. DeepSpeed would switch it off, or put its own in its place."""
    return nullcontext() if is_as_on_ddp(engine) else stock(engine)


def casts_inputs(stock: Stock, engine: Any) -> bool:
    return bool(stock()) and not is_as_on_ddp(engine)


def log_extra_memory(params: Iterable[Any] | None = None) -> None:
    """Say once, on rank 0, what the untrained ones of these or of all parameters take more than on stock."""
    new = [param for param in (list(uncast) if params is None else params) if uncast.get(param)]
    for param in new:
        uncast[param] = False
    extra = sum((p.partition_numel() if has_partition(p) else p.numel()) * (p.itemsize - 2) for p in new)
    if extra > 0 and dist.get_rank() == 0:
        _log.warning(
            "dsdecouple: parameters that no optimizer trains stay in fp32, as on DDP. That takes %s bytes "
            "more on each rank than DeepSpeed's cast to 16 bits. To get them back, load those parameters in "
            "16 bits, or cast them before the set-up, as with .to(torch.bfloat16).",
            f"{extra:,}",
        )
