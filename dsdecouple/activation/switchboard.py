"""Keeps the applied patches in line with what is enabled and what is imported."""

import contextlib
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType

from dsdecouple.activation import flag, launcher, releases
from dsdecouple.activation.imports import ImportWatcher
from dsdecouple.activation.targets import Target
from dsdecouple.errors import DecoupleError


class Switchboard:
    """Applies each target once it is enabled and its library is imported, whichever comes last.

    The first target is the layer itself.
    """

    def __init__(self, targets: Sequence[Target]) -> None:
        self.enabled: frozenset[str] = frozenset()
        self._targets = targets
        self._layer = targets[0]
        self._applied: dict[str, ModuleType] = {}
        self._applying = False
        self._flag_is_invalid = False
        self._watcher = ImportWatcher(self._watches, self._before_import, self._after_import)

    def start(self) -> None:
        """Switch on what the environment asks for."""
        try:
            names = flag.names_from_environment()
        except DecoupleError:
            if _is_imported(self._layer.library):
                raise
            # Every Python program in the environment gets here, and most have no use for DeepSpeed.
            self._flag_is_invalid = True
            self._watcher.install()
        else:
            if names:
                self.enable(names)
            else:
                self._watcher.install()  # The kill switch has to reach the other machines too.
            launcher.export_flag()

    def enable(self, names: frozenset[str]) -> None:
        self._watcher.install()
        previous = self.enabled
        self.enabled |= names
        try:
            self._apply_due()
        except BaseException:
            self.enabled = previous
            raise

    def disable(self) -> None:
        self._remove(list(self._applied))
        self.enabled = frozenset()

    def patch_names(self) -> tuple[str, ...]:
        return tuple({patch.name: None for module in self._applied.values() for patch in module.PATCHES})

    def is_integrating(self) -> bool:
        library = self._layer.library
        return any(each.library != library and each.patch_module in self._applied for each in self._targets)

    def why_inactive(self) -> str | None:
        """The cause and the remedy if the layer is not applied, and otherwise None."""
        if self._layer.patch_module in self._applied:
            return None
        if flag.kill_switch_is_set():
            return f"the kill switch is set. Unset {flag.VARIABLE}."
        if not _is_imported(self._layer.library):
            return "DeepSpeed is not imported. Import it and create an engine first."
        return "it is disabled. Call dsdecouple.enable('engine')."

    def _watches(self, module: str) -> bool:
        # Ours are watched too: one that imports DeepSpeed has to finish before the layer can import it.
        watched = (launcher.MODULE, *(target.library for target in self._targets))
        return module.startswith("dsdecouple.") or module in watched

    def _before_import(self, module: str) -> None:
        if self._flag_is_invalid and module == self._layer.library:
            self.enabled |= flag.names_from_environment()  # Raises, unless the program has mended the value.
            self._flag_is_invalid = False

    def _after_import(self) -> None:
        launcher.export_flag()
        self._apply_due()

    def _apply_due(self) -> None:
        """Apply the patches of every target that is enabled and imported, or none if one fails."""
        if self._applying or self._watcher.busy:
            return  # The call or import in progress comes back to this.
        already_applied = len(self._applied)
        self._applying = True
        try:
            # Loading a patch module can import a library, and so make an earlier target due.
            while (target := self._next_due()) is not None:
                releases.check("torch")
                releases.check(target.library)
                module = _load(target.patch_module)
                if self._next_due() == target:
                    self._apply(target.patch_module, module)
        except BaseException:
            self._remove(list(self._applied)[already_applied:])
            raise
        finally:
            self._applying = False

    def _next_due(self) -> Target | None:
        for target in self._targets:
            pending = target.name in self.enabled and target.patch_module not in self._applied
            if pending and _is_imported(target.library):
                return target
        return None

    def _apply(self, name: str, module: ModuleType) -> None:
        from dsdecouple.activation.patches import apply_all  # Needs wrapt, which start-up does without.

        apply_all(module.PATCHES)
        try:
            _notify(module, "started")
        except BaseException:
            _remove_patches(module)
            raise
        self._applied[name] = module

    def _remove(self, names: list[str]) -> None:
        """Remove these patch modules, last first, or none if one of them objects."""
        with contextlib.ExitStack() as undo:
            for name in reversed(names):
                _notify(self._applied[name], "stopping")
                undo.callback(_notify, self._applied[name], "started")
            undo.pop_all()
        for name in reversed(names):
            _remove_patches(self._applied.pop(name))


def _is_imported(module: str) -> bool:
    return sys.modules.get(module) is not None


def _load(patch_module: str) -> ModuleType:
    try:
        return importlib.import_module(patch_module)
    except ImportError as error:
        # Callers take an ImportError from `import deepspeed` to mean "not installed", and carry on.
        raise DecoupleError(
            f"dsdecouple cannot load {patch_module}: {error}. Install a release of that library that "
            f"dsdecouple supports, or set {flag.VARIABLE}=0 to run without the layer."
        ) from error


def _remove_patches(module: ModuleType) -> None:
    for patch in reversed(module.PATCHES):
        patch.remove()


def _notify(module: ModuleType, event: str) -> None:
    if hasattr(module, event):
        getattr(module, event)()
