"""The optimizer's code that runs outside its step: its step hooks, and methods such as `eval()`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from dsdecouple.errors import UnsupportedError
from dsdecouple.optimizers import hooks, offload, positions
from dsdecouple.optimizers.elementwise import ElementwiseView
from dsdecouple.optimizers.everything import GlobalView
from dsdecouple.optimizers.groups import nested
from dsdecouple.optimizers.per_tensor import PerTensorView
from dsdecouple.optimizers.view import View
from dsdecouple.overrides import Stock, overridden
from dsdecouple.state.controller import Controller
from dsdecouple.state.values import Activity


def with_its_settings(controller: Controller) -> AbstractContextManager[None]:
    """Have the update within use the settings that the program has made on its optimizer, or raise."""
    optimizer, view = controller.engine.basic_optimizer, controller.view
    offload.require_still_same(optimizer)
    sees_masters = view is not None and view.has_deepspeed_layout
    return nullcontext() if sees_masters else positions.as_given(optimizer)


@contextmanager
def firing_hooks(controller: Controller) -> Iterator[Callable[[], None] | None]:
    """Fire the step's pre hooks for the update within, and give what fires its post hooks, if it has any."""
    view = controller.view
    if view is None and controller.outside is not None:  # Its own step() would fire them between the two.
        optimizer = controller.store.optimizer
        controller.ledger.unscale()
        hooks.fire(optimizer, "pre")
        with ExitStack() as silence:
            silence.enter_context(hooks.silenced(optimizer))
            yield partial(_fire_after, silence, optimizer)
        return
    if view is None or not view.fires_hooks or not hooks.has_any(view.optimizer):
        yield None
        return
    if controller.whole_grads.is_set_aside:
        on_whole_tensors = partial(_fire_on_whole_tensors, controller, view)
        on_whole_tensors("pre")
        yield partial(on_whole_tensors, "post") if hooks.registered(view.optimizer, "post") else None
        return

    def fire(when: hooks.When) -> None:
        with view.guarding(f"a {when} hook", lambda: controller.activity is Activity.GATHERED_GRADS):
            hooks.fire(view.optimizer, when)

    def fire_post_hooks() -> None:
        work = partial(fire, "post")
        if not isinstance(view, ElementwiseView):
            work()
        elif view.watching_writes(work)[0]:
            controller.weight_edits.sync_masters()
            _write_weights(controller)

    with view.with_hooks() as fill_master_grads:
        fill_master_grads()
        revision = controller.ledger.revision
        fire("pre")
        if controller.ledger.revision != revision:  # A hook has clipped through the engine.
            fill_master_grads()
        controller.weight_edits.sync_masters()
        yield fire_post_hooks if hooks.registered(view.optimizer, "post") else None


def _fire_after(silence: ExitStack, optimizer: Any) -> None:
    silence.close()
    hooks.fire(optimizer, "post")


def _fire_on_whole_tensors(controller: Controller, view: View, when: hooks.When) -> None:
    with controller.whole_grads.brought_back():
        hooks.fire(view.optimizer, when)
    controller.weight_edits.sync_masters()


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
            return _call(controller, view, name, work)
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
    if isinstance(view, GlobalView) and controller.has_gradient():  # It shows the gradient too.
        controller.ledger.settle()
    zeroings: list[Callable[[], None]] = []
    with ExitStack() as stack:
        stack.enter_context(controller.whole_grads.set_aside())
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
