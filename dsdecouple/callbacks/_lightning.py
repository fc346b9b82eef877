"""The gradient norm logger that `lightning` and `pytorch_lightning` share. It imports neither."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel

from dsdecouple.callbacks import _norms


class LightningNormLogger(_norms.NormLogger):
    """The Lightning hooks of `GradNormLogger`, which measure after the backward and log after the batch."""

    def on_train_start(self, trainer: Any, _module: Any) -> None:
        if isinstance(trainer.strategy.model, FullyShardedDataParallel):
            raise _norms.sharded_otherwise()
        if _is_on_deepspeed(trainer):
            _norms.require_opt_in("lightning")
        self._updates_before = trainer.global_step // max(len(trainer.optimizers), 1)
        self._updates: Counter[Any] = Counter()
        self._measured: dict[Any, dict[str, float]] = {}
        self._applied: dict[str, float] = {}

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        """Measure the norms that are due, ahead of any hook in which the module could clip."""
        if not (module.automatic_optimization and trainer.fit_loop._should_accumulate()):
            for optimizer in filter(self._is_due, trainer.optimizers):
                self._measure(trainer, optimizer)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if self._is_due(optimizer) and module.automatic_optimization and optimizer not in self._measured:
            self._measure(trainer, optimizer)  # The window's last training_step has returned None.
        self._applied.update(self._measured.pop(optimizer, {}))
        self._updates[optimizer] += 1

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Log the norms of this batch's updates. Not before, since two optimizers may share a layer."""
        metrics, self._applied = self._metrics(self._applied), {}
        for logger in trainer.loggers if metrics else ():
            logger.log_metrics(metrics, step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _is_due(self, optimizer: Any) -> bool:
        return bool((self._updates_before + self._updates[optimizer] + 1) % self.every == 0)

    def _measure(self, trainer: Any, optimizer: Any) -> None:
        engines = _engines(trainer, optimizer)
        named = [(name, param) for name, param in _named(trainer, optimizer, engines) if param.requires_grad]
        if named:  # Not while another optimizer is toggled.
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            self._measured[optimizer] = _norms.measure(named, engines, scaler)


def _is_on_deepspeed(trainer: Any) -> bool:
    return getattr(trainer.strategy, "strategy_name", None) == "deepspeed"


def _engines(trainer: Any, optimizer: Any) -> list[Any]:
    if not _is_on_deepspeed(trainer):
        return []
    from dsdecouple.integrations.lightning.assembly import engine_behind

    return [engine_behind(optimizer)]


def _named(trainer: Any, optimizer: Any, engines: list[Any]) -> Iterator[tuple[str, Tensor]]:
    if engines:
        from dsdecouple.state import registry

        own = set(registry.controller_of(*engines).trained)
    else:
        own = {id(param) for group in optimizer.param_groups for param in group["params"]}
    return (each for each in trainer.lightning_module.named_parameters() if id(each[1]) in own)
