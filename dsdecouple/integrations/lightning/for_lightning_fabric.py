"""The patches for the `lightning_fabric` package."""

from dsdecouple.integrations.lightning import fabric
from dsdecouple.integrations.lightning.assembly import started

__all__ = ["PATCHES", "started"]

PATCHES = fabric.patches("lightning_fabric")
