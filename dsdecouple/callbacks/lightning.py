"""The gradient norm logger for the Trainer of `lightning.pytorch`."""

from lightning.pytorch import Callback

from dsdecouple.callbacks._lightning import LightningNormLogger

__all__ = ["GradNormLogger"]


class GradNormLogger(LightningNormLogger, Callback):
    """Logs gradient norms from before the clip: `Trainer(callbacks=[GradNormLogger()])`."""
