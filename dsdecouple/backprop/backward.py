"""One backward, from top to bottom: its targets, a pass for each loss scale, and each engine's part."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from dsdecouple import activation, arguments
from dsdecouple.backend.params import native_grads
from dsdecouple.backend.reduction.bucket_order import IsComing
from dsdecouple.backprop import autograd, branches, empty_parameters, isolation
from dsdecouple.backprop.graph import Graph
from dsdecouple.backprop.routing import Router
from dsdecouple.backprop.targets import Targets
from dsdecouple.callers import as_deepspeed, package_calling_the_engine
from dsdecouple.errors import PhaseOrderError, UnsupportedError
from dsdecouple.overrides import Stock
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.state.values import Activity, Fault


def engine_backward(stock: Stock, engine: Any, /, *args: Any, inputs: object = None, **kwargs: Any) -> Any:
    caller = registry.find(engine) if inputs is None else registry.controller_of(engine)
    if caller is not None and activation.is_enabled("grads"):
        _check_grads_opt_in(caller)
    isolated = caller is not None and inputs is None and isolation.applies_to(caller)
    if caller is None or (inputs is None and not isolated and not caller.is_supported):
        return as_deepspeed(stock, engine, *args, **kwargs)

    call = _start(*args, with_inputs=inputs is not None, **kwargs)
    if inputs is not None:
        if caller.is_refused:
            caller.require_supported("backward(inputs=)")
        _run(call, Targets.from_inputs(inputs), caller)
    elif isolated and isolation.may_reach_another_engine(caller, call.graph):
        caller.require_supported("An isolated backward()")
        _run(call, Targets.of_engine(caller), caller, isolated=True)
    else:
        with _around_stock(call, caller) if caller.is_supported else nullcontext():
            return as_deepspeed(stock, engine, *args, **kwargs)
    return call.loss / call.divisor_of(caller) if call.divides else call.loss


def backward(loss: Tensor, *, inputs: object, retain_graph: bool, scale_wrt_gas: bool) -> None:
    call = _start(loss, retain_graph, scale_wrt_gas, with_inputs=inputs is not None)
    _run(call, Targets.everything_in(call.graph) if inputs is None else Targets.from_inputs(inputs), None)


@dataclass
class _Call:
    loss: Tensor
    retain_graph: bool
    divides: bool

    @cached_property
    def graph(self) -> Graph:
        return Graph.behind([self.loss.grad_fn])

    @cached_property
    def _leaves(self) -> set[int]:
        return {id(leaf) for leaf in self.graph.leaves.values() if leaf.requires_grad}

    def reaches_any(self, controller: Controller) -> bool:
        return not self._leaves.isdisjoint(controller.trained)

    def is_coming(self, param: Tensor) -> bool | None:
        """Whether the backward reaches this parameter, or None if a reentrant checkpoint may hide it."""
        return id(param) in self._leaves or (None if self.graph.reentrant else False)

    def divisor_of(self, controller: Controller | None) -> int:
        return controller.backend.accumulation_steps if controller is not None and self.divides else 1


def _start(loss: object, retain_graph: Any = False, scale_wrt_gas: Any = True, *, with_inputs: bool) -> _Call:
    flags = arguments.flag("retain_graph", retain_graph), arguments.flag("scale_wrt_gas", scale_wrt_gas)
    call = _Call(arguments.loss(loss), *flags)
    for controller in registry.controllers():
        controller.backward_called(with_inputs=with_inputs)
    return call


def _check_grads_opt_in(controller: Controller) -> None:
    if controller.is_refused:
        controller.require_supported("The grads opt-in")
    if package_calling_the_engine() == "accelerate":
        raise UnsupportedError(
            "The grads opt-in needs the accelerate opt-in here. Without it, accelerator.backward() also "
            "makes the update, so the loop would never see a .grad. Set DSDECOUPLE=1,grads."
        )


def _check_ready(controller: Controller) -> None:
    controller.require_outside_gathered_grads("backward()")
    is_broken = controller.activity is Activity.BACKWARD or controller.fault is Fault.INTERRUPTED_BACKWARD
    if is_broken and controller.is_driven:
        raise PhaseOrderError(Fault.INTERRUPTED_BACKWARD.value)
    if controller.is_driven:
        controller.ledger.agreement.backward_coming()
        controller.layout.backward_coming()


@contextmanager
def _around_stock(call: _Call, caller: Controller) -> Iterator[None]:
    """Make a `Pass` of stock's backward, which runs within. Any engine that it reaches joins."""
    _check_ready(caller)
    targets = Targets.of_engine(caller)
    targets.optional = [
        other for other in registry.controllers() if other.is_supported and other is not caller
    ]
    for other in [other for other in targets.optional if other.store.reduction.orders_buckets]:
        if call.reaches_any(other):  # It must not join in the middle, which each rank would do elsewhere.
            targets.optional.remove(other)
            targets.named[other] = set(other.store.trainable())
    loss_scale = caller.store.loss_scale
    scale = loss_scale.value()
    run = Pass(targets, call.is_coming, scale, retains_graph=call.retain_graph, stock_caller=caller)
    steering: Any = nullcontext()
    if scale != 1.0 or call.retain_graph:
        router = Router(targets, call.graph, outside_factor=1.0 / scale, restricted=False)
        steering = router.steering(run, run.until_autograd_ends, retains_graph=call.retain_graph)
    with (
        steering,
        empty_parameters.explaining_errors(),
        run.running(),
        loss_scale.in_stock_backward(),
    ):
        yield


def _run(call: _Call, targets: Targets, caller: Controller | None, *, isolated: bool = False) -> None:
    loss, divisor_of = call.loss, call.divisor_of
    for controller in targets.named:
        _check_ready(controller)
    if call.divides:
        targets.check_shared_parameters()
    targets.check_ranks_agree()

    # A pass for each loss scale: under another engine's, a gradient could overflow or vanish.
    by_scale: dict[float, list[Controller]] = {}
    for controller in targets.engines:
        by_scale.setdefault(controller.store.loss_scale.value(), []).append(controller)
    passes = sorted(by_scale.items()) or [(1.0, [])]
    restricted = isolated or len(passes) > 1 or not targets.any_tensor
    for number, (scale, engines) in enumerate(passes):
        divisor = divisor_of(engines[0] if engines else caller)
        part = targets.among(engines, with_tensors=number == 0)
        router = Router(
            part,
            call.graph,
            outside_factor=divisor / divisor_of(caller) / scale,
            restricted=restricted,
            other_tensors=targets.tensors if number else (),
            on_withheld=isolation.note_withheld if isolated else None,
        )
        retains = call.retain_graph or number < len(passes) - 1 or router.forces_checkpoints
        run = Pass(
            part, call.is_coming, scale, divisor, divisor_of, restricted=restricted, retains_graph=retains
        )
        with (
            router.steering(run, run.until_autograd_ends, retains_graph=retains),
            empty_parameters.explaining_errors(),
            run.running(),
        ):
            if router.inputs or not restricted:
                with torch.enable_grad():
                    divided = loss if divisor == 1 else loss / divisor
                    scaled = divided if scale == 1.0 else divided.float() * scale
                inputs = router.inputs if restricted else None
                torch.autograd.backward(scaled, retain_graph=retains, inputs=inputs)
        for controller in run.factors:
            controller.backend.count_backward(loss, divisor_of(controller))
            if not isolated:
                controller.gradient_edited()


@dataclass(eq=False)
class Pass:
    """One run of autograd on `loss * loss_scale / divisor`, of which each engine gets what it expects."""

    targets: Targets
    is_coming: IsComing
    loss_scale: float
    divisor: int = 1
    divisor_of: Callable[[Controller], int] = lambda _: 1
    restricted: bool = False
    retains_graph: bool = False
    stock_caller: Controller | None = None
    """The engine whose stock `backward` runs autograd, if any does."""
    factors: dict[Controller, float] = field(default_factory=dict)
    """The engines that have joined, and what to multiply their gradients by."""
    until_autograd_ends: ExitStack = field(default_factory=ExitStack)
    _until_the_end: ExitStack = field(default_factory=ExitStack)
    _entered: set[Controller] = field(default_factory=set)
    _accumulates: dict[int, bool] = field(default_factory=dict)

    @contextmanager
    def running(self) -> Iterator[None]:
        with native_grads, self._until_the_end:
            try:
                for controller in self.targets.named:
                    self._join(controller)
                with (
                    branches.in_one_order(self.factors, self.is_coming),
                    self.until_autograd_ends,
                    autograd.in_pass(self),
                ):
                    yield
                for controller in registry.controllers():  # This order is the same on every rank.
                    if controller in self.factors:
                        controller.backward_ended()
                    if self.restricted or controller not in self.factors:
                        self._release(controller)
            except BaseException:
                for controller in self.factors:
                    controller.backward_interrupted()
                for controller in self._entered:
                    self._release(controller)
                raise
        for controller in registry.controllers():
            if controller in self.factors:
                controller.backward_returned()

    def _join(self, controller: Controller) -> None:
        if controller.activity is Activity.BACKWARD:  # A stock loop goes on after an exception, as in stock.
            controller.backward_interrupted()
        self._until_the_end.enter_context(controller.backend.running_backward())
        wanted = self.targets.named.get(controller)
        indices = branches.expected(controller, wanted, in_step=wanted is not None)
        controller.backward_began(partial(controller.gradient_expected, indices))
        scale = self.loss_scale * controller.store.gradients.inverse_scale
        factor = self.divisor / self.divisor_of(controller) / scale
        self.factors[controller] = 1.0 if abs(factor - 1.0) < 1e-12 else factor

    def on_gradient(self, controller: Controller, index: int, grad: Tensor | None) -> Tensor | None:
        """Note a gradient that autograd is about to accumulate. Returns what is to take its place, if any."""
        store, task = controller.store, autograd.current_task()
        if task not in self._accumulates:  # A custom backward's `torch.autograd.grad` fires hooks too.
            self._accumulates[task] = autograd.is_accumulating()
        if not self._accumulates[task]:
            return None
        is_shared = store.masters.are_the_params and self._has_earlier_trainer(
            controller, store.params[index]
        )
        if controller not in self.factors:
            if is_shared:  # The other engine reduces it now, and this one when it needs to.
                if not store.gradients.is_open:
                    everything = branches.expected(controller, None, in_step=False)
                    controller.gradient_expected(everything if store.mode.is_driven else ())
                store.gradients.expect([index])
                store.reduction.note_used(index, grad)
                return None
            self._join(controller)
        store.reduction.note_used(index, grad)
        store.reduction.before_accumulation(index, grad)
        if (factor := self.factors[controller]) == 1.0:
            store.reduction.allow_plain(task)
        return None if factor == 1.0 or grad is None or is_shared else grad * factor

    def enter_zero3(self, controller: Controller) -> None:
        """Note that the backward has entered this engine's graph, and gathers its parameters."""
        if controller.partitioning is not None and controller not in self._entered:
            self._entered.add(controller)
            if self.retains_graph:
                self._until_the_end.callback(controller.partitioning.save_release_counts())

    def _has_earlier_trainer(self, controller: Controller, param: Tensor) -> bool:
        return (
            next((other for other in self.factors if id(param) in other.trained), controller)
            is not controller
        )

    def _release(self, controller: Controller) -> None:
        if controller.partitioning is not None and controller in self._entered:
            controller.partitioning.release_unused()


def current_pass() -> Pass | None:
    running: Pass | None = autograd.current_pass()
    return running
