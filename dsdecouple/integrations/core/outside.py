"""Checks that an optimizer's tensors outside its model can step beside the engine, as they do on DDP."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dsdecouple.backend.params import has_partition
from dsdecouple.errors import UnsupportedError
from dsdecouple.optimizers.parts import check_can_split
from dsdecouple.state import registry

_REGISTER = "Register those in the model, as nn.Parameters."
_TOGETHER = "Put both into one module, or under Accelerate pass them and the optimizer to one prepare()."


def check_optimizer(
    optimizer: Optimizer,
    modules: Sequence[nn.Module],
    others: Iterable[nn.Module],
    device: torch.device,
    *,
    engine_schedules: bool,
) -> None:
    """Refuse an optimizer of `modules` whose tensors outside them cannot step beside the engine.

    `others` are the models that the framework has besides.
    """
    inside = {param for module in modules for param in module.parameters()}
    groups = [set[Tensor](group["params"]) for group in optimizer.param_groups]
    outside = set[Tensor]().union(*groups) - inside
    if not outside:
        return
    for other in others:
        _refuse_shared(outside, other)
    if any(map(has_partition, outside)):
        raise UnsupportedError(
            "This optimizer has a tensor outside its model that ZeRO-3 has partitioned, and no engine would "
            f"gather it. Make it outside zero.Init. {_TOGETHER}"
        )
    if engine_schedules and any(
        group & outside and not any(param.requires_grad for param in group & inside) for group in groups
    ):
        raise unscheduled_group()
    check_can_split(optimizer, device, "tensors outside the model too", _REGISTER)


def unscheduled_group() -> UnsupportedError:
    return UnsupportedError(
        "This optimizer has a group of nothing but tensors outside the model, which a scheduler that "
        "DeepSpeed makes would not see. Use a torch scheduler, or register them in the model."
    )


def check_model(module: nn.Module) -> None:
    """Refuse a new model with a parameter that another model's optimizer already steps.

    Call it before a framework takes the model on, whose gradients DDP would average from then on.
    """
    for controller in registry.controllers():
        if controller.outside is not None:
            _refuse_shared(set(controller.outside.params), module)


def _refuse_shared(outside: set[Tensor], module: nn.Module) -> None:
    for name, param in module.named_parameters():
        if param in outside and param.requires_grad:
            raise UnsupportedError(
                f"{name} of {type(module).__name__} is in an optimizer that is set up with another model, "
                f"where it would step on this rank's gradient alone. {_TOGETHER}"
            )
