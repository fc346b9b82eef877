"""The weights that AutoTP leaves whole, and that each rank of a tensor-parallel group trains by itself."""

import zlib

import torch.distributed as dist
from torch import Tensor

from dsdecouple import rendezvous
from dsdecouple.backend import parallelism
from dsdecouple.backend.params import has_partition, native_grads
from dsdecouple.backend.store import Store
from dsdecouple.errors import RankMismatchError
from dsdecouple.weights.digests import as_numbers, digest
from dsdecouple.weights.partitioned import Weight


@native_grads
def require_same_start(store: Store) -> None:
    """Raise if they differ before the first update: DeepSpeed never broadcasts them. All ranks call this."""
    engine = store.engine
    if not parallelism.is_tensor_parallel(engine) or engine.global_steps:
        return
    repeated = [param for param in store.params if parallelism.repeated_over(engine, param) is not None]
    checksum = zlib.crc32(repr(as_numbers([digest(_held(param)) for param in repeated])).encode())
    meeting, place = (
        rendezvous.of_group(parallelism.all_ranks(engine)),
        dist.get_rank(engine.seq_data_parallel_group),
    )
    if (
        len(meeting.wait(rendezvous.Purpose("the first phase call"), [place, checksum]))
        > engine.seq_dp_world_size
    ):
        raise RankMismatchError(
            "The ranks of a tensor-parallel group have different values for the weights that AutoTP does "
            "not split. Load the model, or make it with the same seed, on every rank."
        )


def _held(param: Tensor) -> Tensor:
    if not has_partition(param):
        return param
    weight = Weight.of(param)
    return weight.padded()[: len(weight.span)]
