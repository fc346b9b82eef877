"""Finds which models an optimizer trains, by its parameters."""

from collections.abc import Container, Sequence
from typing import Any

from accelerate.utils.deepspeed import DummyOptim
from torch import Tensor, nn

from dsdecouple.integrations.accelerate.prepared import Prepared
from dsdecouple.integrations.core.skeletons import check_skeletons_suffice


def params_of(optimizer: Any) -> list[Tensor]:
    """An optimizer's parameters. Ask before DeepSpeed has put its partitions in their place."""
    if not isinstance(optimizer, DummyOptim):
        return [param for group in optimizer.param_groups for param in group["params"]]
    if optimizer.params is None:
        return []
    # Generators, as a rule, and DeepSpeed has yet to read them.
    optimizer.params = [_listed(item) if isinstance(item, dict) else item for item in optimizer.params]
    groups = (item["params"] if isinstance(item, dict) else [item] for item in optimizer.params)
    return [param for group in groups for param in group]


def _listed(group: dict[str, Any]) -> dict[str, Any]:
    params = group["params"]
    return {**group, "params": [params] if isinstance(params, Tensor) else list(params)}


def ids_in(module: nn.Module) -> set[int]:
    return {id(param) for param in module.parameters()}


def models_of(params: Sequence[Tensor], modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The fewest of `modules` that have these parameters between them, in their order."""
    wanted = {id(param) for param in params}
    if _trains_only_outside(params, modules):
        return []
    owned = {module: ids_in(module) for module in modules}
    chosen = []
    while owned:
        best = max(owned, key=lambda module: (len(owned[module] & wanted), -len(owned[module])))
        if owned[best].isdisjoint(wanted):
            break
        wanted -= owned.pop(best)
        chosen.append(best)
    return [module for module in modules if module in chosen]


def _trains_only_outside(params: Sequence[Tensor], modules: Sequence[nn.Module]) -> bool:
    """Whether all that an optimizer trains is outside these modules.

    A linear probe does that, whose optimizer also lists the frozen model.
    """
    trained = {id(param) for param in params if param.requires_grad}
    return bool(trained) and all(trained.isdisjoint(ids_in(module)) for module in modules)


def check_can_join(params: Sequence[Tensor], module: nn.Module, taken: Container[Tensor]) -> None:
    """Refuse a further optimizer that shares a parameter with another, or whose model allows only one."""
    wanted = set(params)
    for name, param in module.named_parameters():
        if param in wanted and param in taken:
            raise Prepared.refusal(
                f"Two optimizers have {name} of {type(module).__name__}, and under DeepSpeed each would keep "
                "a master copy of its own. Give each parameter group to one optimizer only. If the first is "
                "no longer needed, call accelerator.free_memory() before."
            )
    check_skeletons_suffice(module, Prepared.opt_in)
