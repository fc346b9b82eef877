"""Resumes a checkpoint on another number of ranks than have saved it, which DeepSpeed refuses."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dsdecouple.backend.checkpoint_files import MODEL_FILES, WEIGHT_KEYS, copied, materialized
from dsdecouple.backend.other_ranks import OtherRanks
from dsdecouple.checkpoints import mapped_weights
from dsdecouple.engine import optimizer_checkpoints
from dsdecouple.errors import DecoupleError
from dsdecouple.optimizers.cohorts import counts_of, is_placeholder
from dsdecouple.optimizers.elementwise import ElementwiseView
from dsdecouple.optimizers.everything import GlobalView
from dsdecouple.optimizers.kinds import Kind
from dsdecouple.optimizers.states import State
from dsdecouple.optimizers.whole import WholeView
from dsdecouple.state.controller import Controller


@contextmanager
def if_needed(controller: Controller, folder: Path, *, loads_states: bool) -> Iterator[None]:
    """A context in which `load_checkpoint()` reshards a checkpoint from another number of ranks."""
    saved = OtherRanks.find(controller.store, folder, loads_states=loads_states)
    # Stock loads the weights alone, and a stock loop keeps its bits.
    if saved is None or not (controller.is_driven or saved.has_whole_states or loads_states):
        yield
        return
    records = [optimizer_checkpoints.record_in(controller, own) for own in saved.by_rank]
    if saved.has_whole_states and len({record and record["update"] for record in records}) > 1:
        raise DecoupleError(
            f"The files in {saved.folder} are from different updates, as after a save over it that failed. "
            "Nothing has been loaded. Load another checkpoint."
        )

    def load_states() -> None:
        with optimizer_checkpoints.loading_frozen_groups(controller, saved.by_rank[0]):
            _load_states(controller, saved, records)

    with (
        saved.loading(load_states if loads_states else None),
        mapped_weights.loading(controller.engine.module, WEIGHT_KEYS, MODEL_FILES),
    ):
        yield


def _load_states(controller: Controller, saved: OtherRanks, records: list[Any]) -> None:
    kind = Kind.ELEMENTWISE if records[0] is None else optimizer_checkpoints.check(controller, records[0])
    with optimizer_checkpoints.replacing_state(controller, {"kind": kind.value}):
        for master in controller.store.masters:
            controller.store.masters.optimizer_of(master).state.pop(master.tensor, None)
    view = controller.view
    if isinstance(view, GlobalView) and kind is Kind.GLOBAL:
        view.load(copied(records[0]["state_dict"]))
    elif isinstance(view, WholeView) and kind is Kind.PER_TENSOR:
        view.restore_by_name(records)
    elif isinstance(view, ElementwiseView):
        saved.load_settings()
        view.assign(_elementwise_states(controller, saved, records[0]))
    else:
        raise DecoupleError(
            f"{saved.folder} has a state for flat shards, which this optimizer can resume only on "
            f"{len(records)} ranks. Use as many, or pass load_optimizer_states=False."
        )


def _elementwise_states(
    controller: Controller, saved: OtherRanks, record: Any
) -> Iterator[tuple[int, State]]:
    cohorts = optimizer_checkpoints.cohorts_by_name(record)
    index_of = {controller.name_of(param): index for index, param in enumerate(controller.store.params)}
    for names, flat, shape in saved.flat_states():
        is_split = not cohorts.keys().isdisjoint(names)
        for name in names:
            counts = cohorts.get(name, {}) if is_split else counts_of(flat, shape)
            moments = {
                key: materialized(saved.moments(key)[name])
                for key, own in counts.items()
                if is_placeholder(own)
            }
            yield index_of[name], counts | moments
