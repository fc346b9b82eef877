"""The patches for the `pytorch_lightning` package."""

from dsdecouple.integrations.lightning import trainer
from dsdecouple.integrations.lightning.trainer import stopping

__all__ = ["PATCHES", "stopping"]

PATCHES = trainer.patches("pytorch_lightning")
