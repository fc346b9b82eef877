"""`Weight`: the layer's record of one ZeRO-3 parameter, which keeps it right for whoever touches it.

A *real* parameter behaves as in PyTorch. For that, its class follows its state:

| State | Class | An edit is |
|---|---|---|
| In its module's forward or backward | Its own; `.data` and `.detach()` are aliases | Found by its version |
| In a block such as `keep_gathered()` | Its own | Found by a digest |
| Otherwise | `AtRest` | Seen as it is made |
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dsdecouple.backend.compiler import eager, is_compilers_call
from dsdecouple.backend.params import RECORD, has_partition, native_data, unwatched
from dsdecouple.backend.partitioning import order_gathers_after_writes
from dsdecouple.backend.partitions import Partition, broadcast, compute_device
from dsdecouple.errors import UnsupportedError
from dsdecouple.rendezvous import Rendezvous, within
from dsdecouple.weights import sharing
from dsdecouple.weights.aliases import Alias
from dsdecouple.weights.digests import as_numbers, digest
from dsdecouple.weights.downcast.tensor import as_view_of, given_dtype
from dsdecouple.weights.downcast.upcast import Upcast
from dsdecouple.weights.parameters import AtRest, is_watching, subclass
from dsdecouple.weights.sharded import Former, Sharded
from dsdecouple.weights.stamps import COMPARISON, Fact, stamps_of

_KEY = "#"  # No name of a parameter starts with it.
_all: weakref.WeakValueDictionary[int, "Weight"] = weakref.WeakValueDictionary()
_lent: dict["Weight", object] = {}


class Weight(Sharded):
    """A parameter that ZeRO-3 has partitioned."""

    def __init__(self, param: Tensor) -> None:
        self._partition = Partition(param)
        super().__init__(f"{_KEY}{self._partition.number}", self._partition.group, self._partition.group)
        self.param, self.own_class = param, type(param)
        self.is_real = False
        self.on_gradient: Callable[[Tensor], Tensor | None] | None = None
        """What may replace the gradient of a use outside its module."""
        self._at_rest = subclass(AtRest, self.own_class)
        self.has_aliases = False
        """Whether `.data` and `.detach()` give an `Alias` now."""
        self._setup_lasts_for: int | None = None
        self.blocks = self._suspensions = self.assignments = 0
        self.stored_version = 0
        """The parameter's, when its partition last had all edits."""
        self.stored_digest: Tensor | None = None
        """Likewise of its values, in a block."""
        self._before_widening: tuple[torch.dtype, object] = self.dtype, None
        self._sharers = WeakIdKeyDictionary()
        """The tensors that would share its memory in PyTorch, each with its `_data_id()` of that time."""
        self.missed_change_of: str | None = None
        vars(param)[RECORD] = _all[id(self)] = self

    @staticmethod
    def of(param: Tensor) -> "Weight":
        return vars(param).get(RECORD) or Weight(param)

    # As a `Sharded`.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._partition.shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        with unwatched():
            return self.param.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        with unwatched():
            return self.param.device

    def padded(self) -> Tensor:
        return self._partition.padded()

    def whole(self) -> Tensor | None:
        if not self._partition.is_gathered:
            return None
        with unwatched():
            whole: Tensor = native_data.__get__(self.param)
        return whole

    @property
    def revision(self) -> object:
        return Sharded.updates, self._partition.version, self.dtype

    @property
    def sent_as(self) -> torch.dtype:
        """Until a widened weight changes, the dtype that it had, and that other ranks may still have."""
        dtype, since = self._before_widening
        return dtype if since == (Sharded.updates, self._partition.version) else self.padded().dtype

    @property
    def is_in_setup(self) -> bool:
        return self._setup_lasts_for == Sharded.updates

    @property
    def is_stored(self) -> bool:
        return not self.blocks and not self._partition.is_in_use

    @property
    def is_in_memory(self) -> bool:
        """Whether the partition is neither on NVMe nor quantized, so that the layer can read and write it."""
        return self._partition.is_in_memory

    def before_write(self) -> None:
        self._partition.before_write()

    def after_write(self) -> None:
        self._partition.after_write()
        order_gathers_after_writes()
        self.outdate_sharers()

    # Tensors that would share its memory. See `sharing.py`.

    def note_shared_with(self, tensor: Tensor) -> None:
        self._sharers[tensor] = _data_id(tensor)

    def outdate_sharers(self) -> None:
        """Note that the weight has changed."""
        for tensor, data_id in list(self._sharers.items()) if self._sharers else ():
            del self._sharers[tensor]
            if _data_id(tensor) != data_id:
                continue
            if has_partition(tensor):
                Weight.of(tensor).missed_change_of = self.described
            else:
                sharing.outdate(tensor, self.described)

    def require_current(self) -> None:
        if self.missed_change_of is not None:
            raise sharing.missed_change(self.missed_change_of)

    def note_written(self, facts: Sequence[Fact], *, overwrites: bool, replaces_last: bool = False) -> None:
        super().note_written(facts, overwrites=overwrites, replaces_last=replaces_last)
        self.missed_change_of = None if overwrites else self.missed_change_of

    # Its class.

    def make_real(self, *, begins_setup: bool = False) -> None:
        if not self.is_real:
            self.is_real, self._setup_lasts_for = True, Sharded.updates if begins_setup else None
            self.offer()
            self.rendezvous.serve_at_the_end()
            self._keep_earlier_edits()
            self._watch(not self._suspensions)

    def end_setup(self) -> None:
        self._setup_lasts_for = None

    def make_stock(self) -> None:
        if self.is_real:
            self.is_real = False
            self._watch(False)

    def suspend(self, change: int) -> None:
        self._suspensions += change
        self._watch(self.is_real and not self._suspensions)

    def set_own_class(self, own: type) -> None:
        self.own_class, self._at_rest = own, subclass(AtRest, own)
        self.refresh_class()

    def refresh_class(self) -> None:
        partition = self._partition
        self.has_aliases = partition.is_watched and not (self.blocks and partition.is_gathered)
        self.param.__class__ = (
            self._at_rest if self.has_aliases and not partition.is_in_use else self.own_class
        )

    def _watch(self, is_on: bool) -> None:
        if is_on == self._partition.is_watched:
            return
        if is_on:
            self.stored_version = self.param._version
            self._partition.watch(self._use_changed)
            vars(self.param)["detach"] = self._detach
        else:
            self.keep_edits_in_use()
            self._partition.unwatch()
            del vars(self.param)["detach"]
        self.refresh_class()

    def _use_changed(self, is_in_use: bool) -> None:
        param = self.param
        if self.blocks:
            self.refresh_class()
        elif is_in_use:
            param.__class__ = self.own_class
            self.stored_version = param._version
            if self.missed_change_of:
                self.require_current()
        else:
            if param._version != self.stored_version:
                self.keep_edits_in_use()
            param.__class__ = self._at_rest

    def keep_edits_in_use(self) -> None:
        if (
            self.has_aliases
            and type(self.param) is self.own_class
            and self.param._version != self.stored_version
        ):
            self.stored_version = self.param._version
            if (whole := self.whole()) is not None:
                self.write(whole)

    def _keep_earlier_edits(self) -> None:
        """Store what was done to the gathered parameter before it became real."""
        if (whole := self.whole()) is not None and not self.blocks and self._partition.is_plain:
            span = self.span
            own = whole.reshape(-1)[span.start : span.stop]
            if not torch.equal(own, self.padded()[: len(span)].to(own)):
                self.write(whole, is_agreed=True)
            self._partition.drop_secondary()  # The edit may be in another rank's part.

    # What the program does to it.

    def alias(self, *, shares_version: bool) -> Alias:
        with unwatched(), torch.inference_mode(False):
            alias = Alias.of(self, Tensor.detach(self.param) if shares_version else None)
        return as_view_of(alias, self.param)

    def as_given(self) -> Sharded:
        """This weight in the dtype that the script gave it."""
        dtype = given_dtype(self.param)
        return self if dtype == self.dtype else Upcast(self, dtype)

    @eager
    def _detach(self) -> Tensor:
        is_plain = not (self.has_aliases and is_watching()) or is_compilers_call()
        return Tensor.detach(self.param) if is_plain else self.alias(shares_version=True)

    def keep_until_update(self, memory: object) -> None:
        """Keep the memory whose address the parameter has given out."""
        if memory is not None:
            _lent[self] = memory

    def assign(self, value: Tensor) -> None:
        """Do what `param.data = value` does."""
        if isinstance(value, Alias) and value.source is self and value.is_all and value.shape == self.shape:
            return
        if value.shape != self.shape and not self.is_in_setup:
            raise self._cannot_reshape(value)
        self._part_from_aliases()
        with torch.no_grad():
            if value.shape != self.shape:
                self._replace(value.clone())
            else:
                self.convert(value.dtype, value.device)
                self.alias(shares_version=False).copy_(value)

    def convert(self, dtype: torch.dtype, device: torch.device) -> None:
        """Do what `module.to()` does. The partition stays on the device where ZeRO-3 keeps it."""
        before = self.dtype
        dtype = before if dtype == given_dtype(self.param) and dtype.itemsize > 2 else dtype
        if (dtype, device) == (before, self.device):
            return
        self.before_write()
        self._part_from_aliases()
        with unwatched(), torch.inference_mode(False):
            native_data.__set__(self.param, native_data.__get__(self.param).to(device, dtype))
            self._convert_partition(before)

    def leave_buffer(self) -> None:
        self._partition.leave_buffer()

    def whole_to_store(self) -> Tensor | None:
        """The gathered tensor in a block, where the program may have given it any `.data`."""
        if (whole := self.whole()) is None or not self.is_in_memory:
            return None
        if whole.numel() != self.shape.numel():
            raise self._cannot_reshape(whole)
        self._convert_partition(self.padded().dtype)
        if whole.device != compute_device() or not whole.is_contiguous():
            with unwatched():
                native_data.__set__(self.param, whole := whole.to(compute_device()).contiguous())
        return whole

    def note_loaded(self) -> None:
        if self.is_real:
            self.note_written([], overwrites=True)
            self.stamps.forget(self.key)

    def _convert_partition(self, before: torch.dtype) -> None:
        if self.dtype != before:
            sent_as = self.sent_as
            self._partition.convert(self.dtype)
            if torch.promote_types(before, self.dtype) == self.dtype:  # One rank may do this alone, to save.
                self._before_widening = sent_as, (Sharded.updates, self._partition.version)
                self._partition.drop_secondary()
            else:
                self.note_written([str(self.dtype)], overwrites=False)

    def _replace(self, whole: Tensor) -> None:
        self.suspend(1)
        self._partition.replace(whole)
        self.suspend(-1)
        self.write(whole)

    def _part_from_aliases(self) -> None:
        self.assignments += 1
        self._sharers.clear()
        if self.aliases:
            with torch.inference_mode(False):
                Former(f"{self.key}.{self.assignments}", self)

    def _cannot_reshape(self, value: Tensor) -> UnsupportedError:
        return UnsupportedError(
            f"ZeRO-3 has laid out {self.described}, which cannot take the shape {tuple(value.shape)}. "
            "Give the module a new nn.Parameter instead, before its engine is made."
        )


def _data_id(tensor: Tensor) -> int:
    return Weight.of(tensor).assignments if has_partition(tensor) else sharing.address_of(tensor)


def note_shared(tensor: Tensor, data: object) -> None:
    """Note that `tensor` has got a copy of `data`, with which it would share memory in PyTorch."""
    source = data.source if isinstance(data, Alias) else getattr(data, "__dict__", {}).get(RECORD)
    if isinstance(source, Weight) and source.has_aliases and source.param is not tensor:
        source.note_shared_with(tensor)
        if has_partition(tensor):
            Weight.of(tensor).note_shared_with(source.param)


def weights_among(params: Iterable[Tensor]) -> list[Weight]:
    return [Weight.of(param) for param in params if has_partition(param)]


def all_weights() -> list[Weight]:
    return list(_all.values())


def note_update() -> None:
    """Note that an engine has written its partitions."""
    Sharded.updates += 1
    _lent.clear()


def compare_edits(more: Mapping[Rendezvous, Mapping[str, list[Fact]]]) -> set[str]:
    """The names of the weights that the ranks have edited differently, among all and `more`.

    All ranks call this, and serve the others' reads meanwhile.
    """
    names, every = set(), within()
    for each in every:
        for key in stamps_of(each).compare(each, COMPARISON, more.get(each, {})):
            if isinstance(servant := each.servants.get(key), Sharded):
                servant.is_torn = True
                names.add(servant.described)
            elif not key.startswith(_KEY):
                names.add(key)
    for each in every if len(every) > 1 else ():  # Only a split weight's replicas have compared it.
        names.update(*each.wait(COMPARISON, sorted(names)))
    return names


# Blocks in which the program has plain, gathered parameters.


@contextmanager
def block(weights: list[Weight], *, compares: bool = True) -> Iterator[None]:
    """Give these gathered weights their own class. Unless it `compares`, they all count as edited."""
    for weight in weights:
        weight.keep_edits_in_use()
        weight.blocks += 1
        weight.refresh_class()
    try:
        note_as_stored([weight for weight in weights if weight.blocks == 1 and compares])
        yield
    finally:
        for weight in weights:
            weight.blocks -= 1
            if not weight.blocks:
                weight.stored_digest, weight.stored_version = None, weight.param._version
            weight.refresh_class()


def note_as_stored(weights: Iterable[Weight]) -> None:
    """Note that the gathered values of those that are in a block are the partitions'."""
    for weight in (each for each in weights if each.blocks):
        weight.stored_digest = None if (whole := weight.whole()) is None else digest(whole)
        weight.refresh_class()


def store_edits(weights: Iterable[Weight], *, are_agreed: bool = False) -> None:
    """Write to the partitions what has been done to gathered weights unseen."""
    wholes = {}
    for weight in weights:
        if not weight.blocks:
            weight.keep_edits_in_use()
        elif (whole := weight.whole_to_store()) is not None:
            wholes[weight] = whole
    before = {weight: weight.stored_digest for weight in wholes if weight.stored_digest is not None}
    digests = {weight: digest(wholes[weight]) for weight in before}
    changes = as_numbers([digests[weight] - was for weight, was in before.items()])
    unchanged = {weight for weight, change in zip(digests, changes, strict=True) if not change}
    for weight, whole in wholes.items():
        if weight not in unchanged:
            weight.write(whole, is_agreed=are_agreed or not weight.is_real)
            weight.stored_digest = digests.get(weight)
        weight.is_torn &= not are_agreed


@contextmanager
def storing_from(modifiers: Mapping[Weight, int]) -> Iterator[None]:
    """Store the values that one rank of each weight's group has gathered. They are released within."""
    scattered = {weight for weight in modifiers if weight.stored_digest is None and weight.blocks == 1}
    for weight, rank in modifiers.items():
        if weight in scattered:  # It counts as edited anyway, so a rank needs only its shard.
            weight.take_from(rank, weight.whole_to_store())
        elif (whole := weight.whole_to_store()) is not None:
            broadcast(whole, weight.group, rank)
    store_edits([weight for weight in modifiers if weight not in scattered], are_agreed=True)
    yield
    for weight in scattered:
        weight.after_write()  # The release has made hpZ's copy from what this rank had gathered.
