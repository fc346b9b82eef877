"""Resumes from a universal checkpoint, which keeps less than the one that DeepSpeed has made it from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsdecouple.backend import parallelism
from dsdecouple.backend.params import full_shape
from dsdecouple.backend.universal_files import UniversalFiles
from dsdecouple.engine import optimizer_checkpoints
from dsdecouple.errors import UnsupportedError, listing
from dsdecouple.optimizers import kinds
from dsdecouple.optimizers.cohorts import counts_of, is_placeholder, steps_of
from dsdecouple.optimizers.elementwise import ElementwiseView
from dsdecouple.optimizers.groups import Groups
from dsdecouple.optimizers.kinds import Kind
from dsdecouple.optimizers.states import State
from dsdecouple.state.controller import Controller

_KEPT = frozenset({"exp_avg", "exp_avg_sq", "step"})


@contextmanager
def if_needed(controller: Controller, folder: Path, *, loads_states: bool) -> Iterator[None]:
    """Around `load_checkpoint()`, check a universal checkpoint and restore what DeepSpeed leaves out."""
    saved = UniversalFiles.find(controller.store, folder)
    if saved is None:
        yield
        return
    if controller.is_driven and (names := saved.out_of_reach()):
        raise UnsupportedError(
            f"The universal checkpoint {folder} cannot restore {listing(names)}, since the model is split "
            "and its optimizer does not train that. Nothing has been loaded. Turn load_universal off, and "
            "resume from the checkpoint that it was made from. If the model has those weights already, "
            "AutoTP can save with exclude_frozen_parameters=True."
        )
    counts = _counts(controller, saved) if loads_states else {}
    if counts and (splitter := parallelism.splitter_of(controller.engine)):
        raise _refusal(saved, f"has parameters with different step counts, which {splitter} would lose")
    with saved.loading(loads_states=loads_states):
        yield
    if counts:
        controller.open_view({"kind": Kind.ELEMENTWISE.value})
        assert isinstance(controller.view, ElementwiseView)
        controller.view.assign(_with_moments(controller, saved, counts))


def _with_moments(
    controller: Controller, saved: UniversalFiles, counts: dict[str, State]
) -> Iterator[tuple[int, State]]:
    for index, param in enumerate(controller.store.params):
        if (own := counts.get(name := controller.name_of(param))) is not None:
            keys = (key for key, value in own.items() if is_placeholder(value))
            yield index, own | {key: saved.whole(name, key, full_shape(param)) for key in keys}


def _counts(controller: Controller, saved: UniversalFiles) -> dict[str, State]:
    """Each parameter's counts, unless DeepSpeed loads them right. Refuses a state that is not all there."""
    record, store, optimizer = saved.record, controller.store, controller.engine.basic_optimizer
    name = type(optimizer).__name__
    if record is not None and optimizer_checkpoints.check(controller, record) is not Kind.ELEMENTWISE:
        raise _refusal(saved, f"keeps only Adam's two moments of {name}, and not its state for whole tensors")
    if record is not None or kinds.known_kind(type(optimizer)):  # Any other is a stock loop's own affair.
        groups = Groups(optimizer, store.given_groups())
        if lost := sorted(kinds.state_keys(groups, store.params, store.masters[0].tensor.device) - _KEPT):
            raise _refusal(saved, f"keeps only Adam's two moments of {name}, and not {', '.join(lost)}")
    cohorts = optimizer_checkpoints.cohorts_by_name(record)
    found: dict[str, State] = {}
    for names, flat in saved.flat_states():
        if not cohorts.keys().isdisjoint(names):
            found |= {name: cohorts.get(name, {}) for name in names}
        elif flat:
            found |= dict.fromkeys(names, counts_of(flat, flat["exp_avg"].shape))
    if not cohorts and len(set(map(steps_of, found.values()))) <= 1:
        return {}
    if (choice := kinds.declared_or_known(optimizer)) and choice.kind is not Kind.ELEMENTWISE:
        raise _refusal(
            saved, f"has a state for flat shards, and this optimizer is run as {choice.kind.value!r}"
        )
    return found


def _refusal(saved: UniversalFiles, fault: str) -> UnsupportedError:
    return UnsupportedError(
        f"The universal checkpoint {saved.folder} {fault}. Nothing has been loaded. Turn load_universal off "
        "and resume from the checkpoint that it was made from, or pass load_optimizer_states=False."
    )
