"""A count of steps for each parameter, inside a flat master tensor that has one state.

The moments stay in the master's state, as DeepSpeed saves them. Once its parameters have missed different
updates, each *cohort* that has had the same ones gets an entry of its own in `optimizer.state`, under a tuple
of its indices. That holds its counts, and an empty tensor for each moment. Parameters in no cohort have no
state yet. The optimizer is then shown *runs*: views of the master, each within one cohort.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsdecouple.errors import UnsupportedError
from dsdecouple.optimizers.states import State
from dsdecouple.shards import Master

Indices = tuple[int, ...]
# By name, since beside a tensor of one element these look like its moments.
_COUNTS = ("step", "mu_product", "mu", "eta")
_SPARE = slice(0, 0)
LONGEST_RUN = (1 << 31) - (1 << 20)
"""The most elements in a run. apex's launcher, as FusedLion has it, keeps sizes and offsets in an int."""


class Cohort(NamedTuple):
    """Parameters of one master that have had the same updates, and their step counts."""

    indices: Indices
    counts: State


def is_moment(key: str, value: object, shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.shape == shape and key not in _COUNTS


def is_placeholder(value: object) -> bool:
    """Whether this is the empty tensor that stands for a moment in a cohort's counts."""
    return isinstance(value, Tensor) and not value.numel()


def counts_of(state: Mapping[str, Any], shape: torch.Size) -> State:
    return {
        key: value.new_empty(0) if is_moment(key, value, shape) else _copied(value)
        for key, value in state.items()
    }


def copy_of(counts: State) -> State:
    return {key: _copied(value) for key, value in counts.items()}


def entries_in(optimizer: Any) -> list[Indices]:
    return [key for key in dict.keys(optimizer.state) if type(key) is tuple]


class Cohorts:
    """The cohorts of one master. `keys` are its entries in the state. Changes take effect in `store()`."""

    def __init__(self, optimizer: Any, master: Master, keys: Iterable[Indices]) -> None:
        self.optimizer, self.master, self._keys = optimizer, master, sorted(keys)
        self._slots = {slot.index: slot for slot in master.slots}
        flat, everyone = optimizer.state.get(master.tensor), tuple(master.indices)
        if not flat:  # The loop may have cleared it.
            self.all = [Cohort(everyone, {})]
        elif not self._keys:
            self.all = [Cohort(everyone, counts_of(flat, master.tensor.shape))]
        else:
            self.all = [Cohort(key, optimizer.state[key]) for key in self._keys]
            started = {index for key in self._keys for index in key}
            if rest := tuple(index for index in everyone if index not in started):
                self.all.append(Cohort(rest, {}))

    def split_off(self, chosen: Collection[int]) -> list[Cohort]:
        """Split these parameters off from their cohorts, and return the cohorts that they then make up."""
        inside, outside = [], []
        for indices, counts in self.all:
            if own := tuple(index for index in indices if index in chosen):
                inside.append(Cohort(own, counts))
            if rest := tuple(index for index in indices if index not in chosen):
                outside.append(Cohort(rest, copy_of(counts) if own else counts))
        self.all = inside + outside
        return inside

    @contextmanager
    def runs_of(self, cohort: Cohort, gradient: Tensor | None) -> Iterator[list[Tensor]]:
        """Give a cohort's views of the master, each with its gradient and its optimizer state.

        A rank that has no part of the cohort gets a spare run of zeros, so that all ranks know all counts.
        It is not empty, since apex's launcher then drops the other tensors or writes past its table.
        """
        state, flat = self.optimizer.state, self.master.tensor.detach()
        spans = self._spans(cohort) or [_SPARE]
        runs = [_run(flat, span).requires_grad_() for span in spans]
        for run, span in zip(runs, spans, strict=True):
            run.grad = None if gradient is None else _run(gradient, span)
            state[run] = {
                key: _run(state[self.master.tensor][key], span) if is_placeholder(value) else _copied(value)
                for key, value in cohort.counts.items()
            }
        try:
            yield runs
            for run, span in zip(runs, spans, strict=True):
                moments = {
                    key: value for key, value in state[run].items() if is_moment(key, value, run.shape)
                }
                targets = [self._moment(key, value.dtype)[span] for key, value in moments.items()]
                if span is not _SPARE:
                    _write_back([flat[span], *targets], [run, *moments.values()])
            cohort.counts.clear()
            cohort.counts.update(counts_of(state[runs[-1]], runs[-1].shape))  # FusedAdam counts only there.
        finally:
            for run in runs:
                state.pop(run, None)

    def set_state(self, index: int, state: Mapping[str, Any], shape: torch.Size) -> State:
        """Take this rank's part of a parameter's whole moments. Returns its counts, for `regroup()`."""
        slot = self._slots.get(index)
        for key, value in state.items():
            if is_moment(key, value, shape):
                moment = self._moment(key, None if value.is_floating_point() else value.dtype)
                if moment.dim() != 1:  # It is one parameter's, and may have any memory format.
                    moment.copy_(value)
                elif slot is not None:
                    part = value.reshape(-1).narrow(0, slot.start, slot.numel)
                    moment.narrow(0, slot.offset, slot.numel).copy_(part)
            elif isinstance(value, Tensor) and value.numel() > 1:
                raise UnsupportedError(
                    f"An elementwise optimizer's state has a {key!r} that is not shaped like its parameter, "
                    "so DeepSpeed cannot partition it. Give it the parameter's shape, or delete the state."
                )
        return counts_of(state, shape)

    def regroup(self, counts: Mapping[int, State]) -> None:
        kept = len(self.split_off(counts))
        self.all[:kept] = [Cohort((index,), own) for index, own in counts.items()]

    def store(self) -> None:
        state, tensor = self.optimizer.state, self.master.tensor
        for key in self._keys:
            state.pop(key, None)
        alike: dict[object, tuple[list[int], State]] = {}
        for indices, counts in self.all:
            if counts:
                alike.setdefault(signature_of(counts), ([], counts))[0].extend(indices)
        cohorts = [Cohort(tuple(sorted(indices)), counts) for indices, counts in alike.values()]
        if not cohorts:
            state.pop(tensor, None)
            return
        set_master_counts(state[tensor], cohorts[0].counts)
        if len(cohorts[0].indices) < len(self.master.indices):
            state.update(cohorts)

    def _spans(self, cohort: Cohort) -> list[slice]:
        spans: list[slice] = []
        slots = (self._slots[index] for index in cohort.indices if index in self._slots)
        for slot in sorted(slots, key=lambda slot: slot.offset):
            start = spans.pop().start if spans and spans[-1].stop == slot.offset else slot.offset
            spans.append(slice(start, slot.offset + slot.numel))
        return [
            slice(start, min(start + LONGEST_RUN, span.stop))
            for span in spans
            for start in range(span.start, span.stop, LONGEST_RUN)
        ]

    def _moment(self, key: str, dtype: torch.dtype | None) -> Tensor:
        flat = self.optimizer.state[self.master.tensor]
        if not isinstance(flat.get(key), Tensor):
            flat[key] = torch.zeros_like(self.master.tensor, dtype=dtype)
        moment: Tensor = flat[key]
        return moment


def set_master_counts(flat: State, counts: State) -> None:
    """Give a master's state the counts of this cohort."""
    flat.update(
        {key: value for key, value in counts.items() if not is_placeholder(value) and value is not None}
    )
    for key in counts:
        flat.setdefault(key, None)


def steps_of(counts: State) -> float:
    return float(counts.get("step", 0))


def signature_of(counts: State) -> object:
    """A key that is equal for cohorts that can be merged. It takes no host sync for a count on a device."""
    if any(isinstance(value, Tensor) and value.numel() and not value.is_cpu for value in counts.values()):
        return id(counts)
    plain = {key: value.tolist() if isinstance(value, Tensor) else value for key, value in counts.items()}
    return repr(sorted(plain.items()))


def _run(flat: Tensor, span: slice) -> Tensor:
    # Two elements, so that a spare run's moments do not look like counts.
    return flat.new_zeros(2) if span is _SPARE else flat[span]


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _write_back(targets: list[Tensor], values: list[Tensor]) -> None:
    """Copy back values that the optimizer has put in other tensors, which may be each other, as in a swap."""
    pairs = zip(targets, values, strict=True)
    for target, copy in [(a, b.detach().clone()) for a, b in pairs if a.data_ptr() != b.data_ptr()]:
        target.copy_(copy)


@contextmanager
def staying_in_place(master: Tensor, optimizer: Any) -> Iterator[None]:
    """Keep a master in its memory even if the optimizer replaces it, since DeepSpeed has views of it."""
    data = master.data
    yield
    if master.data_ptr() != data.data_ptr():
        state = optimizer.state.get(master, {})
        state.update({key: _copied(value) for key, value in state.items()})
        master.data = data.copy_(master.data)
