"""Lightning's fine-tuning callbacks, which refuse DeepSpeed, and restore their groups too early for it."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from dsdecouple.activation.patches import Patch, methods
from dsdecouple.integrations.lightning.assembly import assembly_training

_GROUPS = "internal_optimizer_metadata"


def patches(package: str) -> list[Patch]:
    return methods(
        f"{package}.callbacks.finetuning", "BaseFinetuning", setup=_setup, on_fit_start=_on_fit_start
    )


def _setup(stock: Any, _callback: Any, trainer: Any, pl_module: Any, stage: str) -> None:
    stock(SimpleNamespace(strategy=None), pl_module, stage)  # It asks only for the strategy's class.


def _on_fit_start(stock: Any, callback: Any, trainer: Any, pl_module: Any) -> None:
    """Under DeepSpeed the checkpoint is loaded afterwards, so what it would restore is an earlier fit's."""
    if assembly_training(pl_module) is not None:
        callback._restarting = False
    stock(trainer, pl_module)


def restore_groups(module: Any, read_state: Callable[[], Mapping[str, Any]]) -> None:
    """Add the groups that these callbacks had added when a checkpoint was saved, ahead of its load."""
    trainer, params = module.trainer, dict(module.named_parameters())
    for callback in (each for each in trainer.callbacks if hasattr(each, f"_{_GROUPS}")):
        saved = read_state().get("callbacks", {}).get(callback.state_key, {}).get(_GROUPS, {})
        for position, groups in saved.items():
            optimizer = trainer.optimizers[position]
            for group in groups[len(optimizer.param_groups) :]:
                optimizer.add_param_group({**group, "params": [params[name] for name in group["params"]]})
