"""A tensor of which each rank holds one flat shard: reading it whole, and editing it in place."""

import weakref
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from dsdecouple.backend import partitions
from dsdecouple.errors import UnsupportedError
from dsdecouple.rendezvous import Call, Purpose, Rendezvous, of_group
from dsdecouple.weights.digests import digest
from dsdecouple.weights.stamps import Fact, Stamps, edited_differently, stamps_of

_READ, _TAKE_FIRST = "read", "take rank 0's"
_LOCATION = "_dsdecouple_location"


class Sharded:
    """A tensor that is split over a process group: by default evenly, with the last shards padded."""

    updates: ClassVar[int] = 0
    """A count of all engines' updates and loads, which write shards past this class."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def __init__(self, key: str, group: dist.ProcessGroup, readers: dist.ProcessGroup) -> None:
        self.key, self.group, self.name = key, group, ""
        self.readers = readers
        """The ranks that read together. Where they are more than `group`, each such group gathers its own."""
        self.aliases: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.is_torn = False
        """The ranks have been found to hold parts of different values."""
        self._last_stored: weakref.ref[torch.UntypedStorage] | None = None
        """The memory of `whole()`, if the last edit was to that."""
        self._host: weakref.ref[torch.UntypedStorage] | None = None
        self._host_revision: object = None
        self._is_on_host = False

    # What a subclass knows.

    def padded(self) -> Tensor:
        """This rank's shard, or a copy of it."""
        raise NotImplementedError

    def keep(self, padded: Tensor) -> None:
        """Store what `padded()` has returned, after an edit."""

    def repeat_on_copy(self, edit: Callable[[Tensor], object]) -> None:
        """Make an edit of the shard on any whole copy that the program holds."""

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.padded().dtype

    @property
    def split(self) -> object:
        """A value that is equal for tensors of which every rank holds the same elements."""
        return self._holders, self.shape.numel()

    def total(self, order: float | None) -> Tensor | None:
        """The norm of this order, or with None the sum, if that can be had without a gather."""
        return None

    def whole(self) -> Tensor | None:
        """The tensor, if it is gathered now."""
        return None

    @property
    def revision(self) -> object:
        """A value that changes when the tensor's do."""
        return self.padded()._version

    @property
    def is_in_setup(self) -> bool:
        """Whether rank 0's edits count for all, as they do before DDP wraps a model."""
        return False

    @property
    def is_stored(self) -> bool:
        """Whether the shard is sure to have every edit of `whole()`."""
        return True

    @property
    def sent_as(self) -> torch.dtype:
        """The dtype in which the shards are gathered."""
        return self.padded().dtype

    def require_current(self) -> None:
        """Raise if its values are known not to be PyTorch's."""

    def before_write(self) -> None:
        pass

    def set_data_of(self, alias: Tensor, value: Tensor) -> None:
        """Do what `alias.data = value` does."""
        self.refuse("An assignment to .data")

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(
            f"{what} would change or expose the memory of a weight that ZeRO-3 has partitioned. Use a "
            ".clone() of it, or make the call inside `with engine.keep_gathered():`."
        )

    def after_write(self) -> None:
        torch.autograd.graph.increment_version(self.padded())

    # Reading.

    @property
    def span(self) -> range:
        """The elements in this rank's shard."""
        size = len(self.padded())
        start = min(size * dist.get_rank(self.group), self.shape.numel())
        return range(start, min(start + size, self.shape.numel()))

    def read(self) -> Tensor:
        """The whole tensor. If it has to be gathered, the other ranks read it too, or wait in a barrier."""
        self.require_current()
        if (whole := self.whole()) is not None:
            return whole
        self._ask(_READ, "reads")
        gathered = self._gather()[: self.shape.numel()]
        return gathered.view(self.shape).to(self.device, self.dtype)

    def host_memory(self) -> torch.UntypedStorage:
        """Room for a copy on the host, shared by all who hold it. It takes no memory until `on_host()`."""
        storage = None if self._host is None else self._host()
        if storage is None or self._host_revision != self.revision:
            storage = torch.UntypedStorage(self.shape.numel() * self.dtype.itemsize, device="cpu")
            _save_as_on(self.device, storage)
            self._host, self._host_revision, self._is_on_host = weakref.ref(storage), self.revision, False
        return storage

    def on_host(self) -> Tensor:
        """A copy on the host, to be saved. Tied weights share it, as the file has to show."""
        copy = torch.empty(0, dtype=self.dtype, device="cpu").set_(self.host_memory()).view(self.shape)
        if not (self._is_on_host and self.is_stored):
            copy.copy_(self.read())
            self._is_on_host = True
        return copy

    # Editing.

    def write(self, whole: Tensor, *, is_agreed: bool = False) -> None:
        """Take the values of a whole tensor, which may be `whole()` itself after an edit."""
        self.before_write()
        if self.is_in_setup and not is_agreed and self.whole() is None:
            if self._ask(_TAKE_FIRST, "edits").first_rank == 0:
                self.take_from(0, whole)
            return
        if (gathered := self.whole()) is not None and not gathered.is_set_to(whole):
            whole = gathered.copy_(whole)
        whole, span, padded = whole.to(self.dtype), self.span, self.padded()
        padded[: len(span)].copy_(whole.reshape(-1)[span.start : span.stop])
        self.keep(padded)
        self.repeat_on_copy(lambda copy: copy.copy_(whole))
        # While it stays gathered only its last values count, as where a broadcast follows each rank's edit.
        memory = None if gathered is None or is_agreed else weakref.ref(gathered.untyped_storage())
        is_repeated = memory is not None and memory == self._last_stored
        self.note_written([] if is_agreed else [digest(whole)], overwrites=True, replaces_last=is_repeated)
        self._last_stored = memory

    def take_from(self, rank: int, whole: Tensor | None) -> None:
        """Give every shard the values that this rank of the group has whole. All ranks call this."""
        partitions.scatter(whole, self.padded(), self.group, rank)
        self.note_written([], overwrites=True)

    def facts(self) -> list[Fact]:
        """What stands for this tensor in the stamp of an edit that uses it."""
        return [self.key, *self.stamps.facts(self.key)]

    def note_written(self, facts: Sequence[Fact], *, overwrites: bool, replaces_last: bool = False) -> None:
        """Note an edit of `padded()`. It has no `facts` if all ranks are known to have made it."""
        self.after_write()
        self._last_stored = None
        self.is_torn &= not overwrites
        if facts:
            self.stamps.note(self.key, facts, replaces_last=replaces_last)

    # With the other ranks.

    def read_with(self, readers: dist.ProcessGroup) -> None:
        self.readers = readers
        vars(self).pop("rendezvous", None)

    @cached_property
    def rendezvous(self) -> Rendezvous:
        return of_group(self.readers)

    @cached_property
    def _holders(self) -> Rendezvous:
        return of_group(self.group)

    @property
    def stamps(self) -> Stamps:
        return stamps_of(self._holders)

    @property
    def described(self) -> str:
        return self.name or f"a weight of the shape {tuple(self.shape)}"

    def offer(self) -> None:
        """Serve other ranks' requests from now on."""
        self.rendezvous.offer(self)
        self._holders.offer(self)

    def stamp(self, service: str, arguments: Sequence[Any]) -> int:
        return self.stamps.stamp(self.key) if self._holders is self.rendezvous else 0

    def _holders_agree(self) -> bool:
        """Compare the stamps, if the readers' meeting could not."""
        if self._holders is self.rendezvous:
            return True
        return len(self._holders.wait(Purpose("a read of a split tensor"), self.stamps.stamp(self.key))) == 1

    def serve(self, call: Call) -> None:
        if call.service == _READ and not self.is_torn and self._holders_agree():
            self._gather()
        elif call.service == _TAKE_FIRST and call.first_rank == 0:
            self.take_from(0, None)

    def _ask(self, service: str, verb: str) -> Call:
        self.padded()  # It may raise, and no other rank is to wait then.
        is_torn = self.is_torn and service == _READ
        if (
            is_torn
            or not (call := self.rendezvous.ask(service, self, f"{verb} {self.described}")).stamps_agree
            or not self._holders_agree()
        ):
            raise self.disagreement()
        return call

    def disagreement(self) -> Exception:
        """The error for a read of which the ranks hold different values."""
        return edited_differently([self.described])

    def hand_aliases_to(self, other: "Sharded") -> None:
        for key, alias in list(self.aliases.items()):
            alias.source, other.aliases[key] = other, alias
        self.aliases.clear()

    def _gather(self) -> Tensor:
        padded = self.padded()
        return partitions.all_gather(padded.to(self.sent_as), self.group)


def _save_as_on(device: torch.device, storage: torch.UntypedStorage) -> None:
    """Have `torch.save()` record this device for a copy on the host, so that a load puts it back there."""
    if device.type != "cpu":
        _register_locations()
        vars(storage)[_LOCATION] = str(device)


@cache
def _register_locations() -> None:
    before_the_cpus = 9
    torch.serialization.register_package(
        before_the_cpus, lambda storage: getattr(storage, _LOCATION, None), lambda _storage, _location: None
    )


class Former(Sharded):
    """What a weight was when it was given new `.data`, for those who still hold the old."""

    def __init__(self, key: str, weight: Sharded) -> None:
        super().__init__(key, weight.group, weight.readers)
        self.shape, self.dtype, self.device = weight.shape, weight.dtype, weight.device
        self.name, self.is_torn = weight.name, weight.is_torn
        self._padded = weight.padded().clone()
        self._whole = None if (whole := weight.whole()) is None else whole.clone()
        self._inherited, self._sent_as = weight.facts(), weight.sent_as
        weight.hand_aliases_to(self)
        self.offer()

    def padded(self) -> Tensor:
        return self._padded

    def whole(self) -> Tensor | None:
        return self._whole

    @property
    def revision(self) -> object:
        return self.key, self._padded._version

    @property
    def sent_as(self) -> torch.dtype:
        return self._padded.dtype if self._padded._version else self._sent_as

    def facts(self) -> list[Fact]:
        return [*super().facts(), *self._inherited]
