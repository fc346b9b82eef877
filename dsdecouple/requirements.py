"""Checks the undocumented names of DeepSpeed and torch that the layer uses, each time an engine is made.

Writing to a name that a library no longer reads would fail silently, with a wrong update. So each name is
declared beside the code that uses it, in a string of dotted paths. `name>=0.20.2` is required only from that
release of DeepSpeed on.
"""

import functools
import importlib
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, Literal

from dsdecouple.activation.releases import release_numbers
from dsdecouple.errors import DecoupleError

_declared: defaultdict[str, list[str]] = defaultdict(list)


def uses(owner: Literal["torch", "engine"], paths: str) -> None:
    """Declare, at the top of a module, what it uses of torch or of every engine."""
    _declared[owner].append(paths)


def require_declared(engine: object) -> None:
    require(sys.modules["torch"], " ".join(_declared["torch"]))
    require(engine, " ".join(_declared["engine"]))


def require(owner: object, paths: str) -> None:
    def has(path: str) -> bool:
        try:
            operator.attrgetter(path)(owner)
        except AttributeError:
            return False
        return True

    _check(vars(owner).get("__name__", type(owner).__name__), paths, has)


def require_in_code(module: str, names: str) -> None:
    """Raise unless a module's code mentions these attributes, which DeepSpeed sets late, as in a forward."""
    _check(module, names, _names_in(module).__contains__)


def is_before(release: str) -> bool:
    """Whether the installed DeepSpeed is older than `release`."""
    return release_numbers(importlib.import_module("deepspeed").__version__) < release_numbers(release)


def _check(owner: str, paths: str, has: Callable[[str], bool]) -> None:
    deepspeed, torch = sys.modules["deepspeed"].__version__, sys.modules["torch"].__version__
    missing = [
        f"{owner}.{path}"
        for path, _, since in (entry.partition(">=") for entry in paths.split())
        if not has(path) and not is_before(since)
    ]
    if missing:
        raise DecoupleError(
            f"dsdecouple relies on parts that DeepSpeed {deepspeed} with torch {torch} does not have: "
            f"{', '.join(missing)}. Install releases that dsdecouple supports, or set DSDECOUPLE=0 to run "
            "without the layer."
        )


@functools.cache
def _names_in(module: str) -> frozenset[str]:
    def walk(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from walk(constant)
            elif isinstance(constant, str):
                yield constant

    loader: Any = sys.modules[module].__loader__
    return frozenset(walk(loader.get_code(module)))
