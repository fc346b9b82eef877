"""One optimizer over several models. Each engine needs one of its own, so each gets a part."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from dsdecouple.backend.param_groups import settings_of
from dsdecouple.errors import UnsupportedError
from dsdecouple.integrations.core.user_optimizer import shallow_copy
from dsdecouple.optimizers import kinds
from dsdecouple.optimizers.groups import Groups, nested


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
                if "param_names" in group:
                    named = zip(group["param_names"], group["params"], strict=True)
                    part.param_groups[-1]["param_names"] = [
                        name for name, param in named if id(param) in param_ids
                    ]

    def push_settings(self) -> None:
        for ours, theirs in self._pairs():
            theirs.update(settings_of(ours))

    def pull_settings(self) -> None:
        """After a checkpoint is loaded. Counters that the engine's optimizer has added stay its own."""
        for ours, theirs in self._pairs():
            ours.update({key: theirs[key] for key in settings_of(ours).keys() & theirs.keys()})

    def settings(self) -> list[dict[str, Any]]:
        return [settings_of(theirs) for _, theirs in self._pairs()]

    def pull_changes(self, before: list[dict[str, Any]]) -> None:
        """Since `settings()` gave these. A part without a gradient has counted nothing."""
        for (ours, theirs), old in zip(self._pairs(), before, strict=True):
            ours.update(
                {
                    key: value
                    for key, value in settings_of(theirs).items()
                    if key in ours and value is not old.get(key)
                }
            )

    def _pairs(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        groups = [self._source.param_groups[position] for position in self._positions]
        return zip(groups, self.optimizer.param_groups, strict=True)


@contextmanager
def following(parts: Sequence[Part]) -> Iterator[None]:
    """Around a call of each part. They start from the program's settings, and it sees what they count."""
    for part in parts:
        part.push_settings()
    before = [part.settings() for part in parts]
    yield
    for part, settings in zip(parts, before, strict=True):
        part.pull_changes(settings)


def split(source: Optimizer, modules: Iterable[Module], device: torch.device) -> list[Part]:
    """A part for each module. A parameter that several have goes to the first."""
    groups = Groups(source, [list(group["params"]) for group in source.param_groups])
    trained = [param for params in groups.params for param in params if param.requires_grad]
    choice = kinds.stated(source) or kinds.probed(groups, trained, device, device)
    if choice.kind is kinds.Kind.GLOBAL or len(nested(source)) > 1:
        reason = choice.reason if len(nested(source)) == 1 else "it wraps another"
        raise UnsupportedError(
            f"{type(source).__name__} trains several models, and each of their engines would step a copy of "
            f"it. That would not do, because {reason}. Put the models into one module, and prepare that."
        )
    parts = []
    given: set[int] = set()
    for module in modules:
        param_ids = {id(param) for param in module.parameters()} - given
        parts.append(Part(source, param_ids))
        given |= param_ids
    return parts
