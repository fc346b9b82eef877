"""Checks that the ranks have made the same edits to their whole gradients, of which each applies a part."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import deepspeed.comm as dist
import torch
from torch import Tensor

from dsdecouple.backend.whole import WholeStore
from dsdecouple.devices.transfers import upload
from dsdecouple.errors import RankMismatchError, listing
from dsdecouple.gradients.norms import two_norms

_TOLERANCE = 1e-5  # Not bits: an edit may use a sum, whose rounding can differ between machines.
_NOT_FINITE, _ABSENT = -1.0, -2.0  # In place of a norm.


@torch.no_grad()
def require_same_on_all_ranks(store: WholeStore, grads: Mapping[int, Tensor]) -> None:
    """Raise if a gradient's norm or sum differs between ranks, in one collective for each replica group."""
    if store.engine.seq_dp_world_size == 1:
        return
    by_group = defaultdict(list)
    for index, group in enumerate(store.reduction.replica_groups):
        by_group[group].append(index)
    differs = []
    for group, indices in by_group.items():
        own = _signatures([grads.get(index) for index in indices], store.engine.device)
        extremes = torch.stack([own, -own])
        dist.all_reduce(extremes, op=dist.ReduceOp.MAX, group=group)
        differs.append((extremes.sum(0) > _TOLERANCE * extremes.abs().amax((0, 1))).any(0))
    flags = torch.cat(differs).int()
    if len(by_group) > 1:  # Only an expert's own replicas have seen that it differs.
        dist.all_reduce(flags, op=dist.ReduceOp.MAX, group=store.engine.seq_data_parallel_group)
    order = [index for indices in by_group.values() for index in indices]
    if names := store.names_of({index for index, flag in zip(order, flags.tolist(), strict=True) if flag}):
        raise RankMismatchError(
            f"The .grad of {listing(names)} differs between ranks, which on DDP would make their weights "
            "drift apart. Edit .grad in the same way on every rank, with one seed for any noise, or call "
            "zero_grad()."
        )


def _signatures(grads: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """A row of the gradients' norms and a row of their sums."""
    signatures = upload([_ABSENT] * len(grads) + [0.0] * len(grads), torch.float32, device).view(2, -1)
    if present := {at: grad for at, grad in enumerate(grads) if grad is not None}:
        norms = torch.stack(two_norms(list(present.values())))
        sums = torch.stack([grad.sum(dtype=torch.float32) for grad in present.values()])
        found = torch.stack([norms.float(), sums]).nan_to_num(_NOT_FINITE, _NOT_FINITE, _NOT_FINITE)
        signatures.index_copy_(1, upload(list(present), torch.long, device), found)
    return signatures
