"""One optimizer in parts: one for each model's engine, and one for the tensors that are in no model."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from dsdecouple.backend.param_groups import settings_of
from dsdecouple.errors import UnsupportedError
from dsdecouple.optimizers import kinds, positions
from dsdecouple.optimizers.groups import Groups, nested


class Part:
    """A copy of `source` with only some parameters. Schedulers and the program go on editing `source`."""

    def __init__(self, source: Optimizer, param_ids: Container[int]) -> None:
        self._source = source
        self.positions: list[int] = []
        self.optimizer = part = shallow_copy(source, [])
        part.state = defaultdict(dict, {p: state for p, state in source.state.items() if id(p) in param_ids})
        for position, group in enumerate(source.param_groups):
            if (lists := narrowed(group, param_ids))["params"]:
                self.positions.append(position)
                part.param_groups.append({**settings_of(group), **lists})

    def add_last_group(self, param_ids: Container[int]) -> None:
        """Take on these parameters of the group that `source` has just been given."""
        group = self._source.param_groups[-1]
        if (lists := narrowed(group, param_ids))["params"]:
            self.optimizer.add_param_group({**settings_of(group), **lists})
            self.positions.append(len(self._source.param_groups) - 1)

    def push_settings(self) -> None:
        for ours, theirs in self._pairs():
            theirs.update(settings_of(ours))

    def pull_settings(self) -> None:
        """Copy this part's settings to `source`, after a checkpoint is loaded.

        Counters that the engine's optimizer has added stay its own.
        """
        for ours, theirs in self._pairs():
            ours.update({key: theirs[key] for key in settings_of(ours).keys() & theirs.keys()})

    def settings(self) -> list[dict[str, Any]]:
        return [settings_of(theirs) for _, theirs in self._pairs()]

    def pull_changes(self, before: list[dict[str, Any]]) -> None:
        """Copy to `source` the settings that have changed since `settings()` gave `before`.

        A part without a gradient has counted nothing.
        """
        for (ours, theirs), old in zip(self._pairs(), before, strict=True):
            ours.update(
                {
                    key: value
                    for key, value in settings_of(theirs).items()
                    if key in ours and value is not old.get(key)
                }
            )

    def _pairs(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        groups = [self._source.param_groups[position] for position in self.positions]
        return zip(groups, self.optimizer.param_groups, strict=True)


@contextmanager
def following(parts: Sequence[Part]) -> Iterator[None]:
    """Give the parts the program's settings before the block, and copy back what they count in it."""
    for part in parts:
        part.push_settings()
    before = [part.settings() for part in parts]
    yield
    for part, settings in zip(parts, before, strict=True):
        part.pull_changes(settings)


def split(source: Optimizer, modules: Sequence[Module], device: torch.device) -> list[Part]:
    """Split an optimizer into a part for each module.

    A parameter that several have goes to the first, as does one that none has.
    """
    check_can_split(source, device, "several models", "Put the models into one module, and prepare that.")
    owners = {id(param): module for module in reversed(modules) for param in module.parameters()}
    ids = [id(param) for group in source.param_groups for param in group["params"]]
    return [Part(source, {key for key in ids if owners.get(key, modules[0]) is each}) for each in modules]


def check_can_split(source: Optimizer, device: torch.device, what: str, remedy: str) -> None:
    positions.note(source)
    groups = Groups(source, [list(group["params"]) for group in source.param_groups])
    trained = [param for params in groups.params for param in params if param.requires_grad]
    choice = kinds.declared_or_known(source) or kinds.probed(groups, trained, device, device)
    if choice.kind is kinds.Kind.GLOBAL or len(nested(source)) > 1:
        reason = choice.reason if len(nested(source)) == 1 else "it wraps another"
        raise UnsupportedError(
            f"{type(source).__name__} trains {what}, and a copy of it would step each part. That would not "
            f"do, because {reason}. {remedy}"
        )


def shallow_copy(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    positions.note(optimizer)
    copied = object.__new__(type(optimizer))
    # Not copy.copy(), which keeps only the attributes of torch's base class.
    vars(copied).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    copied.param_groups = groups
    return copied


def narrowed(group: Mapping[str, Any], param_ids: Container[int]) -> dict[str, list[Any]]:
    """A group's `params` and `param_names`, with only these parameters."""
    kept = [id(param) in param_ids for param in group["params"]]
    return {key: list(compress(group[key], kept)) for key in ("params", "param_names") if key in group}
