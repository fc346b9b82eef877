"""Opens the view that suits an engine's optimizer, and says which."""

import logging
from collections.abc import Callable

from torch import Tensor

from dsdecouple.backend import parallelism
from dsdecouple.backend.params import full_shape
from dsdecouple.backend.store import Store
from dsdecouple.errors import UnsupportedError
from dsdecouple.optimizers import kinds, offload
from dsdecouple.optimizers.counts import scalars_of
from dsdecouple.optimizers.elementwise import ElementwiseView
from dsdecouple.optimizers.everything import CopiesView, GlobalView
from dsdecouple.optimizers.flat import FlatView
from dsdecouple.optimizers.groups import Groups
from dsdecouple.optimizers.kinds import Choice, Kind, Source
from dsdecouple.optimizers.per_tensor import PerTensorView
from dsdecouple.optimizers.states import State, has_stepped
from dsdecouple.optimizers.view import Record, View
from dsdecouple.optimizers.whole import WholeView

_log = logging.getLogger("dsdecouple")
_SHOWN = {
    Kind.ELEMENTWISE: "each rank steps its flat shard",
    Kind.PER_TENSOR: "each tensor is stepped whole by one rank, which holds its state",
    Kind.GLOBAL: (
        "every rank holds all of its state, as on DDP ({size} for each moment), and in each update all "
        "weights and gradients in fp32 ({twice})"
    ),
}


def open_view(
    store: Store, params: list[list[Tensor]], warn: Callable[[str], None], loaded: Record | None = None
) -> View:
    """Open it for the `params` of each group. All ranks call this together.

    `loaded` is the record of a state that DeepSpeed has just loaded.
    """
    at_least = Kind(loaded["kind"]) if loaded else Kind.ELEMENTWISE
    optimizer = store.engine.basic_optimizer
    groups = Groups(optimizer, params)
    if kinds.CHOSEN not in vars(optimizer):
        offload.require_host_step(store, groups)
    choice = _choose(store, groups)
    if choice.kind.rank < at_least.rank:
        choice = Choice(at_least, Source.DECLARED, "its checkpoint was saved so")
    states = {}
    if loaded and "cohorts" in loaded and _class_of(store, choice.kind) is FlatView:
        states = _take_whole_states(ElementwiseView(store, groups, choice, warn), loaded)
    view = _class_of(store, choice.kind)(store, groups, choice, warn)
    view.open()
    if states and isinstance(view, WholeView):
        view.restore_by_name([{"states": [states], "scalars": scalars_of(optimizer)}])
    if isinstance(view, FlatView):
        warn(
            f"{type(optimizer).__name__} needs whole tensors, but already has a state for ZeRO's flat "
            "shards, from a checkpoint or from DeepSpeed's own updates. It goes on seeing shards, so its "
            "result is not PyTorch's. For that, start with a new state: load with "
            "load_optimizer_states=False, and call engine.start_phases() before the first update."
        )
    elif vars(optimizer).get(kinds.CHOSEN) != choice and not isinstance(view, CopiesView):
        _announce(store, choice)
    vars(optimizer)[kinds.CHOSEN] = choice
    return view


def require_fit_for_splits(store: Store, params: list[list[Tensor]]) -> None:
    """Refuse an optimizer that needs whole tensors where the model has none. All ranks call this."""
    if (splitter := parallelism.splitter_of(store.engine)) is None:
        return
    optimizer, device = store.engine.basic_optimizer, store.engine.device
    choice = kinds.declared_or_known(optimizer) or kinds.probed(
        Groups(optimizer, params), store.params, store.masters[0].tensor.device, device
    )
    if choice.kind is not Kind.ELEMENTWISE:
        raise UnsupportedError(
            f"{type(optimizer).__name__} needs whole tensors, because {choice.reason}, but {splitter} has "
            f"split the weights between ranks. Use an elementwise optimizer such as AdamW, or no {splitter}."
        )


def has_flat_state(store: Store) -> bool:
    return any(has_stepped(store.inner_optimizer.state.get(master.tensor)) for master in store.masters)


def _take_whole_states(view: ElementwiseView, record: Record) -> dict[str, State]:
    """By name. A flat state that was elementwise when it was saved is each tensor's own, laid end to end."""
    store = view.store
    view.open()
    view.restore(record)
    with view.calling():
        states = view.whole_states(range(len(store.params)))
    view.close()
    View.forget_state(store)
    for master in store.masters:
        store.masters.optimizer_of(master).state.pop(master.tensor, None)
    return {store.engine.param_names[store.params[index]]: state for index, state in states.items()}


def _choose(store: Store, groups: Groups) -> Choice:
    optimizer = groups.optimizer
    if (choice := kinds.declared_or_known(optimizer)) is not None:
        return choice
    if store.masters.are_whole:
        return Choice(Kind.GLOBAL, Source.KNOWN, "ZeRO-0 partitions nothing")
    choice = kinds.probed(groups, store.params, store.masters[0].tensor.device, store.engine.device)
    if choice.kind is Kind.ELEMENTWISE and optimizer is not store.inner_optimizer:
        return Choice(Kind.PER_TENSOR, Source.PROBED, "ZeRO would step torch's Adagrad in its place")
    return choice


def _class_of(store: Store, kind: Kind) -> type[View]:
    if kind is Kind.ELEMENTWISE:
        return ElementwiseView
    if store.masters.are_whole:
        return CopiesView
    if has_flat_state(store):
        offload.require_own_state(store)
        return FlatView
    if kind is Kind.PER_TENSOR and store.masters[0].sharded_over is not None:
        return PerTensorView
    if store.engine.has_moe_layers:
        raise UnsupportedError(
            f"{type(store.engine.basic_optimizer).__name__} has to see all parameters, but DeepSpeed's MoE "
            "layer gives each rank other experts. If it treats each tensor by itself, call "
            'dsdecouple.set_optimizer_kind(optimizer, "per_tensor"). Otherwise use another optimizer.'
        )
    return GlobalView


def _announce(store: Store, choice: Choice) -> None:
    if store.engine.global_rank != 0:
        return
    size = 4 * sum(full_shape(param).numel() for param in store.params)
    is_usual = choice.kind is Kind.ELEMENTWISE and choice.source is Source.KNOWN
    _log.log(
        logging.INFO if is_usual else logging.WARNING,
        "dsdecouple runs %s as %r, because %s: %s. dsdecouple.set_optimizer_kind() sets another kind.",
        type(store.engine.basic_optimizer).__name__,
        choice.kind.value,
        choice.reason,
        _SHOWN[choice.kind].format(size=f"{size:,} bytes", twice=f"{2 * size:,} bytes"),
    )
