"""Makes the engines for a module and any number of optimizers.

Each of several optimizers gets an engine around a skeleton that holds just its parameters, and is never
called. One more engine, around the whole module, casts it, runs its forward and under ZeRO-3 gathers for
it. So no submodule is hooked twice, and optimizers need not line up with submodules.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from dsdecouple.backend.lifetime import share_prefetches
from dsdecouple.errors import UnsupportedError
from dsdecouple.integrations.lightning.assembly import Assembly
from dsdecouple.optimizers.user_optimizer import UserOptimizer, check_is_unused

_ONLY_FOR_TRAINING = ("optimizer", "scheduler", "tensorboard", "wandb", "comet", "csv_monitor")


def assemble(
    strategy: Any,
    module: nn.Module,
    optimizers: Sequence[Any],
    initialize: Callable[[nn.Module, UserOptimizer], Any],
) -> Assembly:
    """`initialize` is the strategy's own way of making an engine."""
    for optimizer in optimizers:
        check_is_unused(optimizer)
    owned = _names_by_optimizer(module, optimizers)
    given = [UserOptimizer(optimizer, strategy.config) for optimizer in optimizers]
    if len(optimizers) == 1:
        front = initialize(module, given[0])
        engines = [front]
    else:
        _check_skeletons_suffice(module)
        front = _front(strategy, module)
        skeletons = [_skeleton(module, names) for names in owned]
        engines = [initialize(*pair) for pair in zip(skeletons, given, strict=True)]
    assembly = Assembly(front, engines)
    assembly.start(dict(zip(engines, given, strict=True)))
    return assembly


def assemble_without_optimizer(strategy: Any, module: nn.Module) -> Assembly:
    return Assembly(_front(strategy, module), [])


def sharing_parameters_with(module: nn.Module) -> list[Assembly]:
    params = set(module.parameters())
    return [
        other
        for other in Assembly.alive()
        if other.module is module or not params.isdisjoint(other.module.parameters())
    ]


def parameters_of(optimizer: Any) -> list[nn.Parameter]:
    """Ask before `deepspeed.initialize`, which replaces them with flat partitions."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def _names_by_optimizer(module: nn.Module, optimizers: Sequence[Any]) -> list[list[str]]:
    names = {param: name for name, param in module.named_parameters()}
    owners: dict[nn.Parameter, int] = {}
    for position, optimizer in enumerate(optimizers):
        for param in parameters_of(optimizer):
            if param not in names:
                raise UnsupportedError(
                    f"Optimizer {position} has a tensor of the shape {tuple(param.shape)} that is not a "
                    f"parameter of {type(module).__name__}, so DeepSpeed cannot train it. Register it there "
                    "as an nn.Parameter, or put all that the optimizer trains into one module."
                )
            if owners.setdefault(param, position) != position:
                raise UnsupportedError(
                    f"Optimizers {owners[param]} and {position} both have {names[param]}, and under "
                    "DeepSpeed each would keep a master copy of its own. Give it to one optimizer only."
                )
    return [
        [name for param, name in names.items() if owners.get(param) == position]
        for position in range(len(optimizers))
    ]


def _check_skeletons_suffice(module: nn.Module) -> None:
    """An engine knows these two by their modules, and would treat their bare parameters as any other."""
    from deepspeed.moe.layer import MoE

    for name, part in module.named_modules():
        if isinstance(part, MoE):
            raise UnsupportedError(
                f"{name} is a DeepSpeed MoE layer, which the lightning opt-in trains only in a module "
                "with one optimizer. Merge the optimizers into parameter groups of one."
            )
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse and part.weight.requires_grad:
            raise UnsupportedError(
                f"{name} has sparse gradients, which the lightning opt-in cannot drive. Use sparse=False."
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


def _skeleton(module: nn.Module, names: list[str]) -> nn.Module:
    """These parameters of the module, under the same names."""
    root = nn.Module()
    for name in names:
        *path, last = name.split(".")
        holder = root
        for step in path:
            if step not in holder._modules:
                holder.add_module(step, nn.Module())
            holder = holder.get_submodule(step)
        holder.register_parameter(last, module.get_parameter(name))
    share_prefetches(module, root)
    return root
