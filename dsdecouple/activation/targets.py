"""Which of our modules patches which library."""

from typing import NamedTuple

from dsdecouple.activation.flag import ENGINE


class Target(NamedTuple):
    """Once `name` is enabled and `library` is imported, the module `patch_module` is applied.

    That module has `PATCHES: Sequence[Patch]`. It may also have `started()`, which is called after they
    are applied, and `stopping()`, which is called before they are removed and may raise to keep them.
    A module that several rows name is applied once.
    """

    name: str
    library: str
    patch_module: str


LAYER = Target(ENGINE, "deepspeed", "dsdecouple.layer")

TARGETS = (LAYER,)
