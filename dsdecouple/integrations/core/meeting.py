"""Finds out whether the other ranks have come to the same call."""

from datetime import timedelta

import torch.distributed as dist

PATIENCE = timedelta(minutes=2)


def almost_the_timeout() -> timedelta:
    """How long a rank can wait and still raise before the others' collectives time out."""
    timeout: timedelta = dist.distributed_c10d._get_default_store().timeout  # type: ignore[attr-defined]
    return 0.9 * timeout


def store_barrier(name: str, patience: timedelta | None = None) -> bool:
    """Wait for all ranks to reach this call, and return False on a timeout.

    It goes through the store, since a collective would be paired with whichever one the others make.
    """
    store, key, ranks = (
        dist.distributed_c10d._get_default_store(),
        f"dsdecouple/{name}",
        dist.get_world_size(),
    )
    meeting, place = divmod(store.add(key, 1) - 1, ranks)
    if place == ranks - 1:
        store.set(f"{key}/{meeting}", "")
    try:
        store.wait([f"{key}/{meeting}"], patience or PATIENCE)
    except dist.DistStoreError:
        return False
    return True


def leave(name: str) -> None:
    """Withdraw this rank's arrival, when it has given up waiting and does not make the call."""
    dist.distributed_c10d._get_default_store().add(f"dsdecouple/{name}", -1)
