"""Ranks exchange a value through torch's store, which needs no backend and gives up on a stuck rank."""

import itertools
import json
from datetime import timedelta
from typing import Any

from torch.distributed.elastic.utils.store import synchronize

_numbers = itertools.count()


def meet(store: Any, rank: int, ranks: int, value: object, patience: timedelta) -> list[Any]:
    """Gather every rank's value through the store, as JSON. Raises a RuntimeError if one does not come."""
    prefix = f"dsdecouple/{next(_numbers)}/"
    data, usual = json.dumps(value).encode(), store.timeout
    try:
        values = synchronize(store, data, rank, ranks, prefix, patience.total_seconds())
    finally:
        store.set_timeout(usual)  # After an error, torch leaves ours in place.
    return [json.loads(each) for each in values]
