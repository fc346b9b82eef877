"""The releases of torch and of each patched library that the layer has been tested with."""

import re
import sys
import warnings
from typing import NamedTuple

from dsdecouple.activation.flag import VARIABLE
from dsdecouple.backend.releases import NEWEST, OLDEST
from dsdecouple.errors import DecoupleError


class Releases(NamedTuple):
    """The range of a library's releases that has been tested."""

    oldest: str
    newest: str


_LIGHTNING = Releases("2.6.0", "2.6.6")

SUPPORTED = {
    "torch": Releases("2.10.0", "2.16.0"),  # `Tensor.grad_dtype` came with 2.10.
    "deepspeed": Releases(OLDEST, NEWEST),
    "accelerate": Releases("1.9.0", "1.16.0"),
    "lightning": _LIGHTNING,
    "lightning_fabric": _LIGHTNING,
    "pytorch_lightning": _LIGHTNING,
}

_warned: set[str] = set()


def check(library: str) -> None:
    """Refuse an imported library that is too old, and warn once of one that is newer than any tested."""
    package = library.partition(".")[0]
    releases = SUPPORTED.get(package)
    version = str(getattr(sys.modules.get(package), "__version__", ""))
    if releases is None or not release_numbers(version):
        return
    supported = f"dsdecouple supports {package} {releases.oldest} to {releases.newest}"
    if release_numbers(version) < release_numbers(releases.oldest):
        raise DecoupleError(
            f"{supported}, but {version} is installed. Upgrade it, "
            f"or set {VARIABLE}=0 to run without the layer."
        )
    if release_numbers(version) > release_numbers(releases.newest) and package not in _warned:
        _warned.add(package)
        warnings.warn(
            f"{supported}, and has not been tested with {version}. "
            "Run `dsdecouple check CONFIG` with your DeepSpeed config before a long job.",
            stacklevel=2,
        )


def release_numbers(version: str) -> tuple[int, ...]:
    """A version's numbers, without a suffix such as a fork's "+abc123" or ".post0"."""
    release = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, release[0].split("."))) if release else ()
