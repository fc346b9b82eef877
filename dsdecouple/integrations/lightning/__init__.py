"""The `lightning` opt-in. Only `fp32_state_dict` is public.

The modules here are loaded with Lightning, also in programs that never use DeepSpeed, so they import
DeepSpeed only inside functions. They import no Lightning package by name, since there are two of each.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from os import PathLike

__all__ = ["fp32_state_dict"]


def fp32_state_dict(checkpoint: str | PathLike[str]) -> dict[str, Any]:
    """Read a checkpoint folder as one fp32 state dict, on the CPU, with no ranks and no opt-in.

    If Fabric saved several models, each name starts with its model's key in the saved state and a dot.
    """
    from dsdecouple.integrations.lightning import weights

    return weights.fp32_state_dict(checkpoint)
