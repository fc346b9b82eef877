"""Carries the loop's edits of weights into the master weights, from which they would be overwritten.

Each rank looks after its own shard, and the ranks only compare stamps. A weight that differs from its master
has not therefore been edited, since DeepSpeed's setters write to the master alone. So weights are compared
with what they were: ZeRO-3's partitions by their versions, and whole weights by fingerprints.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from dsdecouple import rendezvous
from dsdecouple.backend.engine import Backend
from dsdecouple.backend.mode import Mode
from dsdecouple.backend.parallelism import holders_of
from dsdecouple.backend.params import drop_secondary_partitions, unwatched
from dsdecouple.backend.partitioning import order_gathers_after_writes
from dsdecouple.backend.partitions import version_of
from dsdecouple.devices.transfers import Readout
from dsdecouple.shards import Run
from dsdecouple.weights import partitioned
from dsdecouple.weights.digests import digest
from dsdecouple.weights.downcast.remainders import Remainder
from dsdecouple.weights.fingerprints import Fingerprints
from dsdecouple.weights.stamps import Fact, edited_differently


class _PartitionChanges:
    """Finds the ZeRO-3 parameters whose partition has been written."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = params
        self.note()

    def note(self) -> None:
        self._noted = list(map(version_of, self._params))

    def flags(self) -> list[Tensor]:
        return [torch.tensor(list(map(version_of, self._params)) != self._noted, device="cpu")]

    def take(self) -> list[int]:
        before = self._noted
        self.note()
        return [index for index, version in enumerate(self._noted) if version != before[index]]


class _WholeChanges:
    """Finds the whole weights that have changed, also in what another rank's masters stand for."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params, self._fingerprints = params, Fingerprints()
        self.note()

    def note(self) -> None:
        with unwatched():
            self._fingerprints.note(self._runs())

    def flags(self) -> list[Tensor]:
        with unwatched():
            return self._fingerprints.any_changed(self._runs())

    def take(self) -> list[int]:
        with unwatched():
            runs = self._runs()
            changed = self._fingerprints.changed(runs)
            self._fingerprints.note({index: runs[index] for index in changed})
        return changed

    def _runs(self) -> dict[int, Run]:
        sizes = enumerate(param.numel() for param in self._params)  # 0 after offload_states().
        return {index: Run(self._params[index], 0, size) for index, size in sizes if size}


class WeightEdits:
    """Finds the edits of one engine's weights, and writes them back."""

    def __init__(self, backend: Backend) -> None:
        self._store = (
            backend.store if backend.has_store and not backend.store.masters.are_the_params else None
        )
        self._partitioning, self._engine, self._mode = backend.partitioning, backend.engine, backend.mode
        self.partitioned = partitioned.weights_among(backend.engine.param_names)
        self._trained = partitioned.weights_among(self._store.params if self._store else ())
        self._changes = self._find_changes()
        self._unsettled: set[int] = set()
        """The whole weights that have been edited since the ranks last compared them."""
        self._remainders: dict[int, Remainder] = {}
        self._masters_may_be_stale = self._lost_track = False

    @property
    def _keeps_edits(self) -> bool:
        return self._mode.value is not Mode.STOCK  # An unmodified loop must keep DeepSpeed's bits.

    def catch_up(self) -> None:
        """Take the weights as they are, if stock's updates have moved them unwatched."""
        if self._lost_track:
            self.start_afresh()

    def start_afresh(self) -> None:
        """Take the weights as they are, so that any change from here on counts as the loop's."""
        self._changes.note()
        self._lost_track = False
        for remainder in self._with_remainders().values():
            remainder.clear()

    def keep_remainders(self, indices: Iterable[int]) -> None:
        """From now on, give the masters what the rounding cuts off edits of these `Downcast` weights."""
        for index in indices:
            assert self._store is not None
            slot = self._store.masters.slot_of.get(index)
            span = range(0) if slot is None else range(slot.start, slot.start + slot.numel)
            self._remainders[index] = Remainder(self._store.params[index], span)

    @property
    def has_downcast(self) -> bool:
        return bool(self._remainders)

    def _with_remainders(self) -> dict[int, Remainder]:
        return {index: each for index, each in self._remainders.items() if each.values is not None}

    def may_have_edits(self) -> Readout:
        """Whether `sync_masters()` could have anything to do, as it has not in most updates."""
        if not self._keeps_edits or self._masters_may_be_stale or self._with_remainders():
            return Readout(torch.tensor(True, device="cpu"))
        self.store_gathered()
        flags = self._changes.flags() or [torch.tensor(False, device="cpu")]
        if len(flags) > 1:
            flags = [torch.stack([flag.to(self._engine.device, non_blocking=True) for flag in flags]).any()]
        return Readout(flags[0])

    def sync_masters(self) -> None:
        """Write every edit to the partitions and the master weights."""
        self.store_gathered()
        if self._keeps_edits and self._store is not None:
            edited, remainders = set(self._changes.take()), self._with_remainders()
            # One rank may overwrite its weights alone, to evaluate an average, if it puts them back.
            edited.update(index for index, remainder in remainders.items() if remainder.is_relative)
            self._unsettled.update(edited if self._partitioning is None else ())
            every = range(len(self._store.params))
            self._write_masters(every if self._masters_may_be_stale else edited.union(remainders))
            self._masters_may_be_stale = False

    def store_gathered(self) -> None:
        """Write edits of gathered ZeRO-3 parameters to their partitions, as a release would not."""
        partitioned.store_edits([weight for weight in self.partitioned if not weight.is_stored])

    def start_comparing(self) -> None:
        """Set up where the ranks compare their edits of whole weights. All ranks call this."""
        if self._store is not None and self._partitioning is None and self._engine.zero_optimization():
            for group in dict.fromkeys(holders_of(self._engine, param) for param in self._store.params):
                rendezvous.of_group(group)

    def require_agreement(self) -> None:
        """Raise unless all ranks have made the same edits, to any partitioned model. All ranks call this."""
        store, wholes = self._store, defaultdict[rendezvous.Rendezvous, dict[str, list[Fact]]](dict)
        if store is not None and self._mode.is_driven and self._engine.zero_optimization():
            for index in self._unsettled:
                meeting = rendezvous.of_group(holders_of(self._engine, store.params[index]))
                wholes[meeting][store.name_of(index)] = [digest(store.params[index])]
        differing = partitioned.compare_edits(wholes)
        differing |= {weight.described for weight in self.partitioned if weight.is_torn}
        self._unsettled = set()
        if differing:
            if store is not None and self._partitioning is None:
                self._unsettled = {at for at in range(len(store.params)) if store.name_of(at) in differing}
            raise edited_differently(differing)

    @contextmanager
    def holding(self, params: Sequence[Tensor]) -> Iterator[None]:
        """Keep ZeRO-3 parameters gathered, and keep the edits to them."""
        if self._partitioning is None:
            yield
            return
        weights = partitioned.weights_among(dict.fromkeys(params))
        self.forget_weight_buffers()
        with self._partitioning.holding(params), partitioned.block(weights):
            try:
                yield
            finally:
                partitioned.store_edits(weights)

    @contextmanager
    def tracking_edits_of(self, indices: Iterable[int]) -> Iterator[None]:
        """Keep the edits made within, even in a stock loop."""
        if self._keeps_edits:
            yield
            return
        changes = self._find_changes()
        try:
            yield
        finally:
            self._write_masters(set(indices).intersection(changes.take()))

    def before_release(self) -> None:
        """Get ready for DeepSpeed to release or move ZeRO-3's gathered parameters."""
        self.store_gathered()
        self.forget_weight_buffers()

    def after_release(self) -> None:
        if self._partitioning is not None and self._partitioning.is_holding:
            self._partitioning.gather_held()
            partitioned.note_as_stored(self.partitioned)

    def after_update(self) -> None:
        partitioned.note_update()
        if self._partitioning is not None:
            order_gathers_after_writes()
            self.after_release()
            for weight in self._trained:
                weight.outdate_sharers()
        self._masters_may_be_stale = False
        if not self._keeps_edits:
            self._lost_track = True
            return
        if self._store is not None:
            self._store.masters.reattach_weights()
        self.start_afresh()

    def after_load(self, params: Iterable[Tensor]) -> None:
        partitioned.note_update()
        if self._partitioning is not None:
            order_gathers_after_writes()
            self._partitioning.gather_held(anew=True)
            drop_secondary_partitions(params)  # DeepSpeed keeps those of frozen ones.
            partitioned.note_as_stored(self.partitioned)
            for weight in self.partitioned:
                weight.note_loaded()
        # On ZeRO-0, a load without the optimizer's states leaves the masters as they were.
        self._masters_may_be_stale = self._store is not None and self._store.gradients.uses_dot_grad
        self._unsettled.clear()
        self.start_afresh()

    def _find_changes(self) -> _PartitionChanges | _WholeChanges:
        params = [] if self._store is None else self._store.params
        return _WholeChanges(params) if self._partitioning is None else _PartitionChanges(params)

    def forget_weight_buffers(self) -> None:
        if self._store is not None:
            self._store.masters.forget_weight_buffers()

    def _write_masters(self, indices: Collection[int]) -> None:
        if self._store is None or not indices:
            return
        weights, remainders = self._store.masters.copied_weights(), self._with_remainders()
        with unwatched():
            for slot, master in self._store.masters.parts_of(weights.keys() & indices):
                weight = weights[slot.index].flat().to(master.device).view(master.shape)
                if slot.index in remainders:
                    remainders[slot.index].apply(master, weight)
                else:  # An element that was not edited keeps the bits that only the master has.
                    torch.where(
                        master.to(weight.dtype) == weight, master, weight.to(master.dtype), out=master
                    )
        for index in remainders.keys() & indices:
            remainders[index].clear()
