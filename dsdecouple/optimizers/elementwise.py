"""The view for an optimizer that treats each element by itself: this rank's flat master weights."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Adagrad
from torch.utils._pytree import tree_map_only

from dsdecouple.backend.params import full_shape
from dsdecouple.errors import UnsupportedError
from dsdecouple.gradients.gathering import gather
from dsdecouple.gradients.moving import Moving
from dsdecouple.optimizers import hooks
from dsdecouple.optimizers.cohorts import (
    LONGEST_RUN,
    Cohorts,
    Indices,
    copy_of,
    entries_in,
    is_placeholder,
    set_master_counts,
    signature_of,
    staying_in_place,
    steps_of,
)
from dsdecouple.optimizers.counts import OneStep
from dsdecouple.optimizers.groups import set_group_params
from dsdecouple.optimizers.handover import hand_over
from dsdecouple.optimizers.kinds import Source
from dsdecouple.optimizers.states import State, WatchedParams, has_stepped, placed
from dsdecouple.optimizers.view import Record, View, master_views
from dsdecouple.optimizers.watching import Call, Watching, following, storage_of
from dsdecouple.overrides import Stock, intercept, overridden, while_alive
from dsdecouple.shards import Master, Shard

_BATCH = 1 << 24  # Elements. One call takes this many masters, and their gradients exist at once.
_SHAPES = ("shape", "size", "dim", "ndim", "ndimension")

Part = tuple[Master, list[Tensor]]
"""A master itself, or the runs of one of its cohorts."""


class ElementwiseView(View):
    """A view in which each rank steps its own masters, with a count for each parameter (see `cohorts`)."""

    has_deepspeed_layout = True
    _has_gradients = False
    """The masters' `.grad` is ready."""
    _shows_masters = False
    _is_wrapped = False
    """In this update, the program has its own wrapper around the optimizer's `step`."""
    _one_step: OneStep | None = None
    """What makes this update's calls count as one, unless the optimizer is known to count in its state."""

    def open(self) -> None:
        super().open()
        for each in {self.optimizer, self.store.inner_optimizer}:
            for name in ("state_dict", "load_state_dict"):
                self._cleanup.callback(intercept(each, name, while_alive(self, ElementwiseView._on_masters)))

    def _on_masters(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        if self.is_in_call:
            return stock(*args, **kwargs)
        with self.showing_masters():
            result = stock(*args, **kwargs)
        self._watch_state()  # A load replaces it.
        return result

    @property
    def batch_size(self) -> int:
        return sys.maxsize if self._has_gradients or self._is_wrapped else _BATCH

    @contextmanager
    def stepping(self) -> Iterator[None]:
        store = self.store
        with self.calling(), hooks.silenced(self.optimizer, *store.inner_optimizers):
            self._is_wrapped = hooks.has_foreign_wrapper(self.optimizer)
            self._one_step = None if self.choice.source is Source.KNOWN else OneStep(self.optimizer)
            for optimizer in store.inner_optimizers:
                self._use_parts(optimizer, ())
            yield
            if self._one_step is not None:
                self._one_step.finish()
            store.masters.relink_moments()

    def step(self, batch: Sequence[Master]) -> None:
        used = self.store.gradients.with_gradient
        batch = [master for master in batch if not used.isdisjoint(master.indices)]
        if self._has_gradients:
            self._step_on_gradients(batch)
            return
        handover = hand_over(self.store, batch, self._unobserved_among(batch))
        for shortcut in handover.shortcuts:
            self.steps_begun += 1
            shortcut()
        with self._holding(handover.gradients):
            self._step_on_gradients(list(handover.gradients))

    @contextmanager
    def holding_gradients(self) -> Iterator[None]:
        """Keep the gradient in the masters' `.grad` for the update within, and for its post hooks."""
        gradients = self.store.gradients
        gradients.collect()
        used = [each for each in self.store.masters if not gradients.with_gradient.isdisjoint(each.indices)]
        with overridden(self, _has_gradients=True), self._holding(hand_over(self.store, used).gradients):
            yield

    @contextmanager
    def showing_masters(self) -> Iterator[None]:
        """Put the masters in the groups, as the keys of the optimizer's state."""
        before = [group["params"] for group in self.store.inner_optimizer.param_groups]
        self._use_masters()
        try:
            with overridden(self, _shows_masters=True):
                yield
        finally:  # With whatever the program has added since the last update.
            for group, params in zip(self.store.inner_optimizer.param_groups, before, strict=False):
                group["params"] = params

    @property
    def shows_params(self) -> bool:
        return super().shows_params and not self._shows_masters

    def hand_on(self) -> Callable[[Any], Collection[Tensor]]:
        store = self.store
        with self.calling():
            states = self._counts(range(len(store.params)))
            counts = {store.params[at]: tree_map_only(Tensor, Tensor.cpu, own) for at, own in states.items()}
            moments = {
                key: Moving.of_runs(store, self._runs(key), having) for key, having in _by_moment(states)
            }
            self._take_entries()
            for master in store.masters:
                store.masters.optimizer_of(master).state.pop(master.tensor, None)

        def give(successor: ElementwiseView) -> list[Tensor]:
            known = {store.index_of[id(p)]: own for p, own in counts.items() if id(p) in store.index_of}
            for key, moving in moments.items():  # One at a time, so that only one exists twice.
                successor.assign((index, known[index] | {key: whole}) for index, whole in moving.wholes())
            successor.assign(each for each in known.items() if not any(map(is_placeholder, each[1].values())))
            return [param for param in counts if id(param) not in store.index_of]

        return give

    def guarding(self, what: str) -> AbstractContextManager[object]:
        """Raise if the program's code within takes what is in the groups for whole tensors."""
        if self.store.masters.are_whole or self.choice.source is Source.DECLARED:
            return nullcontext()
        optimizer, looks = self.store.inner_optimizer, list[Call]()
        shown = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        shown += [tensor.grad for tensor in shown if tensor.grad is not None]
        shown += [
            each
            for state in dict.values(optimizer.state)
            for each in state.values()
            if isinstance(each, Tensor)
        ]
        storages = set(map(storage_of, shown))

        def judge(call: Call, result: object) -> None:
            # Code that only logs moves no weight. A look at a shape may have decided against a write.
            if call.looks_beyond_elements(result) and call.is_the_programs():
                looks.append(call)
                if call.name in _SHAPES:
                    raise self._sees_too_little(what, call)
                self._warn(f"{self._sees_too_little(what, call)} It now sees only this rank's flat shard.")
            writes = call.name == "grad=" or not storages.isdisjoint(map(storage_of, call.written))
            if looks and writes and call.is_the_programs():
                raise self._sees_too_little(what, looks[-1])

        return following(shown, judge)

    def call(self, name: str, work: Callable[[], Any]) -> tuple[bool, Any]:
        def refuse_looks(call: Call, result: object) -> None:
            if call.name == "grad":
                raise self._needs_more(f"{name}() reads gradients", "global")
            if self.choice.source is Source.PROBED and call.looks_beyond_elements(result):
                raise self._needs_more(f"{name}() calls {call.name} on whole tensors", "global")

        with self.calling(), self._parts(self.store.masters, None) as parts:
            self._use_parts(self.store.inner_optimizer, parts)
            with Watching(after=refuse_looks):
                return self.watching_writes(work, parts)

    def watching_writes(self, work: Callable[[], Any], parts: Iterable[Part] = ()) -> tuple[bool, Any]:
        """Whether `work` writes to a master, and its result. A spare run counts too, so all ranks agree."""
        storages = {storage_of(master.tensor) for master in self.store.masters}
        storages.update(storage_of(run) for _, runs in parts for run in runs)
        writes: list[str] = []

        def note(call: Call) -> None:
            writes.extend(call.name for tensor in call.written if storage_of(tensor) in storages)

        with Watching(before=note):
            result = work()
        return bool(writes), result

    def save(self, stock: Stock) -> tuple[dict[str, Any], Record | None]:
        with self.calling():
            self._use_deepspeed_groups()
            entries = self._take_entries()
            try:
                saved = stock()
            finally:
                self._put_back(entries)
        cohorts = [(list(map(self.store.name_of, key)), own) for each in entries for key, own in each.items()]
        return saved, {"cohorts": cohorts} if cohorts or self.choice.source is not Source.KNOWN else None

    def restore(self, record: Record) -> None:
        index_of, master_of = self._indices_by_name(), self.store.masters.master_of
        for names, counts in record["cohorts"]:
            indices = tuple(sorted(index_of[name] for name in names))
            master = master_of[indices[0]]
            self.store.masters.optimizer_of(master).state[indices] = self._placed(counts, master)

    @contextmanager
    def gather_states(self, indices: Collection[int]) -> Iterator[None]:
        store, state = self.store, self.optimizer.state
        with overridden(self, is_in_call=True):
            state.update((store.params[index], own) for index, own in self.whole_states(indices).items())
            try:
                yield
            finally:
                state = self.optimizer.state  # The loop may have replaced it.
                edited = {index: state.pop(store.params[index], {}) for index in indices}
            self.assign(edited.items())

    def assign(self, states: Iterable[tuple[int, Mapping[str, Any]]]) -> None:
        """Take this rank's part of whole states. An empty one makes a parameter start afresh."""
        master_of, keys = self.store.masters.master_of, self._keys_by_master()
        changed: dict[Master, tuple[Cohorts, dict[int, State]]] = {}
        shared: dict[object, tuple[State, State]] = {}  # On a device, only the same counts make one cohort.
        with overridden(self, is_in_call=True):
            for index, state in states:
                master = master_of[index]
                if master not in changed:
                    changed[master] = (
                        Cohorts(self.store.masters.optimizer_of(master), master, keys[master]),
                        {},
                    )
                cohorts, counts = changed[master]
                own = cohorts.set_state(index, state, full_shape(self.store.params[index]))
                if (key := (master, signature_of(own))) not in shared:
                    shared[key] = own, self._placed(self.store.masters.adapt_counts(master, own), master)
                counts[index] = shared[key][1]
            for cohorts, counts in changed.values():
                cohorts.regroup(counts)
                cohorts.store()
        self.store.masters.relink_moments()

    def _sees_too_little(self, what: str, call: Call) -> Exception:
        return self._needs_more(f"step() has {what} that uses `{call.name}` of whole parameters", "global")

    def _unobserved_among(self, batch: Sequence[Master]) -> set[Master]:
        """The masters that are stepped whole, and only by code that is known to keep no gradient."""
        if self.choice.source is not Source.KNOWN or self._is_wrapped:
            return set()
        keys, used = self._keys_by_master(), self.store.gradients.with_gradient
        return {master for master in batch if master not in keys and self._is_stepped_whole(master, used)}

    def _step_on_gradients(self, batch: Sequence[Master]) -> None:
        """Call the optimizer on these masters, whose `.grad` is ready."""
        # FusedAdam takes the last tensor's count for all in a call.
        counts_once = any(cls.__name__ == "FusedAdam" for cls in type(self.optimizer).__mro__)
        with self._parts(batch, self.store.gradients.with_gradient) as parts:
            calls = defaultdict(list)
            for number, part in enumerate(parts):
                calls[self.store.masters.optimizer_of(part[0]), number * counts_once].append(part)
            for (optimizer, _), own in calls.items():
                self._use_parts(optimizer, own)
                self._call_step(optimizer)
                self._use_parts(optimizer, ())

    def _call_step(self, optimizer: Any) -> None:
        def refuse_looks(call: Call, result: object) -> None:
            if call.looks_beyond_elements(result):
                raise self._needs_more(f"step() has begun to call {call.name} on whole tensors", "global")

        def step() -> None:
            watch = Watching(after=refuse_looks) if self.choice.source is Source.PROBED else nullcontext()
            with self.guarding("a wrapper") if self._is_wrapped else watch:
                optimizer.step()

        self.steps_begun += 1
        step() if self._one_step is None else self._one_step.call(step)

    @contextmanager
    def _parts(self, masters: Iterable[Master], used: set[int] | None) -> Iterator[list[Part]]:
        """What the optimizer is shown to step the `used` parameters. With None: all, without gradients."""
        keys, parts, split = self._keys_by_master(), [], []
        with ExitStack() as stack:
            for master in masters:
                if not keys[master] and self._is_stepped_whole(master, used):
                    parts.append((master, [master.tensor]))
                    if self.choice.source is not Source.KNOWN:
                        stack.enter_context(staying_in_place(master.tensor, self.optimizer))
                    continue
                split.append(
                    cohorts := Cohorts(self.store.masters.optimizer_of(master), master, keys[master])
                )
                gradient = None if used is None else master.tensor.grad
                for cohort in cohorts.all if used is None else cohorts.split_off(used):
                    parts.append((master, stack.enter_context(cohorts.runs_of(cohort, gradient))))
            yield parts
        for cohorts in split:
            cohorts.store()

    def _use_parts(self, optimizer: Any, parts: Iterable[Part]) -> None:
        by_master: defaultdict[Master, list[Tensor]] = defaultdict(list)
        for master, tensors in parts:
            by_master[master] += tensors
        by_group = self.store.masters.by_group
        set_group_params(
            optimizer, ([each for master in own for each in by_master.get(master, ())] for own in by_group)
        )

    def whole_states(self, indices: Collection[int]) -> dict[int, State]:
        states, masters = self._counts(indices), self.store.masters
        for key, having in _by_moment(states):
            shards = {at: Shard(masters.slot_of[at], run, 1.0) for at, run in self._runs(key).items()}
            for index, whole in gather(
                self.store, shards, {at: masters.master_of[at].sharded_over for at in having}
            ):
                states[index][key] = whole.to(states[index][key].dtype)
        return states

    def _counts(self, indices: Collection[int]) -> dict[int, State]:
        """The counts of those of these parameters that have a state."""
        masters, keys, wanted = self.store.masters, self._keys_by_master(), set(indices)
        found = {
            index: copy_of(counts)
            for master in masters
            for cohort, counts in Cohorts(masters.optimizer_of(master), master, keys[master]).all
            for index in wanted.intersection(cohort)
            if counts
        }
        return dict(sorted(found.items()))

    def _runs(self, key: str) -> dict[int, Tensor]:
        """This rank's run of each parameter in the moments with this key."""
        masters = self.store.masters
        flat = {each.tensor: masters.optimizer_of(each).state.get(each.tensor, {}) for each in masters}
        return master_views(self.store, lambda tensor: flat[tensor].get(key))

    def _is_stepped_whole(self, master: Master, used: set[int] | None) -> bool:
        """Whether all its parameters are stepped, and it is not too long for a kernel's 32-bit sizes."""
        is_safe = self.choice.source is Source.KNOWN and type(self.optimizer).__name__ != "FusedLion"
        fits = is_safe or master.tensor.numel() <= LONGEST_RUN or self.store.masters.are_whole
        return fits and (used is None or used.issuperset(master.indices))

    def _keys_by_master(self) -> defaultdict[Master, list[Indices]]:
        keys: defaultdict[Master, list[Indices]] = defaultdict(list)
        found = [key for each in self.store.inner_optimizers for key in entries_in(each)]
        for key in found:
            keys[self.store.masters.master_of[key[0]]].append(key)
        return keys

    def _placed(self, counts: State, master: Master) -> State:
        group = self.store.masters.optimizer_of(master).param_groups[master.group]
        return placed(counts, master.tensor.device, group)

    def _adopt_state(self) -> None:
        """Take on the state of an optimizer that was loaded or stepped before DeepSpeed got it."""
        store, inner = self.store, self.store.inner_optimizer
        earlier = {
            key: self.optimizer.state.pop(key) for key in list(self.optimizer.state) if self._is_param(key)
        }
        self.optimizer.state = inner.state  # They differ where ZeRO has built the optimizer anew.
        for master in store.masters if isinstance(inner, Adagrad) else ():
            if not inner.state.get(master.tensor):  # In torch 2.10 only its constructor makes a state.
                start = inner.defaults["initial_accumulator_value"]
                fresh = Adagrad(
                    [master.tensor], initial_accumulator_value=start, fused=inner.defaults["fused"]
                )
                inner.state.update(fresh.state)
        if not any(has_stepped(inner.state.get(master.tensor)) for master in store.masters):
            self.adopt(earlier)

    def adopt(self, states: Mapping[Any, State]) -> None:
        index_of, master_of = self.store.index_of, self.store.masters.master_of
        own = {index_of[id(key)]: state for key, state in states.items() if id(key) in index_of}
        highest: defaultdict[int, float] = defaultdict(float)
        for index, state in own.items():
            highest[master_of[index].group] = max(highest[master_of[index].group], steps_of(state))
        for index, state in own.items():
            # FusedAdam counts a group's steps in the last tensor alone.
            if state.get("step") == 0 and "exp_avg" in state and state["exp_avg"].any():
                own[index] = {**state, "step": int(highest[master_of[index].group])}
        self.assign((index, state) for index, state in own.items() if has_stepped(state))

    def _is_param(self, key: object) -> bool:
        return isinstance(key, Tensor) and key in self.store.engine.param_names

    def _reset_groups(self) -> None:
        self.groups.use_all_params()
        for group in self.store.inner_optimizer.param_groups:
            group["params"] = WatchedParams(group["params"])

    def _report_missed_state(self, message: str) -> None:
        # Through the groups, stock's optimizer does give the state: that of its flat masters.
        groups = self.store.inner_optimizer.param_groups
        if any(getattr(group["params"], "was_read", False) for group in groups):
            raise UnsupportedError(message)
        self._warn(message)

    def _is_partial(self, key: object) -> bool:
        return id(key) in self.store.index_of

    def _is_own_entry(self, key: object) -> bool:
        return type(key) is tuple

    def _stateful(self) -> list[Any]:
        return self.store.inner_optimizers

    def _take_entries(self) -> list[dict[Any, State]]:
        """Remove the cohorts' entries. Stock has one count for a master, and gets the highest."""
        for master, keys in self._keys_by_master().items():
            state = self.store.masters.optimizer_of(master).state
            if state.get(master.tensor):
                set_master_counts(state[master.tensor], max((state[key] for key in keys), key=steps_of))
        return super()._take_entries()


def _by_moment(counts: Mapping[int, State]) -> list[tuple[str, list[int]]]:
    """The key of each moment, with the parameters that have it."""
    keys = sorted({key for own in counts.values() for key, value in own.items() if is_placeholder(value)})
    return [(key, [at for at, own in counts.items() if is_placeholder(own.get(key))]) for key in keys]
