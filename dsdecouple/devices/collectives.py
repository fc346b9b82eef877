"""How to notice a collective of the program's own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.distributed import distributed_c10d

from dsdecouple.overrides import Stock, intercept
from dsdecouple.requirements import uses

uses(
    "torch",
    "distributed.distributed_c10d._check_single_tensor distributed.distributed_c10d._check_tensor_list",
)


@contextmanager
def before_collectives(handler: Stock) -> Iterator[None]:
    """Each of torch's collectives calls one of these checks first, however the program has imported it."""
    with ExitStack() as stack:
        for name in ("_check_single_tensor", "_check_tensor_list"):
            stack.callback(intercept(distributed_c10d, name, handler))
        yield
