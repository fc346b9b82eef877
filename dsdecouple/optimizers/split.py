"""One optimizer over several models. Each engine needs one of its own, so each gets a part."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from dsdecouple.backend.param_groups import settings_of
from dsdecouple.optimizers.user_optimizer import shallow_copy


class Part:
    """A copy of `source` with only some parameters. Schedulers and the program go on editing `source`."""

    def __init__(self, source: Optimizer, param_ids: Container[int]) -> None:
        self._source = source
        self._positions: list[int] = []
        self.optimizer = part = shallow_copy(source, [])
        part.state = defaultdict(dict, {p: state for p, state in source.state.items() if id(p) in param_ids})
        for position, group in enumerate(source.param_groups):
            params = [param for param in group["params"] if id(param) in param_ids]
            if params:
                self._positions.append(position)
                part.param_groups.append({**settings_of(group), "params": params})

    def push_settings(self) -> None:
        for ours, theirs in self._pairs():
            theirs.update(settings_of(ours))

    def pull_settings(self) -> None:
        """After a checkpoint is loaded. Counters that the engine's optimizer has added stay its own."""
        for ours, theirs in self._pairs():
            ours.update({key: theirs[key] for key in settings_of(ours).keys() & theirs.keys()})

    def _pairs(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        groups = [self._source.param_groups[position] for position in self._positions]
        return zip(groups, self.optimizer.param_groups, strict=True)


def split(source: Optimizer, modules: Iterable[Module]) -> list[Part]:
    """A part for each module. A parameter that several have goes to the first."""
    parts = []
    given: set[int] = set()
    for module in modules:
        param_ids = {id(param) for param in module.parameters()} - given
        parts.append(Part(source, param_ids))
        given |= param_ids
    return parts
