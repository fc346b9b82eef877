"""Has DeepSpeed's multi-node launcher pass on DSDECOUPLE. It exports only the prefixes that it lists."""

import sys

from dsdecouple.activation.flag import VARIABLE

MODULE = "deepspeed.launcher.runner"


def export_flag() -> None:
    prefixes = getattr(sys.modules.get(MODULE), "EXPORT_ENVS", None)
    if prefixes is not None and VARIABLE not in prefixes:
        prefixes.append(VARIABLE)
