"""For both spellings of Lightning, of which this imports neither."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel

from dsdecouple.callbacks import _norms


class LightningNormLogger(_norms.NormLogger):
    def on_train_start(self, trainer: Any, _module: Any) -> None:
        if isinstance(trainer.strategy.model, FullyShardedDataParallel):
            raise _norms.sharded_otherwise()
        if _is_on_deepspeed(trainer):
            _norms.require_opt_in("lightning")
        self._updates_before = trainer.global_step // max(len(trainer.optimizers), 1)
        self._updates: Counter[Any] = Counter()
        self._norms: dict[str, float] = {}

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        if not module.automatic_optimization:  # There, the module clips ahead of the next hook.
            for optimizer in filter(self._is_due, trainer.optimizers):
                self._measure(trainer, optimizer, is_scaled=True)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if self._is_due(optimizer):
            if module.automatic_optimization:  # Lightning leaves the unscaling to a fused optimizer.
                self._measure(
                    trainer, optimizer, is_scaled=getattr(optimizer, "_step_supports_amp_scaling", False)
                )
            names = [name for name, _ in _named(trainer, optimizer) if name in self._norms]
            metrics = self._metrics({name: self._norms.pop(name) for name in names})
            for logger in trainer.loggers if metrics else ():
                logger.log_metrics(metrics, step=trainer.fit_loop.epoch_loop._batches_that_stepped)
        self._updates[optimizer] += 1

    def _is_due(self, optimizer: Any) -> bool:
        return bool((self._updates_before + self._updates[optimizer] + 1) % self.every == 0)

    def _measure(self, trainer: Any, optimizer: Any, *, is_scaled: bool) -> None:
        named = [(name, param) for name, param in _named(trainer, optimizer) if param.requires_grad]
        if named:  # Not while another optimizer is toggled.
            scaler = getattr(trainer.precision_plugin, "scaler", None) if is_scaled else None
            self._norms.update(_norms.measure(named, _engines(trainer, optimizer), scaler))


def _is_on_deepspeed(trainer: Any) -> bool:
    return getattr(trainer.strategy, "strategy_name", None) == "deepspeed"


def _engines(trainer: Any, optimizer: Any) -> list[Any]:
    if not _is_on_deepspeed(trainer):
        return []
    from dsdecouple.integrations.lightning.assembly import engine_behind

    return [engine_behind(optimizer)]


def _named(trainer: Any, optimizer: Any) -> Iterator[tuple[str, Tensor]]:
    if engines := _engines(trainer, optimizer):
        from dsdecouple.state import registry

        own = set(registry.controller_of(*engines).trained)
    else:
        own = {id(param) for group in optimizer.param_groups for param in group["params"]}
    return (each for each in trainer.lightning_module.named_parameters() if id(each[1]) in own)
