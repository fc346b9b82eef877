"""Cuts a sequence into buckets of a bounded size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

GATHER_BUCKET = 1 << 24  # Elements of whole gradients or weights in one collective.

_Item = TypeVar("_Item")


def in_buckets(items: Iterable[_Item], size_of: Callable[[_Item], int], limit: int) -> Iterator[list[_Item]]:
    """Yield the items in order, in buckets of at most `limit`. A larger item has a bucket to itself."""
    bucket: list[_Item] = []
    filled = 0
    for item in items:
        size = size_of(item)
        if bucket and filled + size > limit:
            yield bucket
            bucket, filled = [], 0
        bucket.append(item)
        filled += size
    if bucket:
        yield bucket
