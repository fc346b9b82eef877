"""The optimizer's code that runs outside its step: its step hooks, and methods such as `eval()`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from dsdecouple.engine import changes
from dsdecouple.errors import UnsupportedError
from dsdecouple.optimizers import hooks, offload, positions
from dsdecouple.optimizers.elementwise import ElementwiseView
from dsdecouple.optimizers.everything import GlobalView
from dsdecouple.optimizers.groups import nested
from dsdecouple.optimizers.per_tensor import PerTensorView
from dsdecouple.optimizers.view import View
from dsdecouple.overrides import Stock, overridden
from dsdecouple.state.controller import Controller


def with_its_settings(controller: Controller) -> AbstractContextManager[None]:
    """Have the update within use the settings that the program has made on its optimizer, or raise."""
    optimizer, view = controller.engine.basic_optimizer, controller.view
    offload.require_still_same(optimizer)
    sees_masters = view is not None and view.has_deepspeed_layout
    return nullcontext() if sees_masters else positions.as_given(optimizer)


@contextmanager
def firing_hooks(controller: Controller) -> Iterator[Callable[[], None] | None]:
    """Fire the step's pre hooks for the update within, and give what fires its post hooks, if it has any."""
    view, optimizer = controller.view, controller.engine.basic_optimizer
    if view is None and controller.outside is not None:  # Its own step() would fire them between the two.
        controller.ledger.unscale()
        hooks.fire(optimizer, "pre")
        with ExitStack() as silence:
            silence.enter_context(hooks.silenced(optimizer))
            yield partial(_fire_after, silence, optimizer)
    elif view is None or not view.fires_hooks:
        yield None
    else:
        if hooks.registered(view.optimizer, "pre"):
            _fire(controller, view, "pre")
            controller.ledger.meet("an update")
            controller.weight_edits.require_agreement()
        if not hooks.registered(view.optimizer, "post"):
            yield None
        elif isinstance(view, ElementwiseView) and not controller.whole_grads.is_on:
            with view.holding_gradients():
                yield partial(_fire_on_masters, controller, view)
        else:
            yield partial(_fire, controller, view, "post")


def _fire_after(silence: ExitStack, optimizer: Any) -> None:
    silence.close()
    hooks.fire(optimizer, "post")


def _fire(controller: Controller, view: View, when: hooks.When) -> None:
    with controller.dot_grads.shown():
        hooks.fire(view.optimizer, when)
    controller.weight_edits.sync_masters()


def _fire_on_masters(controller: Controller, view: ElementwiseView) -> None:
    """Fire the post hooks with the master weights in the groups, where a small edit is not rounded away."""
    with controller.dot_grads.shown(), view.showing_masters(), view.guarding("a post hook"):
        has_written, _ = view.watching_writes(partial(hooks.fire, view.optimizer, "post"))
    if has_written:
        controller.weight_edits.sync_masters()
        _write_weights(controller)


def beside(controller: Controller, name: str, /, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
    """Have the optimizer's tensors outside the model get the call that is made within, too."""
    return nullcontext() if controller.outside is None else controller.outside.beside(name, *args, **kwargs)


def step_outside_alone(controller: Controller) -> None:
    """Step only the tensors outside the model, in an update for which the model has no gradient."""
    hooks.fire(controller.engine.basic_optimizer, "pre")
    with beside(controller, "step"):
        pass
    hooks.fire(controller.engine.basic_optimizer, "post")


def own_method(name: str, controller: Controller, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    view, work = controller.view, partial(stock, *args, **kwargs)
    if view is not None and view.is_in_call:
        return work()
    with beside(controller, name, *args, **kwargs):
        if view is None:
            return work()
        touches, result = view.touches_weights(work)
        if touches:
            changes.follow(controller, f"optimizer.{name}()")
            return _call(controller, controller.view or view, name, work)
    return _block(controller, view, name, result) if isinstance(result, AbstractContextManager) else result


def weights_moved(controller: Controller, indices: Iterable[int]) -> None:
    store = controller.store
    controller.weight_edits.after_update()
    if not store.masters.are_the_params:
        # ZeRO writes past autograd, which would go on through a graph of the old weights unawares.
        torch.autograd.graph.increment_version([store.params[index] for index in indices])


def _call(controller: Controller, view: View, name: str, work: Callable[[], Any]) -> Any:
    call = f"optimizer.{name}()"
    controller.require_idle(call)
    controller.require_complete_update(call)
    controller.store.require_reloaded("lp_params", "hp_params", "optim_states")
    controller.track_weight_edits()
    controller.weight_edits.sync_masters()
    controller.dot_grads.store_edits(None)
    if isinstance(view, GlobalView) and controller.has_gradient():  # It shows the gradient too.
        controller.ledger.settle()
    zeroings: list[Callable[[], None]] = []
    with ExitStack() as stack:
        stack.enter_context(controller.backend.delegating())
        for each in nested(view.optimizer):  # The engine's gradient is dropped once the method is done.
            later = partial(_postpone, zeroings, view.optimizer.zero_grad)
            stack.enter_context(overridden(each, zero_grad=later))
        has_written, result = view.call(name, work)
    if has_written:
        _write_weights(controller)
    for zero_grad in zeroings:
        zero_grad()
    if isinstance(result, UnsupportedError):
        raise result
    return result


@contextmanager
def _block(
    controller: Controller, view: View, name: str, block: AbstractContextManager[Any]
) -> Iterator[Any]:
    """Run the `with` block of an optimizer's method that swaps weights in for its length."""
    if isinstance(view, PerTensorView):
        raise UnsupportedError(
            f"optimizer.{name}() returns a context manager, which cannot be run a bucket at a time. Call "
            'dsdecouple.set_optimizer_kind(optimizer, "global") before the set-up.'
        )
    with ExitStack() as stack:
        entered = _call(controller, view, name, block.__enter__)
        stack.push(lambda *error: _call(controller, view, name, partial(block.__exit__, *error)))
        yield entered


def _write_weights(controller: Controller) -> None:
    controller.store.masters.write_weights()
    weights_moved(controller, range(len(controller.store.params)))


def _postpone(queue: list[Callable[[], None]], function: Stock, *args: Any, **kwargs: Any) -> None:
    queue.append(partial(function, *args, **kwargs))
