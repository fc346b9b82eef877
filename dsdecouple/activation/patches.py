"""Reversible patches on other libraries, which can be removed without disturbing anybody else's."""

import contextlib
import inspect
import pkgutil
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

import wrapt

from dsdecouple.errors import DecoupleError

Wrapper: TypeAlias = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]
"""A wrapt wrapper: `(wrapped, instance, args, kwargs)`."""


@dataclass(frozen=True)
class Patch(ABC):
    """One reversible change to the attribute `path` of a module. Applying or removing it twice is as once."""

    module: str
    path: str

    @property
    def name(self) -> str:
        return f"{self.module}.{self.path}"

    @abstractmethod
    def apply(self) -> None:
        """Make the change, or raise and change nothing."""

    @abstractmethod
    def remove(self) -> None:
        """Take the change back. This does not fail."""


@dataclass(eq=False)
class _Installation:
    """What a patch last put in place, and whether that is live."""

    handle: Any = wrapt.MISSING
    live: bool = False

    def __bool__(self) -> bool:
        # wrapt asks this on every call, and goes straight to the wrapped function if it is False.
        return self.live


@dataclass(frozen=True)
class Wrap(Patch):
    """Puts `wrapper` around the existing attribute."""

    wrapper: Callable[..., Any]
    proxy: Callable[..., Any] = wrapt.FunctionWrapper
    """Makes what takes the attribute's place, from `(attribute, wrapper, enabled)`."""
    _installations: list[_Installation] = field(default_factory=list, init=False, repr=False, compare=False)

    @property
    def is_applied(self) -> bool:
        return any(self._installations)

    def apply(self) -> None:
        if self.is_applied:
            return
        current = wrapt.resolve_path(self.module, self.path)[2]
        # A wrapper of ours that is out of sight may or may not still be called, so it stays inert.
        installation = next((old for old in self._installations if _is_visible(old, current)), None)
        if installation is None:
            installation = _Installation()
            arguments = (self.wrapper, installation)
            installation.handle = wrapt.wrap_object(self.module, self.path, self.proxy, arguments)
            self._installations.append(installation)
        installation.live = True

    def remove(self) -> None:
        for installation in self._installations.copy():
            installation.live = False
            # Under somebody else's plain function it cannot be taken out, and stays there inert.
            with contextlib.suppress(wrapt.WrapperNotFoundError, wrapt.WrapperNotOutermostError):
                wrapt.unwrap_object(self.module, self.path, installation.handle)
                self._installations.remove(installation)


def method(module: str, path: str, handler: Callable[..., Any]) -> Wrap:
    """Send calls to `handler(stock, self, *args, **kwargs)`. `stock` is bound; a function has no `self`."""
    return Wrap(module, path, lambda stock, instance, args, kwargs: handler(stock, instance, *args, **kwargs))


def methods(module: str, owner: str, **handlers: Callable[..., Any]) -> list[Patch]:
    return [method(module, f"{owner}.{name}", handler) for name, handler in handlers.items()]


class Getter(wrapt.BaseObjectProxy[Any]):
    """A proxy for a `Wrap` of a property, which sends its reads to `wrapper(stock_value, self)`."""

    def __init__(self, stock: property, wrapper: Callable[[Any, Any], Any], enabled: _Installation) -> None:
        super().__init__(stock)
        self._self_wrapper, self._self_enabled = wrapper, enabled

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        value = self.__wrapped__.__get__(instance, owner)
        return self._self_wrapper(value, instance) if instance is not None and self._self_enabled else value


def _is_visible(installation: _Installation, attribute: object) -> bool:
    # Not by handle: whoever reads a method off its class gets a bound copy of the wrapper.
    return wrapt.is_wrapped_by(
        attribute, predicate=lambda link: getattr(link, "_self_enabled", None) is installation
    )


@dataclass(frozen=True)
class WrapInside(Patch):
    """Puts `wrapper` around the function that a decorator has closed over.

    Unlike `Wrap`, this reaches those who have imported the decorated function by name.
    """

    wrapper: Wrapper
    _installation: _Installation = field(default_factory=_Installation, init=False, repr=False, compare=False)

    def apply(self) -> None:
        if not self._installation.live:
            cell = self._cell()
            cell.cell_contents = wrapt.FunctionWrapper(cell.cell_contents, self.wrapper)
            self._installation.handle, self._installation.live = (cell, cell.cell_contents), True

    def remove(self) -> None:
        if self._installation.live:
            self._installation.live = False
            cell, handle = self._installation.handle
            holder = types.SimpleNamespace(function=cell.cell_contents)  # wrapt cannot unwrap in a cell.
            wrapt.unwrap_object(holder, "function", handle, missing_ok=True)
            cell.cell_contents = holder.function

    def _cell(self) -> types.CellType:
        function: Any = wrapt.resolve_path(self.module, self.path)[2]
        while True:
            inner = function.__wrapped__
            if type(function) is types.FunctionType and not hasattr(inner, "__wrapped__"):
                for cell in function.__closure__ or ():
                    if wrapt.unwrapped(cell.cell_contents) is inner:
                        return cell
            function = inner


@dataclass(frozen=True)
class Decorate(Patch):
    """Applies `decorator` to a plain function in place, which reaches those who have imported it by name."""

    decorator: Callable[[Callable[..., Any]], Callable[..., Any]]
    _undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack, init=False, compare=False)

    def apply(self) -> None:
        function = inspect.unwrap(wrapt.resolve_path(self.module, self.path)[2])
        if function.__code__ is not _trampoline.__code__:
            stock = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
            changes = {"__code__": _trampoline.__code__, "__kwdefaults__": {"call": self.decorator(stock)}}
            for name, value in changes.items():
                self._undo.callback(setattr, function, name, getattr(function, name))
                setattr(function, name, value)

    def remove(self) -> None:
        self._undo.close()


def _trampoline(*args: Any, call: Callable[..., Any], **kwargs: Any) -> Any:
    return call(*args, **kwargs)


@dataclass(frozen=True)
class Add(Patch):
    """Adds a new attribute, with this `value`."""

    value: object
    _installation: _Installation = field(default_factory=_Installation, init=False, repr=False, compare=False)

    def apply(self) -> None:
        owner, attribute = _locate(self)
        if not hasattr(owner, attribute):
            self._installation.handle = self._guarded_value()
            setattr(owner, attribute, self._installation.handle)
        elif self._installation.handle is wrapt.MISSING:
            raise DecoupleError("it already exists")
        self._installation.live = True

    def remove(self) -> None:
        if not self._installation.live:
            return
        self._installation.live = False
        owner, attribute = _locate(self)
        # What somebody else has put there since is theirs, and stays.
        if attribute in vars(owner) and self._is_ours(vars(owner)[attribute]):
            delattr(owner, attribute)
            self._installation.handle = wrapt.MISSING

    def _is_ours(self, attribute: object) -> bool:
        # Saving a method and assigning it back leaves a bound copy, whose parent is the handle.
        handle = self._installation.handle
        return attribute is handle or getattr(attribute, "_self_parent", attribute) is handle

    def _guarded_value(self) -> object:
        """The value to install. A function refuses calls once it is removed, since others may hold it."""
        if not inspect.isfunction(self.value):
            return self.value

        def refuse(*_: Any) -> NoReturn:
            raise DecoupleError(f"{self.path} is switched off. Call dsdecouple.enable('engine') first.")

        return wrapt.FunctionWrapper(self.value, refuse, enabled=lambda: not self._installation.live)


@dataclass(frozen=True)
class Shadow(Patch):
    """Gives a class an attribute of its own, with this `value`, in place of one that it inherits."""

    value: object

    def apply(self) -> None:
        owner, attribute = _locate(self)
        if vars(owner).get(attribute, self.value) is not self.value:
            raise DecoupleError("another library has replaced it")
        setattr(owner, attribute, self.value)

    def remove(self) -> None:
        owner, attribute = _locate(self)
        if vars(owner).get(attribute) is self.value:
            delattr(owner, attribute)


def _locate(patch: Patch) -> tuple[object, str]:
    owner_path, _, attribute = patch.path.rpartition(".")
    return pkgutil.resolve_name(f"{patch.module}:{owner_path}"), attribute


@dataclass(frozen=True)
class Describe(Patch):
    """Has `help()` show the name, the signature and the docstring of `prototype`."""

    prototype: Callable[..., Any]
    _undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack, init=False, compare=False)

    def apply(self) -> None:
        function = wrapt.resolve_path(self.module, self.path)[2]
        shown = {name: getattr(self.prototype, name) for name in ("__name__", "__doc__")}
        for name, value in {**shown, "__signature__": inspect.signature(self.prototype)}.items():
            self._undo.callback(setattr, function, name, getattr(function, name, None))
            setattr(function, name, value)

    def remove(self) -> None:
        self._undo.close()


def apply_all(patches: Sequence[Patch]) -> None:
    """Apply every patch, or leave none applied and raise an error that names each one that failed."""
    misfits = []
    with contextlib.ExitStack() as undo:
        for patch in patches:
            try:
                patch.apply()
            except (ImportError, AttributeError, DecoupleError) as error:
                misfits.append(f"  {patch.name}: {error}")
            else:
                undo.callback(patch.remove)
        if misfits:
            raise DecoupleError(
                "\n".join(["dsdecouple cannot patch:", *misfits])
                + "\nInstall a release of that library that dsdecouple supports, "
                "or set DSDECOUPLE=0 to run without the layer."
            )
        undo.pop_all()


class OnDemand:
    """Patches that are applied only once a program needs them, so that every other goes without."""

    def __init__(self, *patches: Patch) -> None:
        self._patches, self._are_applied = patches, False

    def apply(self) -> None:
        if not self._are_applied:
            apply_all(self._patches)
            self._are_applied = True

    def remove(self) -> None:
        for patch in reversed(self._patches) if self._are_applied else ():
            patch.remove()
        self._are_applied = False
