"""Carries this rank's parts of whole tensors from one layout of the master weights to the next."""

from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor
from torch.distributed import ProcessGroup

from dsdecouple.backend.store import Store
from dsdecouple.gradients.gathering import gather
from dsdecouple.shards import Shard, Shards


class Moving:
    """A weight, a moment or a gradient for each of some parameters.

    The parts wait on the host, so that the device never holds two layouts.
    """

    def __init__(
        self, store: Store, shards: Shards, sharded_over: Mapping[int, ProcessGroup | None], *, copy: bool
    ) -> None:
        self._store = store
        self._sharded_over = {store.params[index]: group for index, group in sharded_over.items()}
        self._shards = {
            store.params[index]: Shard(shard.slot, shard.data.to("cpu", copy=copy), shard.factor)
            for index, shard in shards.items()
        }

    @classmethod
    def of_runs(cls, store: Store, runs: Mapping[int, Tensor], indices: Iterable[int]) -> "Moving":
        """From runs that are laid out as the masters are."""
        masters = store.masters
        shards = {index: Shard(masters.slot_of[index], run, 1.0) for index, run in runs.items()}
        return cls(store, shards, {at: masters.master_of[at].sharded_over for at in indices}, copy=False)

    def indices(self) -> list[int]:
        """The new indices of those of the parameters that are still trained."""
        index_of = self._store.index_of
        return [index_of[id(param)] for param in self._sharded_over if id(param) in index_of]

    def wholes(self) -> Iterator[tuple[int, Tensor]]:
        """Each whole tensor, by its new index. All ranks call this, once."""
        store, indices = self._store, self.indices()
        held, self._shards = self._shards, {}
        shards = {at: held[store.params[at]] for at in indices if store.params[at] in held}
        return gather(store, shards, {at: self._sharded_over[store.params[at]] for at in indices})
