"""Finds an optimizer's kind, by stepping copies of it on small stand-ins for all parameters.

One copy sees everything, as in PyTorch. The others see flat shards, or a few tensors, and must agree.
"""

import copy
import itertools
import math
import random
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import MethodType
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from dsdecouple.backend.params import full_shape
from dsdecouple.devices.collectives import before_collectives
from dsdecouple.optimizers import hooks, positions
from dsdecouple.optimizers.copies import SHARED, copy_of
from dsdecouple.optimizers.counts import OneStep, is_own, is_scalar, tables_of
from dsdecouple.optimizers.groups import (
    Groups,
    borrowed,
    lend,
    lend_each,
    nested,
    set_group_params,
    take_back,
)
from dsdecouple.optimizers.watching import Call, Traces, Watching

_LONGEST_SIDE = 8
_SAMPLE = 32  # Tensors that take the long trials.
_FEWEST_CALLS = 8  # Of a step on whole tensors. A call costs as much as there are groups, also empty ones.
_LEAST_RATE = 1e-2  # A warm-up starts at 0, which would hide everything.
# Sizes of gradients, which the tensors take in turn. A large one sets off any clip.
_SMALL, _LARGE, _HUGE, _UNEVEN = (1e-2,), (1e4,), (1e7,), (1e4, 1e-2, 1e-8)
# Their compiled kernels are elementwise, in DeepSpeed as in apex.
_KERNELS = {
    f"{kind}{name}" for kind in ("DeepSpeedCPU", "Fused") for name in ("Adagrad", "Adam", "Lion", "SGD")
}


class Trial(NamedTuple):
    """A sequence of trial steps."""

    sizes: tuple[tuple[float, ...], ...]
    """The magnitudes of the gradients at each step."""
    jump: int
    """What is added to every count after the second step."""


_LATE = 2**7 * 3**3 * 5**4 * 7  # Past any warm-up, and a multiple of most periods.
_LONG_TRIALS = [Trial((*[_SMALL] * 5, _LARGE), _LATE - 4), Trial((_UNEVEN, _SMALL, _LARGE, _UNEVEN), 0)]
_SHORT_TRIAL = Trial((_SMALL, _LARGE, _HUGE), _LATE - 3)


class _Shard(NamedTuple):
    group: int
    places: Tensor
    """The positions of its elements among those of all stand-ins."""
    tensor: Tensor


class ProbeError(Exception):
    """Why an optimizer has failed a check, in words that complete "because ..."."""


class Probe:
    """Runs one trial on copies of an optimizer.

    Its checks raise if the optimizer does not pass them, with any exception that the optimizer raises.
    """

    def __init__(self, groups: Groups, trained: list[Tensor], device: torch.device, trial: Trial) -> None:
        self._groups, self._params, self._device, self._trial = groups, trained, device, trial
        self._shapes = [_small(full_shape(param)) for param in trained]
        self._full_shapes = {full_shape(param) for param in trained}
        self._sizes = [shape.numel() for shape in self._shapes]
        self._expected: tuple[Tensor, Tensor, list[Any]]
        self.state_keys: set[str] = set()
        """The keys in a parameter's state after `run_whole()`."""

    def run_whole(self) -> None:
        """Step on all tensors at once, as the reference for `check_per_tensor` and `check_elementwise`."""
        groups = self._copy()
        held = [leaf.clone() for leaf in _leaves(groups.optimizer) if not is_scalar(leaf)]

        def step(weights: Tensor, grads: Tensor) -> Tensor:
            lend_each(self._params, zip(self._cut(weights), self._cut(grads), strict=True))
            groups.use_only_params(self._params)
            groups.optimizer.step()
            return torch.cat([take_back(param).reshape(-1) for param in self._params])

        drawn = _random_states(self._device)
        with _refusing_collectives(of_any_kind=self._trial is not _SHORT_TRIAL):
            self._expected = self._run(groups.optimizer, step)
        states = (own for own in groups.optimizer.state.values() if isinstance(own, dict))
        self.state_keys = {key for own in states for key, value in own.items() if value is not None}
        if _random_states(self._device) != drawn:
            raise ProbeError("it draws random numbers")
        if not self._expected[1].isfinite().all():
            raise ProbeError("its trial steps were not finite")
        if not _are_equal(held, [leaf for leaf in _leaves(groups.optimizer) if not is_scalar(leaf)]):
            raise ProbeError("it keeps tensors outside its state")
        if not all(isinstance(key, Tensor) for each in nested(groups.optimizer) for key in each.state):
            raise ProbeError("it has a state that belongs to no parameter")

    def check_steps(self) -> None:
        with suppress(ProbeError):
            self.run_whole()

    def check_per_tensor(self) -> None:
        groups, splits = self._copy(), _splits(len(self._params), len(self._trial.sizes))

        def step(weights: Tensor, grads: Tensor) -> Tensor:
            one, results, grad_of = OneStep(groups.optimizer), self._cut(weights), self._cut(grads)
            for bucket in next(splits):
                params = [self._params[at] for at in bucket]
                lend_each(params, ((results[at], grad_of[at]) for at in bucket))
                groups.use_only_params(params)
                one.call(groups.optimizer.step)
                for at, param in zip(bucket, params, strict=True):
                    results[at] = take_back(param).reshape(-1)
            one.finish()
            if not one.is_consistent:
                raise ProbeError("the values in its groups depend on the tensors")
            return torch.cat(results)

        _, actual, leaves = self._run(groups.optimizer, step)
        if not torch.equal(actual, self._expected[1]) or not _are_equal(leaves, self._expected[2]):
            raise ProbeError("one tensor's update depends on the others")

    def check_elementwise(self) -> None:
        groups = self._copy()
        optimizer = groups.optimizer
        if len(nested(optimizer)) > 1 or any(optimizer.state.values()):
            raise ProbeError("it wraps another optimizer, or starts with a state for each parameter")
        numbers = dict(
            zip(map(id, self._params), torch.arange(sum(self._sizes)).split(self._sizes), strict=True)
        )
        flats = [
            (position, torch.cat(own).to(self._device))
            for position, params in enumerate(groups.params)
            if (own := [numbers[id(param)] for param in params if id(param) in numbers])
        ]
        calls = defaultdict(list)  # No call has both halves of a group, or two groups in a row.
        for number, (position, flat) in enumerate(flats):
            for half, places in enumerate(flat.chunk(2) if len(flat) else ()):
                shard = torch.empty_like(places, dtype=torch.float32)
                calls[number % 2, half].append(_Shard(position, places, shard))
        shards = [shard for own in calls.values() for shard in own]

        def step(weights: Tensor, grads: Tensor) -> Tensor:
            one, results = OneStep(optimizer), torch.empty_like(weights)
            for own in calls.values():
                for _, places, shard in own:
                    lend(shard, weights[places], grads[places])
                _use_shards(optimizer, own)
                one.call(watched_step)
                for _, places, shard in own:
                    results[places] = shard
            one.finish()
            return results

        def watched_step() -> None:
            with Watching(after=_refuse_looks):
                optimizer.step()

        start, expected, leaves = self._expected
        _, actual, own_leaves = self._run(optimizer, step)
        change = (expected - start).abs()
        # Vectorized kernels round the end of a tensor differently.
        slack = 1e-5 * (change + change.mean(1, keepdim=True)) + 5e-7 * start.abs()
        if not ((actual - expected).abs() <= slack).all() or not _are_equal(own_leaves, leaves):
            raise ProbeError("it updates a flat shard differently")
        for _, _, shard in shards:
            values = optimizer.state[shard].values()
            moments = [value for value in values if not is_scalar(value)]
            if not all(type(moment) is Tensor and moment.shape == shard.shape for moment in moments):
                raise ProbeError("its state is not of plain tensors that are shaped like its parameters")
        self._check_skips_missing_grads(optimizer, shards)
        if self._trial is not _SHORT_TRIAL:
            self._check_is_watched(optimizer, shards)

    def needs_closure(self) -> bool:
        """Whether `step(closure)` does more than `closure()` and then `step()`."""

        def results(*, passes_it: bool) -> Tensor:
            def step(weights: Tensor, grads: Tensor) -> Tensor:
                def closure() -> Tensor:
                    for param, start, grad in zip(
                        self._params, *map(self._cut, (weights, grads)), strict=True
                    ):
                        lend(param, param.data, grad + (param.detach() - start))
                    return weights.new_full((), 0.5)

                lend_each(self._params, zip(self._cut(weights), self._cut(grads), strict=True))
                groups.optimizer.step(*[closure] * passes_it)
                return torch.cat([take_back(param).reshape(-1) for param in self._params])

            with self.isolated(), _refusing_collectives(of_any_kind=True):
                groups = self._copy()
                return self._run(groups.optimizer, step)[1]

        with_it = None
        try:
            with_it = results(passes_it=True)
            return not torch.equal(with_it.nan_to_num(), results(passes_it=False).nan_to_num())
        except Exception:  # One that fails either way cannot be tried.
            return with_it is not None

    def _check_skips_missing_grads(self, optimizer: Any, shards: list[_Shard]) -> None:
        """Raise if the optimizer changes a parameter with no gradient, which the layer would not pass it."""
        _use_shards(optimizer, shards)
        idle = shards[-1].tensor
        idle.grad = None
        before = copy.deepcopy([idle, *optimizer.state[idle].values()])
        with suppress(AttributeError, TypeError):  # It takes every gradient for granted.
            optimizer.step()
        if not _are_equal([idle, *optimizer.state[idle].values()], before):
            raise ProbeError("it also changes a parameter that has no gradient")

    def _check_is_watched(self, optimizer: Any, shards: list[_Shard]) -> None:
        """Raise if the update happens in unknown compiled code.

        A kernel may take a norm that has no effect on the stand-ins, as LAMB's does within its bounds.
        """
        if not _KERNELS.isdisjoint(cls.__name__ for cls in type(optimizer).__mro__):
            return
        tensors = [shard.tensor for shard in shards]
        before, grads = ([tensor.clone() for tensor in tensors] for _ in range(2))
        lend_each(tensors, zip((tensor.data for tensor in tensors), grads, strict=True))
        traces = Traces(grads)
        with Watching(after=traces.note):
            optimizer.step()
        if any(new not in traces and not new.equal(old) for new, old in zip(tensors, before, strict=True)):
            raise ProbeError("its update is in compiled code, which may look at whole tensors")

    def _copy(self) -> Groups:
        def shrink(tensor: Tensor) -> Tensor:
            small = tensor.detach()[tuple(map(slice, _small(tensor.shape)))]
            return small.to(self._device, torch.float32 if small.is_floating_point() else None, copy=True)

        groups = copy_of(self._groups, self._full_shapes, shrink)
        groups.use_only_params(self._params)
        for table, _ in tables_of(groups.optimizer):
            if "params" in table and table.get("lr") is not None:
                table["lr"] = table["lr"] + max(_LEAST_RATE - float(table["lr"]), 0.0)
        if callable(train := getattr(groups.optimizer, "train", None)):
            train()  # A schedule-free optimizer refuses to step otherwise.
        return groups

    def _run(
        self, optimizer: Any, step: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, list[Any]]:
        """Take the trial's steps.

        Returns the weights before and after each, and the optimizer's last values.
        """
        generator, starts, results, earlier = torch.Generator().manual_seed(0), [], [], {}
        for number, sizes in enumerate(self._trial.sizes):
            drawn = torch.randn(2, sum(self._sizes), generator=generator, dtype=torch.float32, device="cpu")
            for grad, size in zip(drawn[1].split(self._sizes), itertools.cycle(sizes)):
                grad.mul_(size)
            weights, grads = drawn.to(self._device)
            starts.append(weights)
            with positions.as_given(optimizer):
                results.append(step(weights.clone(), grads).detach())
            if number == 0:
                earlier = {(id(table), key): float(table[key]) for table, key in _numbers(optimizer)}
            for table, key in _numbers(optimizer) if number == 1 else ():
                if float(table[key]) - 1 == earlier.get((id(table), key)):
                    table[key] = table[key] + self._trial.jump
        return torch.stack(starts), torch.stack(results), list(_leaves(optimizer))

    def _cut(self, flat: Tensor) -> list[Tensor]:
        # Copies, since a kernel's rounding can depend on alignment.
        return [
            part.view(shape).clone()
            for part, shape in zip(flat.split(self._sizes), self._shapes, strict=True)
        ]

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Isolate a check, so that it leaves the parameters and the random generators as they were."""
        device, is_host = self._device, self._device.type == "cpu"
        python, of_numpy = random.getstate(), numpy.random.get_state()
        with (
            torch.random.fork_rng([] if is_host else [device], device_type=device.type),
            torch.compiler.set_stance("force_eager"),
            torch.autocast(device.type, enabled=False),
            warnings.catch_warnings(),
            hooks.silenced(),
            borrowed(param for own in self._groups.params for param in own),
        ):
            warnings.simplefilter("ignore")
            try:
                yield
            finally:
                random.setstate(python)
                numpy.random.set_state(of_numpy)


def probes_for(groups: Groups, trained: list[Tensor], device: torch.device) -> list[Probe]:
    """The probes to run: the long trials on a sample of the tensors, and a short one on all of them."""
    sample = _sample(groups, trained)
    probes = [Probe(groups, sample, device, trial) for trial in _LONG_TRIALS]
    return probes if len(sample) == len(trained) else [*probes, Probe(groups, trained, device, _SHORT_TRIAL)]


def _sample(groups: Groups, trained: list[Tensor]) -> list[Tensor]:
    """A sample with tensors of every sort: by dimensions, attributes and the switches in their groups."""
    switches = {}
    for group, own in zip(groups.optimizer.param_groups, groups.params, strict=True):
        flags = [(key, value) for key, value in group.items() if isinstance(value, bool | int | str | None)]
        flags += [(key, 0 < value < math.inf) for key, value in group.items() if isinstance(value, float)]
        switches.update(dict.fromkeys(map(id, own), frozenset(flags)))
    sorts = defaultdict(list)
    for at, param in enumerate(trained):
        # Not DeepSpeed's attributes, which differ between ranks.
        names = frozenset(name for name in vars(param) if not name.startswith("_"))
        sorts[len(full_shape(param)), names, switches.get(id(param))].append(at)
    in_turn = (at for each in itertools.zip_longest(*sorts.values()) for at in each if at is not None)
    return [trained[at] for at in sorted(itertools.islice(in_turn, _SAMPLE))]


def _splits(count: int, steps: int) -> Iterator[list[list[int]]]:
    """Buckets of the numbers below `count` for each step, by one of their two digits in turn.

    So any two are apart in one of the last two steps, and neighbours in the last, whose gradients are large.
    """
    base = max(_FEWEST_CALLS, math.ceil(math.sqrt(count)))
    for remaining in reversed(range(steps)):
        unit = base if remaining % 2 and base < count else 1
        buckets = defaultdict(list)
        for number in range(count):
            buckets[number // unit % base].append(number)
        yield list(buckets.values())


def _use_shards(optimizer: Any, shards: list[_Shard]) -> None:
    by_group: list[list[Tensor]] = [[] for _ in optimizer.param_groups]
    for shard in shards:
        by_group[shard.group].append(shard.tensor)
    set_group_params(optimizer, by_group)


def _random_states(device: torch.device) -> tuple[object, ...]:
    on_device = [] if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device).tolist()
    _, keys, *rest = numpy.random.get_state()
    return torch.get_rng_state().tolist(), on_device, random.getstate(), list(keys), rest


def _small(shape: torch.Size) -> torch.Size:
    return torch.Size(min(side, _LONGEST_SIDE) for side in shape)


@contextmanager
def _refusing_collectives(*, of_any_kind: bool) -> Iterator[None]:
    """Make any collective inside raise a `ProbeError`.

    Some are torch functions, depending on the release. To watch for those slows every operation down.
    """

    def refuse(*_args: object, **_kwargs: object) -> None:
        raise ProbeError("it communicates")

    def refuse_function(call: Call) -> None:
        if call.module.startswith("torch.distributed"):
            refuse()

    with before_collectives(refuse), Watching(before=refuse_function) if of_any_kind else nullcontext():
        yield


def _refuse_looks(call: Call, result: object) -> None:
    if call.looks_beyond_elements(result):
        raise ProbeError(f"it calls {call.name} on whole tensors")


def _numbers(optimizer: Any) -> list[tuple[dict[str, Any], str]]:
    tables = [table for table, _ in tables_of(optimizer)]
    tables += [own for each in nested(optimizer) for own in getattr(each, "state", {}).values()]
    unique = {id(table): table for table in tables if isinstance(table, dict)}
    return [
        (table, key)
        for table in unique.values()
        for key, value in table.items()
        if type(value) in (int, float) or (isinstance(value, Tensor) and value.numel() == 1)
    ]


def _leaves(optimizer: Any) -> Iterator[Any]:
    """The scalars and tensors in its groups and attributes, and in the objects that those hold."""
    seen = set(map(id, nested(optimizer)))

    def walk(value: object) -> Iterator[Any]:
        if isinstance(value, (MethodType, *SHARED)) or id(value) in seen:
            return
        if isinstance(value, Tensor) or is_scalar(value):
            yield value
        elif isinstance(value, dict | list | tuple | deque):
            for item in value.values() if isinstance(value, dict) else value:
                yield from walk(item)
        elif hasattr(value, "__dict__"):
            seen.add(id(value))
            yield from walk(vars(value))

    for table, _ in tables_of(optimizer):
        yield from walk([table[key] for key in sorted(filter(is_own, table))])


def _are_equal(ours: list[Any], theirs: list[Any]) -> bool:
    return len(ours) == len(theirs) and all(
        torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a == b
        for a, b in zip(ours, theirs, strict=True)
    )
