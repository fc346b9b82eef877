"""Patches that are written as plain functions of `(stock, self, ...)`."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dsdecouple.activation.patches import Wrap


def method(module: str, path: str, handler: Callable[..., Any]) -> Wrap:
    """Send calls of a method to `handler(stock, self, *args, **kwargs)`, where `stock` is bound."""

    def wrapper(stock: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        return handler(stock, instance, *args, **kwargs)

    return Wrap(module, path, wrapper)


@dataclass
class Property:
    """Sends reads of a property to `handler(stock_value, self)`. wrapt wraps only what is called."""

    module: str
    path: str
    handler: Callable[[Any, Any], Any]
    _ours_and_stock: tuple[property, property] | None = field(default=None, init=False)

    @property
    def name(self) -> str:
        return f"{self.module}.{self.path}"

    def apply(self) -> None:
        if self._ours_and_stock is not None:
            return
        owner, attribute = self._locate()
        stock = getattr(owner, attribute)

        def read(instance: object) -> Any:
            value = stock.__get__(instance)
            return self.handler(value, instance) if self._ours_and_stock is installation else value

        installation = self._ours_and_stock = (property(read, doc=stock.__doc__), stock)
        setattr(owner, attribute, installation[0])

    def remove(self) -> None:
        if self._ours_and_stock is None:
            return
        (ours, stock), self._ours_and_stock = self._ours_and_stock, None
        owner, attribute = self._locate()
        if vars(owner).get(attribute) is ours:  # Under somebody else's it stays, inert.
            setattr(owner, attribute, stock)

    def _locate(self) -> tuple[type, str]:
        owner, _, attribute = self.path.rpartition(".")
        return pkgutil.resolve_name(f"{self.module}:{owner}"), attribute
