"""Gives diffusers' `EMAModel` the name `deepspeed`, which it uses on ZeRO-3.

Its module imports that only if ZeRO-3 is on by then, and scripts make their Accelerator later.
"""

import sys

import wrapt

from dsdecouple.activation.patches import Patch

_MODULE = "diffusers.training_utils"
_deepspeed = wrapt.lazy_import("deepspeed")


class _Import(Patch):
    def apply(self) -> None:
        vars(sys.modules[self.module]).setdefault(self.path, _deepspeed)

    def remove(self) -> None:
        if vars(sys.modules[self.module]).get(self.path) is _deepspeed:
            delattr(sys.modules[self.module], self.path)


PATCHES = [_Import(_MODULE, "deepspeed")]
