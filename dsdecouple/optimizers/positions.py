"""Keeps bitsandbytes' overrides for single parameters right. It looks them up by position in the groups.

DeepSpeed drops groups, and a bucket has only some tensors. So the lookup goes through the groups as the
program has made them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from dsdecouple.backend.params import as_in_pytorch
from dsdecouple.optimizers.groups import nested
from dsdecouple.overrides import Stock, do_nothing, overridden

_GIVEN = "_dsdecouple_positions"


@dataclass
class _Given:
    """The groups as the program has made them. The parts of an optimizer share this."""

    groups: list[dict[str, list[Tensor]]]
    is_checked: bool = False
    """Whether the overrides for modules have been looked up, which bitsandbytes does at its first step."""


def note(optimizer: Any) -> None:
    """Record a bitsandbytes optimizer's groups. Call it before anything changes them."""
    for each in nested(optimizer):
        if _GIVEN not in vars(each) and hasattr(each, "check_overrides") and hasattr(each, "get_config"):
            groups = [{"params": list(group["params"])} for group in each.param_groups]
            vars(each)[_GIVEN] = _Given(groups)


def configure_optimizer(stock: Stock, engine: Any, optimizer: Any, parameters: object) -> None:
    """Record the groups as DeepSpeed is given an optimizer, a function that makes one, or None."""

    def make(params: object) -> Any:
        with as_in_pytorch(engine.module.parameters()):  # It may group them by their shapes.
            note(made := optimizer(params))
        return made

    if hasattr(optimizer, "param_groups"):
        note(optimizer)
    stock(make if callable(optimizer) and not hasattr(optimizer, "param_groups") else optimizer, parameters)


def has_overrides(optimizer: Any) -> bool:
    """Whether an override has been registered for one of a noted optimizer's parameters."""
    manager, places = optimizer.mng, _places(vars(optimizer)[_GIVEN].groups)
    of_modules = (id(getattr(module, name)) for module, name, _ in manager.module_weight_config_triple)
    by_identity = any(key in places for key in (*manager.pid2config, *of_modules))
    return by_identity or not manager.index2config.keys().isdisjoint(places.values())


@contextmanager
def as_given(optimizer: Any) -> Iterator[None]:
    """Look up overrides by the original groups, during steps on the model's own parameters."""
    with ExitStack() as stack:
        for each in nested(optimizer):
            if (given := vars(each).get(_GIVEN)) is not None:
                stack.enter_context(_as_given(each, given))
        yield


@contextmanager
def _as_given(optimizer: Any, given: _Given) -> Iterator[None]:
    known = _places(given.groups)
    added = [group for group in optimizer.param_groups if any(id(p) not in known for p in group["params"])]
    groups = given.groups + added
    places, stock = _places(groups), optimizer.get_config
    with_all_groups = partial(overridden, optimizer, param_groups=groups)

    def get_config(gindex: int, pindex: int, group: dict[str, Any]) -> Any:
        place = places[id(optimizer.param_groups[gindex]["params"][pindex])]
        with with_all_groups():
            return stock(*place, group)

    if not given.is_checked:  # Not by `initialized`, which a checkpoint of the layer's restores.
        with with_all_groups():
            optimizer.check_overrides()
        given.is_checked = True
    with overridden(optimizer, get_config=get_config, check_overrides=do_nothing):
        yield


def _places(groups: list[dict[str, list[Tensor]]]) -> dict[int, tuple[int, int]]:
    return {
        id(p): (number, at) for number, group in enumerate(groups) for at, p in enumerate(group["params"])
    }
