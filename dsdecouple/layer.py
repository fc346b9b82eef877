"""What the import does to DeepSpeed: the patches on its classes, and the hooks on each engine."""

import gc
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from deepspeed import DeepSpeedEngine

from dsdecouple import registry, weight_calls
from dsdecouple.activation.patches import Add, Patch, Wrap
from dsdecouple.backprop import entry, hooks, zero3
from dsdecouple.errors import PhaseOrderError, UnsupportedError
from dsdecouple.gradients import rebuilt, support
from dsdecouple.gradients.accessors import watch_accessors
from dsdecouple.gradients.ledger import Ledger
from dsdecouple.overrides import intercept
from dsdecouple.phases import gathered, gradient_methods, groups, phases, stepping, torch_clips, zeroing
from dsdecouple.state import EngineState

_ENGINE = "deepspeed.runtime.engine"

_METHODS: list[Callable[..., Any]] = [
    phases.accumulation_boundary,
    phases.clip_grad_norm_,
    phases.optimizer_step,
    phases.scheduler_step,
    phases.was_clipped,
    gradient_methods.grad_norm,
    gradient_methods.grad_norms,
    gradient_methods.clip_grad_value_,
    gradient_methods.scale_grads_,
    gradient_methods.unscale_grads_,
    gradient_methods.get_grad,
    gradient_methods.set_grad,
    gathered.gathered_grads,
    zero3.keep_gathered,
]


def _init(wrapped: Callable[..., None], engine: DeepSpeedEngine, args: Any, kwargs: Any) -> None:
    try:
        wrapped(*args, **kwargs)
    except (RuntimeError, AssertionError) as error:
        model = inspect.signature(wrapped).bind(*args, **kwargs).arguments["model"]
        if cause := support.explain_failed_start(model, error):
            raise UnsupportedError(f"deepspeed.initialize() does not support {cause}") from error
        raise
    _attach(engine)


def _destroy(wrapped: Callable[..., None], engine: DeepSpeedEngine, args: Any, kwargs: Any) -> None:
    state = registry.find(engine)
    if state is not None:
        registry.remove(state)
    vars(engine)["_destroyed"] = True  # DeepSpeed 0.19.9 keeps no record of it.
    wrapped(*args, **kwargs)


PATCHES: list[Patch] = [
    *(Add(_ENGINE, f"DeepSpeedEngine.{method.__name__}", method) for method in _METHODS),
    Wrap(_ENGINE, "DeepSpeedEngine.__init__", _init),
    Wrap(_ENGINE, "DeepSpeedEngine.destroy", _destroy),
    Wrap(_ENGINE, "DeepSpeedEngine.backward", entry.engine_backward),
    Wrap(_ENGINE, "DeepSpeedEngine.step", stepping.engine_step),
    Wrap(_ENGINE, "DeepSpeedEngine.set_train_batch_size", stepping.set_train_batch_size),
    Wrap(_ENGINE, "DeepSpeedEngine.zero_grad", zeroing.engine_zero_grad),
    Wrap(_ENGINE, "DeepSpeedEngine._backward_prologue", hooks.prologue),
    Wrap(_ENGINE, "DeepSpeedEngine._backward_prologue_per_tensor", hooks.output_gradient),
    Wrap(_ENGINE, "DeepSpeedEngine._backward_epilogue", hooks.epilogue),
    Wrap(_ENGINE, "DeepSpeedEngine.allreduce_gradients", hooks.reduction),
    Wrap(_ENGINE, "DeepSpeedEngine._flush_coalesced_reduction_zero12", hooks.reduction),
    Wrap(_ENGINE, "DeepSpeedEngine._flush_coalesced_reduction_zero3", hooks.reduction),
    Wrap("deepspeed.runtime.zero.linear", "LinearFunctionForZeroStage3.backward", zero3.linear_backward),
    Wrap("torch.nn.modules.module", "Module.zero_grad", zeroing.module_zero_grad),
    *torch_clips.PATCHES,
    *weight_calls.PATCHES,
]


def started() -> None:
    """Take on the engines that were made before the layer was switched on."""
    for engine in [found for found in gc.get_objects() if issubclass(type(found), DeepSpeedEngine)]:
        finished = "_compile_kwargs" in vars(engine)
        if finished and not vars(engine).get("_destroyed") and registry.find(engine) is None:
            _attach(engine)


def stopping() -> None:
    """Leave every engine as stock expects it."""
    states = registry.states()
    if any(state.in_gathered_grads or state.in_backward for state in states):
        raise PhaseOrderError(
            "dsdecouple.disable() cannot be called inside gathered_grads() or a backward. "
            "Call it between updates."
        )
    if any(state.driven and state.window.had_backward and _has_intervened(state) for state in states):
        raise PhaseOrderError(
            "dsdecouple.disable() would leave DeepSpeed a gradient that it cannot finish. Call it between "
            "updates, or call zero_grad() first."
        )
    for state in states:
        state.weight_edits.keep()
        if state.driven and state.phased:
            zeroing.discard(state)  # What is left has been applied, and stock would apply it again.
        registry.remove(state)


def _has_intervened(state: EngineState) -> bool:
    return (
        state.phased or state.window.decoupled or state.store.has_been_read or state.store.loss_scale.active
    )


def _attach(engine: DeepSpeedEngine) -> None:
    state = registry.add(engine)
    if state.partitioning is not None:
        zero3.watch_modules(state, state.partitioning)
    if not state.has_store:
        return
    hooks.watch_parameters(state)
    state.store.watch(state.cleanup)
    rebuilt.share_groups(engine, state.cleanup)
    optimizer, inner = state.store.optimizer, state.store.inner_optimizer
    _redirect(state, optimizer, "step", stepping.optimizer_step, even_while_delegating=True)
    _redirect(state, optimizer, "zero_grad", zeroing.optimizer_zero_grad)
    if inner is not optimizer:
        _redirect(state, optimizer, "state_dict", weight_calls.optimizer_state_dict)
        for each in {inner, engine.basic_optimizer}:  # They differ where ZeRO has built it anew.
            _redirect(state, each, "step", stepping.inner_step)
            _redirect(state, each, "zero_grad", zeroing.inner_zero_grad)
            _redirect(state, each, "add_param_group", groups.add_param_group)

    reference = weakref.ref(state)

    def ledger_at_rest() -> Ledger | None:
        alive = reference()
        busy = alive is None or not alive.driven or alive.in_backward or alive.delegating
        return None if busy or alive is None or alive.engine.inside_no_sync_ctxt else alive.ledger

    watch_accessors(state.ledger, ledger_at_rest, state.cleanup)


def _redirect(
    state: EngineState,
    optimizer: object,
    name: str,
    handler: Callable[..., Any],
    *,
    even_while_delegating: bool = False,
) -> None:
    reference = weakref.ref(state)  # The optimizer may outlive its engine, and must not keep it alive.

    def redirected(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        alive = reference()
        if alive is None or not alive.driven or (alive.delegating and not even_while_delegating):
            return original(*args, **kwargs)
        return handler(alive, original, *args, **kwargs)

    state.cleanup.callback(intercept(optimizer, name, redirected))
