"""Notices that the program has changed what an engine trains, and has the ranks compare such changes."""

import operator
import zlib
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dsdecouple import rendezvous
from dsdecouple.backend import parallelism
from dsdecouple.backend.engine import Backend
from dsdecouple.backend.params import full_shape, unwatched
from dsdecouple.backend.store import Store
from dsdecouple.errors import RankMismatchError, listing
from dsdecouple.optimizers.view import View
from dsdecouple.state.skeletons import model_of

_CALL = rendezvous.Purpose("a backward, or a change of what is trained")


class Changes(NamedTuple):
    """How the program's optimizer and model differ from what DeepSpeed has laid out."""

    groups: list[list[Tensor]]
    """The parameters that each of the optimizer's groups has now."""
    is_regrouped: bool
    unfrozen: list[Tensor]
    """The optimizer's parameters that require a gradient, and have no master weight."""
    added: list[Tensor]
    """The module's parameters that the engine does not know."""
    has_lost_some: bool
    """The engine knows parameters that are no longer the module's."""

    @property
    def are_any(self) -> bool:
        return bool(self.is_regrouped or self.unfrozen or self.added or self.has_lost_some)


class Owner(Protocol):
    """What `Layout` needs of the controller that has it."""

    engine: Any
    backend: Backend
    store: Store
    view: View | None
    trained: dict[int, Any]
    updates: int


class Layout:
    """What one engine was last laid out for."""

    def __init__(self, controller: Owner) -> None:
        self._controller = controller
        self._compared_at = -1
        self.lost = WeakIdKeyDictionary()
        """The parameters that have left the optimizer or the model, and whose state has gone with that."""
        self.note()

    def note_lost(self, params: Iterable[Tensor]) -> None:
        self.lost.update(dict.fromkeys(params, True))

    def forget_lost(self) -> None:
        self.lost.clear()

    def note(self) -> None:
        controller = self._controller
        self.groups = controller.store.given_groups() if controller.backend.has_store else []
        self._frozen = self._without_masters(self.groups)
        self._modules = set(controller.engine.module.modules())

    def groups_now(self) -> list[list[Tensor]]:
        """The model's parameters in each of the optimizer's groups, also where it holds master weights."""
        controller = self._controller
        if not controller.backend.has_store:
            return []
        masters, view = controller.store.masters, controller.view
        found = [list(group["params"][:]) for group in controller.engine.basic_optimizer.param_groups]
        if masters.are_the_params or (view is not None and view.shows_params):
            return found
        known = masters.tensor_ids.union(map(id, chain(*self.groups)))
        earlier = self.groups + [[]] * len(found)
        return [
            own + [param for param in params if id(param) not in known]
            for own, params in zip(earlier, found, strict=False)
        ]

    def changes(self, is_foreign: Callable[[Tensor], object], *, of_module: bool) -> Changes:
        """The changes of the optimizer, and with those or `of_module` the module's too.

        A parameter that `is_foreign` is left to the engine that trains it already.
        """
        engine, groups = self._controller.engine, self.groups_now()
        is_regrouped = len(groups) != len(self.groups) or not all(map(_are_same, groups, self.groups))
        with unwatched():
            frozen = self._without_masters(groups) if is_regrouped else self._frozen
            unfrozen = [param for param in frozen if param.requires_grad and not is_foreign(param)]
        if unfrozen:  # A deleted adapter's stay in the optimizer.
            inside = set(model_of(engine.module).parameters())
            unfrozen = [param for param in unfrozen if param in inside]
        if not (of_module or is_regrouped or unfrozen):
            return Changes(groups, False, [], [], False)
        params = list(engine.module.parameters())
        added = [param for param in params if param not in engine.param_names]
        return Changes(
            groups, is_regrouped, unfrozen, added, len(params) - len(added) < len(engine.param_names)
        )

    def awaits_any(self, ids: Container[int]) -> bool:
        """Whether any of these is the optimizer's, and not laid out."""
        trained = self._controller.trained
        return any(id(param) in ids and id(param) not in trained for param in chain(*self.groups_now()))

    def has_grown(self) -> bool:
        """Whether the module has further parameters. Those that stand in for others do not count."""
        engine = self._controller.engine
        if all(map(engine.param_names.__contains__, engine.module.parameters())):
            return False
        names = set(engine.param_names.values())
        return any(
            param not in engine.param_names
            and (
                name not in names or engine.module.get_submodule(name.rpartition(".")[0]) not in self._modules
            )
            for name, param in engine.module.named_parameters()
        )

    def compare(self, changes: Changes | None) -> None:
        """Wait for all ranks, and raise unless they have made the same changes, or with None no change."""
        engine, report = self._controller.engine, None
        if changes is not None:
            named = model_of(engine.module).named_parameters()
            names: dict[Tensor, str] = {param: name for name, param in named}
            grouped = [[names.get(param) for param in params] for params in changes.groups]
            changed = sorted({names.get(param, "") for param in changes.unfrozen + changes.added} - {""})
            report = [changed, zlib.crc32(repr(grouped).encode())]
        reports = rendezvous.of_group(parallelism.all_ranks(engine)).wait(_CALL, report)
        if len(reports) > 1:
            each = [set(own[0] if own else ()) for own in reports]
            differing = sorted(set.union(*each) - set.intersection(*each))
            raise RankMismatchError(
                f"Only some ranks have unfrozen or added {listing(differing)}, and nothing has changed. "
                "Do that on every rank, in the same iteration. For ranks to train different parameters, "
                "unfreeze them all before the set-up, and freeze them afterwards."
                if differing
                else "The ranks' optimizers differ in their parameter groups, and nothing has changed. Call "
                "add_param_group() on every rank, with the same parameters in the same order."
            )

    def backward_coming(self) -> None:
        backend = self._controller.backend
        is_at_the_end = backend.is_at_boundary() and backend.reduces_in_backward
        if is_at_the_end or backend.engine.zero_optimization_partition_gradients():
            self.collectives_coming()

    def backward_reduced(self) -> None:
        self._compared_at = -1  # A change may come in mid-window.

    def collectives_coming(self) -> None:
        """Once for each backward that reduces, meet any rank that has made a change, ahead of it."""
        controller = self._controller
        engine = controller.engine
        if self._compared_at == controller.updates or len(engine.param_names) <= len(controller.trained):
            return
        if controller.backend.mode.is_driven and not controller.store.masters.are_the_params:
            self.compare(None)
            self._compared_at = controller.updates

    def _without_masters(self, groups: Sequence[Collection[Tensor]]) -> list[Tensor]:
        controller = self._controller
        if not groups or controller.store.masters.are_the_params:
            return []
        others = (param for param in chain(*groups) if id(param) not in controller.trained)
        return [param for param in others if full_shape(param).numel()]


def _are_same(params: list[Tensor], others: list[Tensor]) -> bool:
    return len(params) == len(others) and all(map(operator.is_, params, others))
