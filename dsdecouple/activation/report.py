"""What `dsdecouple.status()` returns."""

import sys
from dataclasses import dataclass

_PACKAGES = ("dsdecouple", "torch", "deepspeed", "wrapt", "accelerate", "lightning", "pytorch_lightning")


@dataclass(frozen=True)
class Status:
    """The state of the layer in this process, at the moment it was asked for."""

    versions: dict[str, str | None]
    """Each package's version, or None for one that is not installed."""

    enabled: bool
    """Whether the layer is on. False under the kill switch and after `disable()`."""

    opt_ins: tuple[str, ...]
    """The opt-ins that are on, whether or not their libraries are imported."""

    patches: tuple[str, ...]
    """The dotted names of what is patched now."""


def package_versions() -> dict[str, str | None]:
    """The versions that matter to the layer, found without importing any of the packages."""
    return {package: _version_of(package) for package in _PACKAGES}


def _version_of(package: str) -> str | None:
    from importlib import metadata  # Too slow to load in every process at start-up.

    # The imported copy need not be the installed one.
    imported = getattr(sys.modules.get(package), "__version__", None)
    try:
        return str(imported or metadata.version(package))
    except metadata.PackageNotFoundError:
        return None
