"""Overrides on single objects: for the length of a call, or for the life of an engine."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

from dsdecouple.errors import DecoupleError

Stock: TypeAlias = Callable[..., Any]
"""The original function that a patch wraps."""

_ABSENT = object()


def do_nothing(*_args: Any, **_kwargs: Any) -> None:
    return None


def overridden(target: object, **values: object) -> AbstractContextManager[None]:
    """Shadow attributes and methods of one object, leaving its class and other objects alone."""
    for name in values:
        if not hasattr(target, name) or inspect.isdatadescriptor(getattr(type(target), name, None)):
            raise DecoupleError(
                f"dsdecouple cannot override {type(target).__name__}.{name}, which this release lacks or has "
                "made a property. Install releases that dsdecouple supports, or set DSDECOUPLE=0."
            )
    return added(target, **values)


def overridden_if_present(target: object, **values: object) -> AbstractContextManager[None]:
    """As `overridden`, but skip names that the object lacks.

    It is for names that only some releases have, each of which is declared with its first release.
    """
    return overridden(target, **{name: value for name, value in values.items() if hasattr(target, name)})


@contextmanager
def added(target: object, **values: object) -> Iterator[None]:
    """Set attributes of one object for the length of a block. Unlike in `overridden`, they may be new."""
    attributes = vars(target)
    saved = {name: attributes.get(name, _ABSENT) for name in values}
    attributes.update(values)
    try:
        yield
    finally:
        for name, value in saved.items():
            _restore(attributes, name, value)


def intercept(target: object, name: str, handler: Callable[..., Any]) -> Callable[[], None]:
    """Send calls of one object's method to `handler(original, ...)`. Returns what undoes that."""
    attributes = vars(target)
    saved = attributes.get(name, _ABSENT)
    original = getattr(target, name)
    handlers = [handler]

    @functools.wraps(getattr(original, "__func__", original))
    def method(_self: object, *args: Any, **kwargs: Any) -> Any:
        return handlers[0](original, *args, **kwargs) if handlers else original(*args, **kwargs)

    # A real bound method, because torch's schedulers take `optimizer.step` apart.
    bound = attributes[name] = types.MethodType(method, target)

    def undo() -> None:
        handlers.clear()  # Whoever wrapped on top of it keeps a harmless pass-through.
        if attributes.get(name) is bound:
            _restore(attributes, name, saved)

    return undo


def while_alive(owner: object, handler: Callable[..., Any]) -> Callable[..., Any]:
    """A handler that calls `handler(owner, original, ...)`, or just `original` once `owner` is gone.

    Models and optimizers outlive their engines, and must not keep them alive.
    """
    reference = weakref.ref(owner)

    def handle(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        alive = reference()
        return original(*args, **kwargs) if alive is None else handler(alive, original, *args, **kwargs)

    return handle


def _restore(attributes: dict[str, Any], name: str, value: object) -> None:
    if value is _ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value
