"""Switches the layer on and off. Importing this needs only the standard library."""

from dsdecouple.activation import flag
from dsdecouple.activation.report import Status, package_versions
from dsdecouple.activation.switchboard import Switchboard
from dsdecouple.activation.targets import TARGETS
from dsdecouple.errors import DecoupleError

__all__ = ["Status", "disable", "enable", "is_enabled", "require_active", "start", "status"]

_switchboard = Switchboard(TARGETS)


def start() -> None:
    """Switch on the engine's methods and the opt-ins that DSDECOUPLE names, at `import dsdecouple`."""
    _switchboard.start()


def enable(*names: str) -> None:
    """Switch on the engine's methods and the named opt-ins, on top of what is on already.

    The names are `isolate`, `phases`, `accelerate`, `lightning`, `grads`, `lockstep`, and `engine` for no
    opt-in. No names means the first four. Each library is patched now if it is imported, and otherwise when
    it is. If this raises, as it does under the kill switch, nothing has changed.
    """
    requested = flag.names_from_arguments(names)
    if not flag.names_from_environment():
        raise DecoupleError(f"dsdecouple cannot be enabled: the kill switch is set. Unset {flag.VARIABLE}.")
    _switchboard.enable(requested)


def disable() -> None:
    """Remove dsdecouple's patches, and only those, and switch off every opt-in. Call it between updates."""
    _switchboard.disable()


def status() -> Status:
    """Report versions, opt-ins and patches."""
    return Status(
        versions=package_versions(),
        enabled=is_enabled(flag.ENGINE),
        opt_ins=tuple(filter(is_enabled, flag.OPT_INS)),
        patches=_switchboard.patch_names(),
    )


def is_enabled(name: str) -> bool:
    """Whether an opt-in, or `engine`, is switched on. Cheap enough for every backward."""
    return name in _switchboard.enabled


def is_integrating() -> bool:
    """Whether an opt-in has patched a framework."""
    return _switchboard.is_integrating()


def drives_from_the_start() -> bool:
    """Whether an opt-in is on under which an engine is driven from its start."""
    return is_enabled("phases") or is_enabled("accelerate") or is_enabled("lightning")


def require_active(caller: str) -> None:
    """Raise unless DeepSpeed is patched."""
    reason = _switchboard.why_inactive()
    if reason is not None:
        raise DecoupleError(f"{caller} needs the layer, but {reason}")
