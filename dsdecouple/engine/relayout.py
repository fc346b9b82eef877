"""Lays an engine out again for other parameters, and carries over what the rest have.

That is their master weights, the optimizer's state and any gradient. All ranks do this together.
"""

from collections.abc import Callable, Collection
from itertools import chain, compress

import torch
import torch.distributed as dist
from torch import Tensor

from dsdecouple.backend import parallelism, partitions, rewrapping
from dsdecouple.backend.param_groups import note_given
from dsdecouple.backend.params import (
    assign_grad,
    full_shape,
    has_partition,
    native_grads,
    requires_grad_flipped,
    unwatched,
)
from dsdecouple.backend.partitioning import order_gathers_after_writes
from dsdecouple.backend.prefetches import wait_for_prefetches
from dsdecouple.devices.transfers import upload
from dsdecouple.engine import casts, weight_calls
from dsdecouple.gradients.moving import Moving
from dsdecouple.optimizers.groups import set_group_params
from dsdecouple.optimizers.kinds import SKIPS_DUMMY_STEP
from dsdecouple.optimizers.view import master_views
from dsdecouple.overrides import added, do_nothing
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.layout import Changes
from dsdecouple.state.skeletons import Skeleton
from dsdecouple.weights import views


@native_grads
def lay_out(controller: Controller, changes: Changes, trained: Collection[Tensor]) -> None:
    """Follow these changes, with master weights for the `trained` parameters."""
    with torch.inference_mode(False), torch.no_grad():
        wait_for_prefetches(controller.engine.param_names)
        if controller.backend.has_store:
            with views.following([*controller.store.params, *trained]), controller.dot_grads.following():
                _lay_out_trainer(controller, changes, set(trained))
            controller.whole_grads.states_moved()
        else:
            controller.weight_edits.before_release()
            controller.cleanup.close()
            with weight_calls.making_engine(controller.engine.module):
                _adopt(controller, changes)
            _start_again(controller)


def _lay_out_trainer(controller: Controller, changes: Changes, trained: set[Tensor]) -> None:
    engine, store = controller.engine, controller.store
    is_wrapped, before = not store.masters.are_the_params, set(store.params)
    members = list(chain(*changes.groups))
    newcomers = [param for param in members if param not in before and param in trained]
    leaving = [param for param in store.params if param not in trained]
    with unwatched():  # From a backward before the layer could follow.
        with_gradient = _on_any_rank(controller, newcomers, lambda param: param.grad is not None)
    controller.require_same_edits()
    controller.whole_grads.states_will_move()
    controller.ledger.meet("a change of what is trained")
    controller.ledger.settle()
    give_state = do_nothing if controller.view is None else controller.view.hand_on()

    # Nothing refuses from here on.
    weights = Moving.of_runs(store, master_views(store), range(len(store.params))) if is_wrapped else None
    gradients, own_gradients = _take_gradients(controller, with_gradient)
    controller.weight_edits.before_release()
    controller.cleanup.close()
    group_count = len(store.masters)
    store.let_go()
    flipped = [param for param in members if param.requires_grad != (param in trained)]
    with requires_grad_flipped([param for param in flipped if param.is_floating_point()]):
        with weight_calls.making_engine(engine.module):
            if is_wrapped:
                rewrapping.unwrap(engine, group_count)
            _adopt(controller, changes)
            if is_wrapped:
                casts.recast(engine, newcomers, leaving)
            _wrap(controller, changes.groups, is_wrapped=is_wrapped)
        _start_again(controller)
        casts.finish(controller)
    controller.go_on_driving()

    if weights is not None:
        _put_weights(controller, weights)
    lost = set(give_state(controller.view) or ())
    if leaving:
        controller.layout.note_lost(_on_any_rank(controller, leaving, lost.__contains__))
    _put_gradients(controller, gradients, own_gradients)


def _adopt(controller: Controller, changes: Changes) -> None:
    """Take on the module's new parameters. As at the set-up, rank 0's values count."""
    engine = controller.engine
    if isinstance(engine.module, Skeleton):
        engine.module.hold(set(chain(*changes.groups)))
    for param in changes.added:
        casts.note_added(param)
        if not (has_partition(param) or engine.zero_optimization_partition_weights()):
            param.data = param.data.to(engine.device).contiguous()
            partitions.broadcast(param.data, parallelism.holders_of(engine, param), 0)
    rewrapping.know_module(engine)


def _wrap(controller: Controller, groups: list[list[Tensor]], *, is_wrapped: bool) -> None:
    engine, optimizer = controller.engine, controller.engine.basic_optimizer
    if is_wrapped:
        set_group_params(optimizer, ([p for p in params if p in engine.param_names] for params in groups))
        with added(optimizer, **{SKIPS_DUMMY_STEP: True}):
            rewrapping.wrap(engine, controller.store.foreign_params)
    note_given(engine, groups)


def _start_again(controller: Controller) -> None:
    controller.laid_out()
    controller.put_hooks(controller)
    registry.renew(controller)
    order_gathers_after_writes()
    controller.weight_edits.after_release()


def _put_weights(controller: Controller, weights: Moving) -> None:
    store = controller.store
    runs, slots = master_views(store), store.masters.slot_of
    for index, whole in weights.wholes():
        if (run := runs.get(index)) is not None:
            run.copy_(whole.view(-1).narrow(0, slots[index].start, slots[index].numel).view(run.shape))
    controller.weight_edits.start_afresh()


def _on_any_rank(
    controller: Controller, params: list[Tensor], holds: Callable[[Tensor], bool]
) -> list[Tensor]:
    flags = upload([0, *map(holds, params)], torch.int32, controller.engine.device)
    dist.all_reduce(flags, group=parallelism.all_ranks(controller.engine))
    return list(compress(params, flags.tolist()[1:]))


def _take_gradients(
    controller: Controller, newcomers: list[Tensor]
) -> tuple[Moving, dict[Tensor, Tensor | None]]:
    """The engine's gradient, and this rank's own of each of these."""
    store = controller.store
    shards = store.gradients.collect()
    store.gradients.drop_unused()
    sharded_over = {at: store.reduction.placements[at].sharded_over for at in store.gradients.with_gradient}
    gradients = Moving(store, shards, sharded_over, copy=True)
    controller.dot_grads.dropping(None)
    store.gradients.discard(set_to_none=True)
    with unwatched():
        own = {param: param.grad for param in newcomers}
    for param in newcomers:
        assign_grad(param, None)
    return gradients, own


def _put_gradients(controller: Controller, gradients: Moving, own: dict[Tensor, Tensor | None]) -> None:
    store, engine = controller.store, controller.engine
    if indices := [*gradients.indices(), *(store.index_of[id(param)] for param in own)]:
        store.gradients.ensure_gradients(indices)
    for index, whole in gradients.wholes():
        controller.ledger.overwrite({index: whole})
    while own:
        param, grad = own.popitem()
        mean = torch.zeros(full_shape(param), dtype=torch.float32, device=engine.device)
        if grad is not None:
            mean.add_(grad, alpha=1 / parallelism.divisor(engine))
        dist.all_reduce(mean, group=parallelism.replicas_of(engine, param))
        controller.ledger.overwrite({store.index_of[id(param)]: mean})
