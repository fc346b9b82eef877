"""The engine's public methods. The layer copies them onto `DeepSpeedEngine`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import wrapt

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine as _Base
    from torch import Tensor

    from dsdecouple import arguments
    from dsdecouple.arguments import Tensors
    from dsdecouple.engine import changes, update
    from dsdecouple.engine import gradient_access as access
    from dsdecouple.skipped import SkippedUpdate
    from dsdecouple.state import registry
    from dsdecouple.state.controller import Controller
else:  # Naming the type must load neither torch nor DeepSpeed.
    _Base = ABC
    access = wrapt.lazy_import("dsdecouple.engine.gradient_access")
    arguments = wrapt.lazy_import("dsdecouple.arguments")
    changes = wrapt.lazy_import("dsdecouple.engine.changes")
    registry = wrapt.lazy_import("dsdecouple.state.registry")
    update = wrapt.lazy_import("dsdecouple.engine.update")


class Engine(_Base):  # type: ignore[misc]
    """A `DeepSpeedEngine` with the layer's methods. Annotate what `deepspeed.initialize` returns with it.

    All ranks call these methods together, with the same arguments. Every gradient and norm is as PyTorch
    would hold it: averaged over ranks, free of the loss scale, and with earlier clips and edits in it.
    """

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return cls is Engine and any(base.__name__ == "DeepSpeedEngine" for base in other.__mro__)

    # DeepSpeed's own methods, which the layer wraps.

    @abstractmethod
    def backward(
        self,
        loss: Tensor,
        retain_graph: bool = False,
        scale_wrt_gas: bool = True,
        *,
        inputs: Tensors | None = None,
    ) -> Tensor:
        """Accumulate the gradient of `loss`, and return the loss as it was divided.

        Args:
            loss: A tensor of one element.
            retain_graph: Keep the graph for another backward.
            scale_wrt_gas: Divide by each engine's `gradient_accumulation_steps`.
            inputs: A tensor, a module, an engine or an iterable of these. Gradients accumulate only there.
        """

    @abstractmethod
    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Do whichever of boundary, clip, update and `zero_grad()` this micro-batch still lacks.

        Args:
            lr_kwargs: Arguments for the scheduler's `step()`.
        """

    @abstractmethod
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every gradient, wherever ZeRO keeps it. The count of micro-batches stays.

        Args:
            set_to_none: If False, each gradient becomes zeros, which decay and momentum act on.
        """

    # The phases.

    def start_phases(self) -> None:
        """Switch the engine to the phases and do nothing else, so that the first backward is PyTorch's."""
        _ready(self, "start_phases()", is_phase=True).phase_called()

    def accumulation_boundary(self, force: bool = False) -> bool:
        """End a micro-batch, and say whether it ends its window, whose gradient is then reduced.

        Args:
            force: End the window here, as after the last batch of an epoch.
        """
        controller = _ready(self, "accumulation_boundary()", is_phase=True)
        force = arguments.flag("force", force)
        controller.phase_called()
        return update.end_micro_batch(controller, force=force)

    def clip_grad_norm_(
        self, max_norm: float | Tensor | None = None, norm_type: float = 2.0, *, params: Tensors | None = None
    ) -> Tensor:
        """Clip the gradient by its norm, as torch does, and return the norm before clipping.

        Args:
            max_norm: Above 0. None takes a `gradient_clipping` that is written in the config, and otherwise
                only measures, as `inf` does.
            norm_type: The p of the norm: above 0, or `inf`.
            params: The parameters or modules to clip, if not all.
        """
        controller = _ready(self, "clip_grad_norm_()", is_phase=True)
        stated = controller.backend.stated_threshold() or math.inf
        threshold = stated if max_norm is None else arguments.max_norm(max_norm)
        order, selection = arguments.norm_type(norm_type), access.select(controller, params)
        norm = update.clip(controller, threshold, order, selection)
        controller.phase_called()
        return access.as_tensor(controller, norm)

    def clip_grad_value_(self, clip_value: float | Tensor, *, params: Tensors | None = None) -> None:
        """Clamp each element of the gradient.

        Args:
            clip_value: The largest magnitude that an element keeps.
            params: The parameters or modules to clamp, if not all.
        """
        controller = _ready(self, "clip_grad_value_()", is_phase=True)
        bound = arguments.at_least_zero("clip_value", clip_value)
        selection = access.select(controller, params)
        controller.dot_grads.await_reads(completes=True)
        controller.ledger.clip_value(bound, selection)
        controller.clipped(bound)
        controller.phase_called()

    def was_clipped(self) -> bool:
        """Whether the loop has given this window a finite threshold, by norm or by value."""
        return registry.controller_of(self).window.is_clipped

    def optimizer_step(self, *, step_scheduler: bool = True, lr_kwargs: dict[str, Any] | None = None) -> bool:
        """Apply the accumulated gradient, and start a new window. This neither clips nor zeroes.

        Args:
            step_scheduler: Advance the engine's scheduler too.
            lr_kwargs: Arguments for the scheduler's `step()`.

        Returns:
            False, with nothing moved, if a gradient is not finite or there is none.
        """
        controller = _ready(self, "optimizer_step()", is_phase=True)
        step_scheduler = arguments.flag("step_scheduler", step_scheduler)
        update.check_lr_kwargs(self.lr_scheduler, lr_kwargs)
        is_unclipped = not controller.window.is_clipped and controller.has_gradient()
        if is_unclipped and controller.backend.stated_threshold():
            controller.warn_once(
                "The DeepSpeed config states gradient_clipping, but optimizer_step() does not clip. "
                "Call engine.clip_grad_norm_() before it, or set gradient_clipping to 0."
            )
        applied = update.optimizer_step(controller, step_scheduler=step_scheduler, lr_kwargs=lr_kwargs)
        controller.phase_called()
        return applied

    def last_skipped_update(self) -> SkippedUpdate | None:
        """The step of the latest skipped update, and the tensors at fault. Any rank may ask alone."""
        controller = registry.controller_of(self)
        controller.require_supported("last_skipped_update()")
        return controller.skips.last

    def scheduler_step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Advance the engine's scheduler, after `optimizer_step(step_scheduler=False)`.

        Args:
            lr_kwargs: Arguments for the scheduler's `step()`.
        """
        registry.controller_of(self).require_supported("scheduler_step()")
        update.check_lr_kwargs(self.lr_scheduler, lr_kwargs)
        if self.lr_scheduler is not None:
            update.scheduler_step(self, lr_kwargs or {})

    # Reading and editing the gradient.

    def grad_norm(self, norm_type: float = 2.0, *, params: Tensors | None = None) -> Tensor:
        """The total norm of the gradient, or 0 if there is none.

        Args:
            norm_type: The p of the norm: above 0, or `inf`.
            params: The parameters or modules to measure, if not all.
        """
        controller = _ready(self, "grad_norm()")
        norm = controller.ledger.norm(arguments.norm_type(norm_type), access.select(controller, params))
        return access.as_tensor(controller, norm)

    def grad_norms(self, norm_type: float = 2.0) -> dict[str, Tensor]:
        """The norm of each trained parameter's gradient, by name and in order, in one collective.

        Args:
            norm_type: The p of the norm: above 0, or `inf`.
        """
        controller = _ready(self, "grad_norms()")
        norms = access.as_tensor(controller, controller.ledger.norms(arguments.norm_type(norm_type))).unbind()
        index_of = controller.store.index_of
        return {name: norms[index_of[id(param)]] for name, param in controller.named_trained().items()}

    def scale_grads_(self, factor: float | Tensor, *, params: Tensors | None = None) -> None:
        """Multiply the gradient in place.

        Args:
            factor: Finite, and the same on every rank.
            params: The parameters or modules to scale, if not all.
        """
        controller = _ready(self, "scale_grads_()")
        multiplier = arguments.number("factor", factor)
        if math.isinf(multiplier):
            raise ValueError(f"factor must be finite, not {multiplier}. Was it divided by a count of 0?")
        selection = access.select(controller, params)
        controller.dot_grads.await_reads(completes=False)
        controller.ledger.scale(multiplier, selection)
        controller.gradient_edited()

    def unscale_grads_(self) -> None:
        """On ZeRO-0, make `.grad` the true gradient, in fp32, until the next backward."""
        controller = _ready(self, "unscale_grads_()")
        if controller.store.loss_scale.active:
            controller.ledger.unscale()
            controller.gradient_edited()

    def get_grad(self, param: Tensor) -> Tensor | None:
        """An fp32 copy of one whole gradient, or None if there is none.

        Args:
            param: A parameter of this engine's model.
        """
        controller = _ready(self, "get_grad()")
        index = access.index_of(controller, param)
        return None if index is None else controller.ledger.gather([index]).get(index)

    def set_grad(self, param: Tensor, value: Tensor | None) -> None:
        """Replace one whole gradient.

        Args:
            param: A parameter that this engine trains.
            value: In the parameter's shape. With None it has no gradient, and the update leaves it alone.
        """
        access.set_grad(_ready(self, "set_grad()"), param, value)

    @contextmanager
    def gathered_grads(self, params: Tensors | None = None) -> Iterator[None]:
        """Gather each `p` and its fp32 `p.grad` whole. A clean exit writes edits of `p.grad` back.

        Args:
            params: The parameters or modules to gather, if not all.
        """
        with access.gathered_grads(_ready(self, "gathered_grads()"), params):
            yield

    @contextmanager
    def gathered_optimizer_state(self, params: Tensors | None = None) -> Iterator[None]:
        """Gather each `optimizer.state[p]` whole, as in PyTorch. Edits and deletions are kept.

        Args:
            params: The parameters or modules whose state to gather, if not all.
        """
        controller = _ready(self, "gathered_optimizer_state()")
        selection = access.select(controller, params)
        controller.phase_called()
        if controller.view is None:
            yield
            return
        controller.store.require_reloaded("optim_states")
        indices = range(len(controller.store.params)) if selection is None else sorted(selection)
        with controller.view.gather_states(indices):
            yield

    @contextmanager
    def keep_gathered(self, params: Tensors | None = None) -> Iterator[None]:
        """Hold ZeRO-3 parameters whole, for a double backward or an edit. Below ZeRO-3 this holds nothing.

        Args:
            params: The parameters or modules to hold, if not all.
        """
        controller = registry.controller_of(self)
        listed = access.parameters(controller, params)
        is_refused = controller.partitioning is None or controller.backend.refusal_to_gather
        if is_refused and self.zero_optimization_partition_weights():
            controller.require_supported("keep_gathered()")
        controller.track_weight_edits()
        if controller.partitioning is not None and params is None:  # A part must not cost a look at all.
            changes.follow_if_possible(controller, "keep_gathered()")
        with controller.weight_edits.holding(listed):
            yield


def _ready(engine: Engine, call: str, *, is_phase: bool = False) -> Controller:
    controller = registry.controller_of(engine)
    controller.require_ready(call, is_phase=is_phase)
    (changes.follow_at_phase_call if is_phase else changes.follow)(controller, call)
    return controller
