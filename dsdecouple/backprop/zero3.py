"""ZeRO-3's module hooks, in a backward that is pruned, repeated, or meant for another engine."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed import DeepSpeedEngine

from dsdecouple import arguments, registry
from dsdecouple.arguments import Tensors
from dsdecouple.backprop import graph, lifecycle, session
from dsdecouple.errors import UnsupportedError
from dsdecouple.gradients.partitioning import Partitioning
from dsdecouple.gradients.shards import fill_missing_grads, full_shape
from dsdecouple.overrides import intercept
from dsdecouple.state import EngineState


@contextmanager
def keep_gathered(self: DeepSpeedEngine, params: Tensors | None = None) -> Iterator[None]:
    """Hold ZeRO-3 parameters whole, which a double backward needs. Below ZeRO-3 this holds nothing.

    The forward, `torch.autograd.grad(..., create_graph=True)` and the backward all go inside. So does an edit
    of the weights in place.
    """
    state = registry.state_of(self)
    listed = arguments.parameters(state, params)
    state.weight_edits.watch()
    if state.partitioning is None:
        if self.zero_optimization_partition_weights():
            state.require_driven("keep_gathered()")
        yield
        return
    with state.partitioning.holding(listed):
        yield


def watch_modules(state: EngineState, partitioning: Partitioning) -> None:
    reference = weakref.ref(state)

    def watch(name: str, before: Callable[[EngineState, Partitioning, torch.nn.Module], bool]) -> None:
        def hook(original: Callable[[Any], None], module: torch.nn.Module) -> None:
            alive = reference()
            if alive is None or alive.partitioning is None or before(alive, alive.partitioning, module):
                original(module)

        state.cleanup.callback(intercept(partitioning.offload, name, hook))

    watch("pre_sub_module_forward_function", _before_module_forward)
    watch("pre_sub_module_backward_function", _before_module_backward)
    watch("post_sub_module_backward_function", _before_backward_release)
    watch("post_sub_module_forward_function", _before_forward_release)
    partitioning.allow_repeated_backwards(state.cleanup)
    if state.has_store:
        _gate_leaf_hooks(state)


def _before_module_forward(_state: EngineState, partitioning: Partitioning, module: torch.nn.Module) -> bool:
    partitioning.settle_foreign_prefetches(module)
    return True


def _before_backward_release(
    _state: EngineState, partitioning: Partitioning, _module: torch.nn.Module
) -> bool:
    # A double backward leaves modules that it has not entered, and stock asserts that none does.
    return partitioning.is_in_module_backward


def _before_forward_release(state: EngineState, partitioning: Partitioning, module: torch.nn.Module) -> bool:
    if (
        graph.current_task() != -1
        and not partitioning.is_in_module_backward
        and not graph.is_in_reentrant_node()
    ):
        # A non-reentrant checkpoint around the whole engine is recomputing. It saves frozen parameters
        # themselves, and ZeRO-3 keeps those whole only for a checkpoint inside the model.
        running = session.current()
        frozen = [param for param in module.parameters(recurse=False) if not param.requires_grad]
        if running is not None and frozen:
            running.pass_through(state)
            running.until_autograd_ends.enter_context(partitioning.holding(frozen))
    return True


def _before_module_backward(state: EngineState, partitioning: Partitioning, module: torch.nn.Module) -> bool:
    if torch.is_grad_enabled():  # Within a backward, that means create_graph=True.
        if partitioning.releases_any(module):
            raise UnsupportedError(
                "A backward with create_graph=True needs ZeRO-3 parameters to stay whole. Put the forward, "
                "torch.autograd.grad() and the backward inside `with engine.keep_gathered():`."
            )
        partitioning.built_second_order_graph = partitioning.is_holding
    partitioning.settle_foreign_prefetches(module)
    running = session.current()
    if running is not None:
        running.pass_through(state)
    elif (
        graph.is_restricted()
        and not state.in_backward
        and partitioning.releases_after != graph.current_task()
    ):
        # No epilogue follows torch.autograd.grad().
        partitioning.releases_after = graph.current_task()
        counts = partitioning.release_counts()
        graph.after_this_backward(partitioning.release_unused)
        graph.after_this_backward(lambda: partitioning.restore_release_counts(counts))
    return True


def _gate_leaf_hooks(state: EngineState) -> None:
    """A leaf module's hook makes up zero gradients and reduces them, whoever the backward is for."""
    optimizer = state.engine.optimizer
    reference = weakref.ref(state)
    for handle, params in zip(optimizer._leaf_module_hooks, optimizer.leaf_parameters.values(), strict=True):
        hooks = handle.hooks_dict_ref()
        if handle.id not in hooks:  # Destroyed while the layer was off, of which 0.19.9 keeps no record.
            continue
        original = hooks[handle.id]
        indices = [state.store.index_of[id(param)] for param in params]

        def gated(*args: Any, original: Any = original, indices: list[int] = indices) -> None:
            alive = reference()
            if alive is None or not alive.driven or _leaf_takes_part(alive, indices):
                original(*args)

        hooks[handle.id] = gated
        state.cleanup.callback(_replace_hook, hooks, handle.id, original)


def _replace_hook(hooks: dict[int, Any], key: int, hook: Any) -> None:
    if key in hooks:
        hooks[key] = hook


def _leaf_takes_part(state: EngineState, indices: list[int]) -> bool:
    running = session.current()
    if not (state.in_backward if running is None else state in running.factors):
        # If its parameters get gradients after all, the end of the backward finds them.
        return False
    params = [state.store.params[index] for index in indices]
    if any(param.shape != full_shape(param) for param in params):
        # With no gradient for its input, it fires before the module's backward, and would fail.
        fill_missing_grads(param for param in params if param.requires_grad)
        return False
    for index in indices:
        lifecycle.before_bucketing(state, index)
    return True


def linear_backward(wrapped: Callable[..., Any], _instance: None, args: Any, kwargs: Any) -> Any:
    """ZeRO-3 replaces `F.linear` in the whole process, by one that computes every gradient it could."""
    if not graph.is_restricted():
        return wrapped(*args, **kwargs)
    context, *grads = args
    return wrapped(_PrunedContext(context), *grads, **kwargs)


class _PrunedContext:
    def __init__(self, context: Any) -> None:
        self._context = context
        needed = [graph.needs(node) for node, _ in context.next_functions]
        self.needs_input_grad = (*needed, False)  # Without a bias there is no third edge.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)
