"""The gradient norm logger for the Trainer of `pytorch_lightning`."""

from pytorch_lightning import Callback

from dsdecouple.callbacks._lightning import LightningNormLogger

__all__ = ["GradNormLogger"]


class GradNormLogger(LightningNormLogger, Callback):
    """Logs gradient norms from before the clip: `Trainer(callbacks=[GradNormLogger()])`."""
