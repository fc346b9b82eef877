"""Refuses the step of an optimizer that was not given to `prepare()`. DDP would average its gradients."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from dsdecouple.backend.lifetime import module_of
from dsdecouple.integrations.accelerate import optimizer
from dsdecouple.integrations.accelerate.prepared import Prepared
from dsdecouple.state.registry import trainers_of

_model_names = WeakIdKeyDictionary()
"""The model's name, for each parameter of a prepared model that no engine trains."""
_hooks: list[RemovableHandle] = []


def watch(accelerator: Any) -> None:
    trained = {id(param) for each in optimizer.of(accelerator) if each.models for param in each.params}
    for model in accelerator._models:
        for param in model.parameters():
            if id(param) in trained:
                _model_names.pop(param, None)
            else:
                _model_names[param] = type(module_of(model)).__name__
    if _model_names and not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(_check))


def forget(accelerator: Any) -> None:
    for model in accelerator._models:
        for param in model.parameters():
            _model_names.pop(param, None)


def switch_off() -> None:
    _model_names.clear()
    while _hooks:
        _hooks.pop().remove()


def _check(stepping: Optimizer, _args: object, _kwargs: object) -> None:
    for group in stepping.param_groups:
        for param in group["params"]:
            # It may have got an engine since, by `add_param_group()` or from another Accelerator.
            if param in _model_names and param.grad is not None and not trainers_of(param):
                raise Prepared.refusal(
                    f"This optimizer trains parameters of {_model_names[param]} that no engine trains, and "
                    "DeepSpeed may have partitioned, cast or not averaged them. Pass the model and its one "
                    "optimizer to accelerator.prepare()."
                )
