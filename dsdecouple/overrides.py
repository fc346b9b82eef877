"""Overrides on single objects: for the length of a call, or for the life of an engine."""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


def do_nothing(*_args: Any, **_kwargs: Any) -> None:
    return None


@contextmanager
def overridden(target: object, **values: object) -> Iterator[None]:
    """Shadow attributes and methods of one object, leaving its class and other objects alone."""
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


def _restore(attributes: dict[str, Any], name: str, value: object) -> None:
    if value is _ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value
