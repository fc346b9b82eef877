"""The patches for the `lightning` package, which imports its Trainer and its Fabric together."""

from dsdecouple.integrations.lightning import fabric, trainer
from dsdecouple.integrations.lightning.assembly import started
from dsdecouple.integrations.lightning.trainer import stopping

__all__ = ["PATCHES", "started", "stopping"]

PATCHES = [*trainer.patches("lightning.pytorch"), *fabric.patches("lightning.fabric")]
