"""Calls back around the import of chosen modules.

wrapt's post-import hooks do not fit here. They fire once, so a failed import would succeed unpatched on
the second try. And the start-up file can run before wrapt's directory is on `sys.path`, as it does after
`pip install --user`.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """An import finder that calls `before(name)` ahead of each watched import, and `after()` once none runs.

    An error from either fails the import. Merely looking for a module, with `find_spec`, calls neither.
    """

    def __init__(
        self, watches: Callable[[str], bool], before: Callable[[str], None], after: Callable[[], None]
    ) -> None:
        self._watches = watches
        self._before = before
        self._after = after
        self._running: list[str] = []

    @property
    def busy(self) -> bool:
        """Whether a watched module is only half imported."""
        return bool(self._running)

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_reload = target is not None
        if is_reload or not self._watches(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _WatchedLoader(spec, self._execute)  # type: ignore[assignment]
                return spec
        return None

    def _execute(self, loader: Any, module: ModuleType) -> None:
        name = module.__name__
        self._before(name)
        self._running.append(name)
        try:
            loader.exec_module(module)
        except BaseException:
            # Python is about to drop it too. What it imported on the way stays, and is due its callback.
            sys.modules.pop(name, None)
            raise
        finally:
            self._running.remove(name)
            if not self.busy:
                self._after()


class _WatchedLoader:
    """Stands in for a spec's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, execute: Callable[[Any, ModuleType], None]) -> None:
        self._spec = spec
        self._loader = spec.loader
        self._execute = execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._execute(self._loader, module)
