"""What the import does to DeepSpeed: the patches on its classes, and the hooks on each engine."""

import inspect
from collections.abc import Callable
from typing import Any

from dsdecouple.activation.patches import Add, Describe, Patch, method
from dsdecouple.backend import frozen_groups, lifetime, support
from dsdecouple.backend import patch_points as points
from dsdecouple.backend.accessors import watch_accessors
from dsdecouple.backend.param_groups import note_groups
from dsdecouple.backend.partitioning import order_gathers_after_writes
from dsdecouple.backend.patch_points import of_engine
from dsdecouple.backend.weight_gathers import waiting_for_each
from dsdecouple.backprop import backward, hooks, zero3
from dsdecouple.devices import collectives
from dsdecouple.engine import (
    casts,
    changes,
    checkpoint_calls,
    joint_clips,
    opt_in,
    precision,
    stock_methods,
    waiting,
    weight_calls,
)
from dsdecouple.engine.api import Engine
from dsdecouple.errors import PhaseOrderError, UnsupportedError
from dsdecouple.gradients import attribute
from dsdecouple.optimizers import dummy_step, positions
from dsdecouple.overrides import Stock
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.values import Activity
from dsdecouple.weights import given_dtypes, real


def _init(stock: Stock, engine: Engine, /, *args: Any, **kwargs: Any) -> None:
    model = inspect.signature(stock).bind(*args, **kwargs).arguments["model"]
    try:
        with weight_calls.making_engine(model):
            stock(*args, **kwargs)
    except (RuntimeError, AssertionError) as error:
        if refusal := support.explain_failed_start(model, error):
            raise UnsupportedError(refusal.message("deepspeed.initialize()")) from error
        raise
    _attach(controller := Controller(engine))
    casts.finish(controller)
    controller.whole_grads.start()
    opt_in.start_if_due(controller)


def _backward(stock: Stock, engine: Engine, /, *args: Any, **kwargs: Any) -> Any:
    if (controller := registry.find(engine)) is not None:
        opt_in.start_if_due(controller)
    with changes.around_backward():
        return backward.engine_backward(stock, engine, *args, **kwargs)


def _attach(controller: Controller) -> None:
    stays_real = weight_calls.take_weights(controller)
    _put_hooks(controller)
    registry.add(controller)
    if stays_real:
        controller.track_weight_edits()


def _put_hooks(controller: Controller) -> None:
    controller.hooks_coming(_put_hooks)
    try:
        zero3.watch(controller)
        if controller.backend.has_store:
            hooks.watch_parameters(controller)
            controller.store.watch()
            stock_methods.watch_optimizers(controller)
            watch_accessors(controller, controller.cleanup)
    except BaseException:  # A missing name leaves no hook behind, and the engine unregistered.
        controller.cleanup.close()
        raise


def _forward(stock: Stock, engine: Engine, /, *args: Any, **kwargs: Any) -> Any:
    if (controller := registry.find(engine)) is not None:
        weight_calls.before_forward(controller)
        changes.before_forward(controller)
    return stock(*args, **kwargs)


def _destroy(stock: Stock, engine: Engine) -> None:
    if (controller := registry.find(engine)) is not None:
        registry.remove(controller)
    lifetime.mark_destroyed(engine)
    stock()


_WRAPPED: dict[str, Callable[..., Any]] = {
    "backward": _backward,
    "step": stock_methods.engine_step,
    "zero_grad": stock_methods.engine_zero_grad,
}
_ADDED = [name for name in vars(Engine) if not name.startswith("_") and name not in _WRAPPED]
_HANDLERS: list[tuple[points.Points, Callable[..., Any]]] = [
    (of_engine("__init__"), _init),
    (of_engine("destroy"), _destroy),
    (of_engine("set_train_batch_size"), stock_methods.set_train_batch_size),
    ([("torch.nn.modules.module", "Module.zero_grad")], stock_methods.module_zero_grad),
    (of_engine("_configure_optimizer"), positions.configure_optimizer),
    (of_engine("_configure_tensor_parallel"), support.split_keeping_all),
    (points.CONFIGURE_MODEL, casts.configure_model),
    (points.NEW_ZERO_INIT, precision.new_zero_init),
    (points.AUTOCAST, precision.autocast),
    (of_engine("fp16_auto_cast"), precision.casts_inputs),
    (points.WRAPPING, note_groups),
    (points.NEW_FLATTENING_WRAPPER, frozen_groups.new_wrapper),
    (points.DUMMY_STEP, dummy_step.take),
    (points.BACKWARD_PROLOGUE, hooks.prologue),
    (points.OUTPUT_GRADIENT, hooks.output_gradient),
    (points.BACKWARD_EPILOGUE, hooks.epilogue),
    (points.REDUCTION, hooks.reduction),
    (of_engine("coalesce_grad_reduction"), hooks.coalescing),
    (points.LINEAR_BACKWARD, zero3.linear_backward),
    (points.GATHER_MODEL, weight_calls.save),
    (of_engine("save_checkpoint"), checkpoint_calls.save_checkpoint),
    (of_engine("load_checkpoint"), checkpoint_calls.load_checkpoint),
    (of_engine("save_16bit_model"), checkpoint_calls.save_16bit_model),
    (of_engine("empty_partition_cache"), weight_calls.release),
    (of_engine("offload_states", "reload_states"), weight_calls.move_states),
    (points.GATHER_SEVERAL, waiting_for_each),
    (of_engine("forward"), _forward),
    (points.PARTITION, weight_calls.partition),
    (points.ENTER_GATHERED, weight_calls.enter_gathered),
    (points.LEAVE_GATHERED, weight_calls.leave_gathered),
]

PATCHES: list[Patch] = [
    *(Add(*of_engine(name)[0], getattr(Engine, name)) for name in _ADDED),
    *(Describe(*of_engine(name)[0], getattr(Engine, name)) for name in _WRAPPED),
    *(method(*of_engine(name)[0], handler) for name, handler in _WRAPPED.items()),
    *(method(*point, handler) for where, handler in _HANDLERS for point in where),
    *joint_clips.PATCHES,
    *waiting.PATCHES,
]


def started() -> None:
    """Go on with the engines that the layer has had, and take on those that were made without it."""
    for controller in registry.waiting():
        _take_on(controller)
    for engine in lifetime.existing_engines():
        if registry.find(engine) is None:
            _take_on(Controller(engine))
    given_dtypes.switch_on()
    waiting.switch_on()


def _take_on(controller: Controller) -> None:
    _attach(controller)
    order_gathers_after_writes()  # Stock's update or load may still be writing.
    controller.switched_on()
    controller.whole_grads.start()


def stopping() -> None:
    """Leave every engine as stock expects it."""
    alive = registry.controllers()
    if any(controller.activity is not Activity.IDLE for controller in alive):
        raise PhaseOrderError(
            "dsdecouple.disable() cannot be called inside gathered_grads() or a backward. "
            "Call it between updates."
        )
    if any(each.is_supported and _is_left_unfinished(each) for each in alive):
        raise PhaseOrderError(
            "dsdecouple.disable() would leave DeepSpeed a gradient that it cannot finish. Call it between "
            "updates, or call zero_grad() first."
        )
    for controller in alive:
        if controller.view is not None and controller.view.needs_the_layer:
            controller.warn_once(
                f"Without dsdecouple, DeepSpeed shows {type(controller.view.optimizer).__name__} flat "
                "shards, and neither uses nor saves its state. Call dsdecouple.enable() before the next "
                "update or save."
            )
        if controller.outside is not None:
            controller.warn_once(
                "Without dsdecouple, nothing trains this optimizer's tensors outside the model. Call "
                "dsdecouple.enable() before the next update or save."
            )
    for controller in alive:  # All first, since a removal ends a conflict and so changes the others' mode.
        controller.switching_off()
    for controller in alive:
        registry.set_aside(controller)
    given_dtypes.switch_off()
    real.switch_off()
    attribute.PATCHES.remove()
    waiting.switch_off()
    collectives.unhook()


def _is_left_unfinished(controller: Controller) -> bool:
    loop, store, window = controller.stock_loop, controller.store, controller.window
    has_intervened = (
        controller.is_driven or loop.is_edited or store.gradients.has_been_read or store.loss_scale.active
    )
    return window.is_assigned or (window.had_backward and has_intervened)
