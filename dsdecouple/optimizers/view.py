"""What the views of an optimizer under one of DeepSpeed's wrappers have in common."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor

from dsdecouple.backend.params import native_grads
from dsdecouple.backend.store import Store
from dsdecouple.errors import UnsupportedError
from dsdecouple.optimizers.counts import Snapshot
from dsdecouple.optimizers.groups import Groups, nested, set_group_params
from dsdecouple.optimizers.kinds import Choice
from dsdecouple.optimizers.methods import own_methods
from dsdecouple.optimizers.states import State, WatchedState
from dsdecouple.optimizers.watching import Call, Watching
from dsdecouple.overrides import Stock, added, overridden, while_alive
from dsdecouple.shards import Master

Record = dict[str, Any]
"""What a checkpoint has beside DeepSpeed's own. docs/formats.md describes it."""

_SET_ASIDE = "_dsdecouple_set_aside"


class _Reached(BaseException):
    """Stops a method at its first use of a weight. Not an `Exception`, which the optimizer might catch."""


class View(ABC):
    """What an optimizer finds in its groups and its state, and how it is stepped.

    It is open from each `open()` to `close()`. At other times the optimizer is as DeepSpeed has it.
    """

    fires_hooks = True
    """The update takes several calls of `step()`, so the caller fires the step hooks."""
    has_deepspeed_layout = False
    """The optimizer's state is for the masters as DeepSpeed has them, so stock's update can go on from it."""

    def __init__(self, store: Store, groups: Groups, choice: Choice, warn: Callable[[str], None]) -> None:
        self.store, self.groups, self.choice, self._warn = store, groups, choice, warn
        self.optimizer = groups.optimizer
        self.is_in_call = False
        """The layer is calling the optimizer."""
        self.steps_begun = 0
        """A count that goes up before the optimizer is given a chance to move a weight."""
        self._is_tripping = False
        self._cleanup = ExitStack()

    @property
    def batch_size(self) -> int:
        """The most elements of master weights that one `step()` takes, unless a single master has more."""
        return sys.maxsize

    @property
    def shows_params(self) -> bool:
        """Whether the groups hold the model's parameters now, as in PyTorch."""
        return not self.is_in_call

    @property
    def needs_the_layer(self) -> bool:
        """Whether stock would show the optimizer flat shards, and neither use nor save its state."""
        return not (self.has_deepspeed_layout or self.store.masters.are_whole)

    def open(self) -> None:
        wrapper = self.store.optimizer
        self.is_in_call = False
        self._put_back(vars(wrapper).pop(_SET_ASIDE, []))
        self._watch_state()
        # Frameworks hand out the wrapper, and look there for such methods as eval().
        names = [name for name in own_methods(self.optimizer) if not hasattr(wrapper, name)]
        self._cleanup.enter_context(added(wrapper, **{name: getattr(self.optimizer, name) for name in names}))
        with self.calling():
            self._adopt_state()

    def close(self) -> None:
        self.is_in_call = True
        self._cleanup.close()
        self._use_deepspeed_groups()
        vars(self.store.optimizer)[_SET_ASIDE] = self._take_entries()

    @staticmethod
    def forget_state(store: Store) -> None:
        """Drop what a closed view has set aside, once stock has stepped or replaced the state without it."""
        vars(store.optimizer).pop(_SET_ASIDE, None)

    @contextmanager
    def calling(self) -> Iterator[None]:
        """A block in which the layer calls the optimizer, and puts what it likes in the groups."""
        with overridden(self, is_in_call=True), native_grads:
            try:
                yield
            finally:
                self._reset_groups()

    def touches_weights(self, work: Callable[[], Any]) -> tuple[bool, Any]:
        """Run a method up to its first use of a weight or a state, and undo that. Or else give its result.

        Most calls of `train()` find nothing to do, and so cost nothing.
        """

        masters = self.store.masters.tensor_ids

        def trip(call: Call) -> None:
            if any(id(each) in masters or id(each) in self.store.index_of for each in call.tensors):
                raise _Reached

        before = Snapshot(self.optimizer)
        tripping = overridden(self, is_in_call=True, _is_tripping=True)
        with suppress(_Reached), tripping, native_grads, Watching(before=trip):
            return False, work()
        before.restore(before.changed())
        return True, None

    @abstractmethod
    def hand_on(self) -> Callable[[Any], Collection[Tensor]]:
        """Take the state out, ahead of a new layout. Returns what gives it to the next view of this kind.

        That returns the parameters whose state this rank has dropped, since they are no longer trained.
        """

    def adopt(self, states: Mapping[Any, State]) -> None:
        """Take on states that are kept under the model's parameters."""
        self.optimizer.state.update(states)

    def stepping(self) -> AbstractContextManager[None]:
        """The block of one update, in which `step()` is called for each batch of masters."""
        return self.calling()

    @abstractmethod
    def step(self, batch: Sequence[Master]) -> None:
        """Have the optimizer update these masters with the collected gradient."""

    @abstractmethod
    def call(self, name: str, work: Callable[[], Any]) -> tuple[bool, Any]:
        """Run one of the optimizer's own methods. Returns whether masters were written, and its result.

        In place of a result that cannot be had, it returns the error to raise.
        """

    @abstractmethod
    def save(self, stock: Stock) -> tuple[dict[str, Any], Record | None]:
        """What the wrapper's `state_dict()` gives, and what that lacks."""

    @abstractmethod
    def gather_states(self, indices: Collection[int]) -> AbstractContextManager[None]:
        """A block in which `optimizer.state` has these parameters' whole states on every rank."""

    @abstractmethod
    def _reset_groups(self) -> None:
        """Fill the groups for the time between updates."""

    @abstractmethod
    def _is_partial(self, key: object) -> bool:
        """Whether `optimizer.state[key]` is not what it would be in PyTorch."""

    def _adopt_state(self) -> None:  # noqa: B027
        """Take on what `optimizer.state` has under the model's parameters."""

    def _is_own_entry(self, key: object) -> bool:
        """Whether this view keeps something under this key of the state that DeepSpeed does not expect."""
        return False

    def _stateful(self) -> list[Any]:
        by_state = {id(each.state): each for each in nested(self.optimizer)[::-1] if "state" in vars(each)}
        return list(by_state.values())

    def _take_entries(self) -> list[dict[Any, State]]:
        states = [each.state for each in self._stateful()]
        return [{key: state.pop(key) for key in list(state) if self._is_own_entry(key)} for state in states]

    def _put_back(self, entries: Iterable[Mapping[Any, State]]) -> None:
        for each, own in zip(self._stateful(), entries, strict=False):
            each.state.update(own)

    @contextmanager
    def _holding(self, gradients: Mapping[Master, Tensor]) -> Iterator[None]:
        """Put these gradients in the masters' `.grad`."""
        before = [master.tensor.grad for master in gradients]
        try:
            for master, gradient in gradients.items():
                master.tensor.grad = gradient
            yield
        finally:
            for master, earlier in zip(gradients, before, strict=True):
                master.tensor.grad = earlier

    def _use_masters(self) -> None:
        by_group = self.store.masters.by_group
        set_group_params(self.store.inner_optimizer, ([master.tensor for master in own] for own in by_group))

    def _use_deepspeed_groups(self) -> None:
        self.groups.use_all_params()  # For the optimizers that it wraps.
        if self.store.masters.empties_groups:
            set_group_params(self.store.inner_optimizer, ([] for _ in self.store.masters.by_group))
        else:
            self._use_masters()

    def _indices_by_name(self) -> dict[str, int]:
        return {self.store.name_of(index): index for index in range(len(self.store.params))}

    def _watch_state(self) -> None:
        watch = partial(while_alive(self, View._on_state_use), lambda _key: True)
        watched: dict[int, WatchedState] = {}
        for each in [self.store.inner_optimizer, *nested(self.optimizer)]:
            if (state := vars(each).get("state")) is not None:
                own = state if isinstance(state, WatchedState) else WatchedState(state, watch)
                each.state, own.on_use = watched.setdefault(id(state), own), watch

    def _on_state_use(self, _stock: object, key: object) -> bool:
        if self._is_tripping:
            raise _Reached
        if self.is_in_call or not self._is_partial(key):
            return True
        self._report_missed_state(
            "optimizer.state[p] is not p's state under DeepSpeed, where the ranks share it out. To read, "
            "edit or delete it, use `with engine.gathered_optimizer_state():` on every rank. "
            "dsdecouple.engine_of(model) gives the engine."
        )
        return self._is_own_entry(key)

    def _report_missed_state(self, message: str) -> None:
        self._warn(message)

    def _needs_more(self, what: str, kind: str) -> UnsupportedError:
        return UnsupportedError(
            f"{type(self.optimizer).__name__}.{what}, but it is run as {self.choice.kind.value!r}, because "
            f"{self.choice.reason}. Call dsdecouple.set_optimizer_kind(optimizer, {kind!r}) before the "
            "set-up."
        )


def master_views(
    store: Store, tensor_of: Callable[[Tensor], Any] = lambda tensor: tensor
) -> dict[int, Tensor]:
    """This rank's run of each parameter in the masters, or in tensors that are laid out as they are."""
    views: dict[int, Tensor] = {}
    for master in store.masters:
        if isinstance(flat := tensor_of(master.tensor), Tensor) and flat.shape == master.tensor.shape:
            views.update(zip((slot.index for slot in master.slots), master.views_of(flat), strict=True))
    return views
