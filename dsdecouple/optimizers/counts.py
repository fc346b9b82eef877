"""Tracks what a step changes beside each parameter's state: counts and flags in groups and attributes."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from numbers import Number
from typing import Any, TypeAlias

import torch
from torch import Tensor

from dsdecouple.optimizers.groups import nested

Table: TypeAlias = dict[str, Any]
"""A parameter group, or the attributes of an optimizer."""
Report: TypeAlias = list[tuple[int, Table]]
"""For each table, how much a call had to do with it, and the scalars that it changed there."""

TRUST_RATIOS = "lamb_coeffs"
"""FusedLamb's list of trust ratios, which each step fills anew with one for each tensor, and never reads."""
_NOT_COUNTS = frozenset({"params", "param_names", "param_groups", "state", "defaults", TRUST_RATIOS})
_ABSENT: Any = object()


def tables_of(optimizer: Any) -> list[tuple[Table, Sequence[Table]]]:
    """The attributes and groups of an optimizer and those that it wraps, each with the groups it is about."""
    found: dict[int, tuple[Table, Sequence[Table]]] = {}
    for each in nested(optimizer):
        found[id(each)] = vars(each), each.param_groups
        found.update((id(group), (group, [group])) for group in each.param_groups)
    return list(found.values())


def is_own(key: str) -> bool:
    """Whether this key of a table may hold a count or a setting of the optimizer's."""
    return key not in _NOT_COUNTS and not key.startswith(("_optimizer_", "_dsdecouple"))


def entries_of(table: Table) -> Iterator[tuple[str, Any]]:
    return ((key, value) for key, value in table.items() if _is_entry(key, value))


def _is_entry(key: str, value: object) -> bool:
    return is_own(key) and not callable(value)


def is_scalar(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Number | str | None)


def scalars_of(optimizer: Any) -> list[Table]:
    """Copies on the host of the scalar counts and settings in each of an optimizer's tables."""
    return [
        {key: _on_host(value) for key, value in entries_of(table) if _is_setting(value)}
        for table, _ in tables_of(optimizer)
    ]


def set_scalars(optimizer: Any, scalars: Sequence[Table]) -> None:
    for (table, _), values in zip(tables_of(optimizer), scalars, strict=True):
        for key, value in values.items():
            _set(table, key, value)


class Snapshot:
    """The values in an optimizer's groups and attributes at one moment, to compare with or to restore."""

    def __init__(self, optimizer: Any) -> None:
        self.tables = tables_of(optimizer)
        self._saved = [
            {key: (value, _contents(value)) for key, value in entries_of(table)} for table, _ in self.tables
        ]

    def changed(self) -> list[list[str]]:
        """The keys in each table whose values have changed since the snapshot."""
        return [
            [
                key
                for key, value in table.items()
                if not (key in saved and _is_as_saved(value, *saved[key])) and _is_entry(key, value)
            ]
            for (table, _), saved in zip(self.tables, self._saved, strict=True)
        ]

    @torch.no_grad()
    def restore(self, keys: Sequence[Sequence[str]]) -> None:
        """Restore these keys of each table in place, since schedulers and the program may hold the values."""
        for (table, _), saved, own in zip(self.tables, self._saved, keys, strict=True):
            for key in own:
                if key not in saved:
                    table.pop(key, None)
                    continue
                table[key], contents = saved[key]
                if isinstance(contents, Tensor):
                    table[key].copy_(contents)
                elif contents is not None:
                    table[key].clear()
                    (table[key].update if isinstance(contents, dict | set) else table[key].extend)(contents)


class OneStep:
    """Makes several calls on parts of the parameters count as one step: each starts from the same counts."""

    def __init__(self, optimizer: Any) -> None:
        self._before = Snapshot(optimizer)
        self.report: Report = [(-1, {}) for _ in self._before.tables]
        self.is_consistent = True
        """Whether every count has come out the same for different parameters."""

    def call(self, work: Callable[[], Any]) -> Any:
        tables = self._before.tables
        self._before.restore(self._before.changed())
        # An optimizer may count only for the groups that have a gradient.
        weights = [max(map(_involvement, groups), default=0) for _, groups in tables]
        result = work()
        changes = (
            {key: _on_host(table[key]) for key in keys if is_scalar(table[key])}
            for (table, _), keys in zip(tables, self._before.changed(), strict=True)
        )
        self.merge_report(list(zip(weights, changes, strict=True)))
        return result

    def merge_report(self, report: Report) -> None:
        """Merge in the report of a call, on this rank or another."""
        for position, (theirs, ours) in enumerate(zip(report, self.report, strict=True)):
            if theirs[0] > ours[0]:
                self.report[position] = theirs
            elif theirs[0] == ours[0] == 2:
                self.is_consistent &= theirs[1] == ours[1]

    def finish(self) -> None:
        tables = [table for table, _ in self._before.tables]
        changed = zip(tables, self._before.changed(), strict=True)
        self._before.restore([[key for key in keys if is_scalar(table[key])] for table, keys in changed])
        for table, (_, changes) in zip(tables, self.report, strict=True):
            for key, value in changes.items():
                _set(table, key, value)


def _involvement(group: Table) -> int:
    return bool(group["params"]) + any(param.grad is not None for param in group["params"])


def _is_setting(value: object) -> bool:
    return all(map(is_scalar, value)) if isinstance(value, tuple | list) else is_scalar(value)


def _on_host(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.copy(value)


@torch.no_grad()
def _set(table: Table, key: str, value: Any) -> None:
    if isinstance(table.get(key), Tensor) and isinstance(value, Tensor):
        table[key].copy_(value)
    else:
        table[key] = _on_host(value)


def _contents(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone() if is_scalar(value) else None
    return copy.copy(value) if isinstance(value, list | dict | set | deque) else None


def _is_as_saved(value: Any, saved: Any, contents: Any) -> bool:
    if value is not saved:
        return is_scalar(value) and type(value) is type(saved) and contents is None and bool(value == saved)
    if contents is None:
        return True
    if isinstance(contents, Tensor):
        return torch.equal(value, contents)
    if len(value) != len(contents):
        return False
    if isinstance(value, dict):
        return all(contents.get(key, _ABSENT) is item for key, item in value.items())
    return (
        value == contents
        if isinstance(value, set)
        else all(a is b for a, b in zip(value, contents, strict=True))
    )
