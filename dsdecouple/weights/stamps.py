"""Stamps: checksums of the edits that a tensor has had since the ranks last compared them.

Each rank applies an edit to its own shard, so one that only some make would leave a mixture.
"""

import weakref
import zlib
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from dsdecouple.errors import RankMismatchError, listing
from dsdecouple.rendezvous import Purpose, Rendezvous
from dsdecouple.weights.digests import as_numbers

Fact = str | Tensor
"""Something that has gone into an edit: words, or the digest of a tensor."""

COMPARISON = Purpose("an update, a save or a set-up")
_LONGEST = 64


class Stamps:
    """The stamps of one set of ranks, by the weight's key. They do not depend on which weights still live."""

    def __init__(self) -> None:
        self._facts: dict[str, list[Fact]] = {}

    def facts(self, key: str) -> list[Fact]:
        return self._facts.get(key, [])

    def note(self, key: str, facts: Sequence[Fact], *, replaces_last: bool = False) -> None:
        """Add to a stamp. No edit erases it, since its values may come from a gather of a mixture."""
        earlier = self.facts(key)[:-1] if replaces_last else self.facts(key)
        if len(earlier) > _LONGEST:
            earlier = [str(_checksums({key: earlier})[key])]
        self._facts[key] = [*earlier, *facts]

    def forget(self, key: str) -> None:
        self._facts.pop(key, None)

    def stamp(self, *keys: str) -> int:
        return zlib.crc32(repr(_checksums({key: self.facts(key) for key in keys})).encode())

    def compare(self, rendezvous: Rendezvous, purpose: Purpose, more: Mapping[str, list[Fact]]) -> set[str]:
        """Wait for the other ranks, and return the keys whose stamps differ. All stamps start anew."""
        own = dict(sorted(_checksums({**self._facts, **more}).items()))
        is_agreed = len(rendezvous.wait(purpose, zlib.crc32(repr(own).encode()))) == 1
        reports = [] if is_agreed else rendezvous.wait(purpose, own)
        self._facts.clear()
        return {key for one in reports for key in one if any(one[key] != each.get(key) for each in reports)}


def _checksums(facts: Mapping[str, Sequence[Fact]]) -> dict[str, int]:
    numbers = iter(as_numbers([fact for own in facts.values() for fact in own if isinstance(fact, Tensor)]))
    return {
        key: zlib.crc32(repr([fact if isinstance(fact, str) else next(numbers) for fact in own]).encode())
        for key, own in facts.items()
    }


_by_rendezvous: weakref.WeakKeyDictionary[Rendezvous, Stamps] = weakref.WeakKeyDictionary()


def stamps_of(rendezvous: Rendezvous) -> Stamps:
    if rendezvous not in _by_rendezvous:
        _by_rendezvous[rendezvous] = Stamps()
    return _by_rendezvous[rendezvous]


def edited_differently(names: Iterable[str]) -> RankMismatchError:
    return RankMismatchError(
        f"The ranks have not all made the same edits to {listing(sorted(names))}, and under ZeRO each keeps "
        "only a part of the result. Make each edit on every rank, with the same values and one seed, also "
        "load_state_dict() and a merge of adapters. To go on, load weights or a checkpoint on every rank."
    )
