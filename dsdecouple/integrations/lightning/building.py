"""Makes the engines for a module and any number of optimizers.

Each of several optimizers gets an engine around a skeleton. One more engine, around the whole module,
runs its forward and under ZeRO-3 gathers for it.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from dsdecouple.engine.opt_in import left_to_framework
from dsdecouple.engine.precision import log_extra_memory
from dsdecouple.errors import UnsupportedError
from dsdecouple.integrations.core import outside
from dsdecouple.integrations.core.skeletons import MONITORS, check_skeletons_suffice
from dsdecouple.integrations.core.user_optimizer import UserOptimizer, check_is_unused
from dsdecouple.integrations.lightning.assembly import Assembly
from dsdecouple.integrations.lightning.precision import making_engines
from dsdecouple.state.skeletons import Skeleton

_ONLY_FOR_TRAINING = ("optimizer", "scheduler", *MONITORS)


def assemble(
    strategy: Any,
    module: nn.Module,
    optimizers: Sequence[Any],
    initialize: Callable[[nn.Module, UserOptimizer], Any],
) -> Assembly:
    """Make and start a module's engines. `initialize` is the strategy's own way of making one."""
    for optimizer in optimizers:
        check_is_unused(optimizer)
    _check_ownership(module, optimizers)
    outside.check_model(module)
    for optimizer in optimizers:
        others, schedules = [each.module for each in Assembly.alive()], "scheduler" in strategy.config
        outside.check_optimizer(optimizer, [module], others, strategy.root_device, engine_schedules=schedules)
    given = [UserOptimizer(optimizer, module) for optimizer in optimizers]
    with making_engines(strategy, module), left_to_framework():
        if len(optimizers) == 1:
            front = initialize(module, given[0])
            engines = [front]
        else:
            check_skeletons_suffice(module, Assembly.opt_in)
            front = _front(strategy, module)
            skeletons = [Skeleton(module, set(parameters_of(optimizer))) for optimizer in optimizers]
            engines = [initialize(*pair) for pair in zip(skeletons, given, strict=True)]
    log_extra_memory(module.parameters())
    assembly = Assembly(front, engines)
    assembly.start(dict(zip(engines, given, strict=True)))
    return assembly


def assemble_without_optimizer(strategy: Any, module: nn.Module) -> Assembly:
    outside.check_model(module)
    with making_engines(strategy, module):
        front = _front(strategy, module)
    log_extra_memory(module.parameters())
    return Assembly(front, [])


def sharing_parameters_with(module: nn.Module) -> list[Assembly]:
    params = set(module.parameters())
    return [
        other
        for other in Assembly.alive()
        if other.module is module or not params.isdisjoint(other.module.parameters())
    ]


def parameters_of(optimizer: Any) -> list[nn.Parameter]:
    """An optimizer's parameters. Ask before `deepspeed.initialize` replaces them with flat partitions."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def _check_ownership(module: nn.Module, optimizers: Sequence[Any]) -> None:
    names = {param: name for name, param in module.named_parameters()}
    owners: dict[nn.Parameter, int] = {}
    for position, optimizer in enumerate(optimizers):
        params = parameters_of(optimizer)
        trained = [param for param in params if param.requires_grad] or params
        if trained and names.keys().isdisjoint(trained):
            raise UnsupportedError(
                f"Optimizer {position} has a tensor of the shape {tuple(trained[0].shape)} and trains no "
                f"parameter of {type(module).__name__}, so DeepSpeed cannot make an engine for it. Register "
                "it there as an nn.Parameter, or give it to an optimizer that trains the module too."
            )
        for param in filter(names.__contains__, params):
            if owners.setdefault(param, position) != position:
                raise UnsupportedError(
                    f"Optimizers {owners[param]} and {position} both have {names[param]}, and under "
                    "DeepSpeed each would keep a master copy of its own. Give it to one optimizer only."
                )


def _front(strategy: Any, module: nn.Module) -> Any:
    import deepspeed

    config = {key: value for key, value in strategy.config.items() if key not in _ONLY_FOR_TRAINING}
    if not strategy.zero_stage_3:
        config.pop("zero_optimization", None)  # Stages 1 and 2 partition only what an optimizer has.
    engine, *_ = deepspeed.initialize(
        args=argparse.Namespace(device_rank=strategy.root_device.index),
        config=config,
        model=module,
        model_parameters=[],
        dist_init_required=False,
    )
    return engine
