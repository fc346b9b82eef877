"""What a piece of code costs on a device."""

import contextlib
from collections import Counter

active = []


class Counts:
    """`sites` has, for each kind, the operation and the call site of each occurrence."""

    def __init__(self):
        self.sites = {"syncs": [], "operations": [], "collectives": []}
        self.unordered = []
        self.stock_races = set()  # By their names in `stock_races.py`. They are not among `races`.

    @property
    def syncs(self):
        """How often the host waited: to read a value, in a blocking copy either way, or in `synchronize`."""
        return len(self.sites["syncs"])

    @property
    def operations(self):
        """Kernels and copies. A foreach operation is one, and views and `empty` are none."""
        return len(self.sites["operations"])

    @property
    def collectives(self):
        return len(self.sites["collectives"])

    @property
    def races(self):
        return len(self.unordered)

    def where(self, kind):
        """For a failure's message: the sites of "syncs", "operations", "collectives" or "races"."""
        if kind == "races":
            return tally(map(str, self.unordered), "\n\n")
        return tally((f"{operation} at {site}" for operation, site in self.sites[kind]), "\n")

    def __repr__(self):
        kinds = (*self.sites, "races")
        return f"Counts({', '.join(f'{kind}={getattr(self, kind)}' for kind in kinds)})"


@contextlib.contextmanager
def counting():
    """Counts on this rank, also what autograd's threads do."""
    counts = Counts()
    active.append(counts)
    try:
        yield counts
    finally:
        active.remove(counts)


def note(kind, operation, site):
    for counts in active:
        counts.sites[kind].append((operation, site))


def tally(texts, separator):
    return separator.join(f"{count} x {text}" for text, count in Counter(texts).most_common())
