"""The names that switch the layer on, as written in DSDECOUPLE or passed to `enable`."""

import os

from dsdecouple.errors import DecoupleError

VARIABLE = "DSDECOUPLE"
ENGINE = "engine"
_USUAL = ("isolate", "phases", "accelerate", "lightning")
OPT_INS = (*_USUAL, "grads", "lockstep")

_NAMES = (ENGINE, *OPT_INS)
_ALL_WORDS = ("1", "true", "on", "yes", "all")
_KILL_WORDS = ("0", "false", "off", "no")


def kill_switch_is_set() -> bool:
    """Whether the environment forbids every patch."""
    return _normalized(os.environ.get(VARIABLE, "")) in _KILL_WORDS


def names_from_environment() -> frozenset[str]:
    """What the import switches on: nothing under the kill switch, and otherwise at least the engine."""
    if kill_switch_is_set():
        return frozenset()
    value = os.environ.get(VARIABLE, "")
    names = _parse(value.strip() or ENGINE)
    if names is None:
        raise DecoupleError(
            f"{VARIABLE}={value!r} is not valid. Use a comma-separated list of {', '.join(_NAMES)}; "
            f"one of {', '.join(_ALL_WORDS)} for {', '.join(_USUAL)}, also in such a list; "
            f"or one of {', '.join(_KILL_WORDS)} to patch nothing."
        )
    return names


def names_from_arguments(arguments: tuple[object, ...]) -> frozenset[str]:
    """What `enable(*arguments)` switches on."""
    names: set[str] = set()
    for argument in arguments or ("all",):
        if not isinstance(argument, str):
            raise TypeError(f"names must be strings, as in enable('isolate', 'lightning'); got {argument!r}.")
        parsed = _parse(argument)
        if parsed is None:
            raise ValueError(
                f"names must be among {', '.join(_NAMES)} and all; got {argument!r}. "
                "To switch the layer off, call dsdecouple.disable()."
            )
        names |= parsed
    return frozenset(names)


def _parse(text: str) -> frozenset[str] | None:
    words = [_normalized(word) for word in text.split(",")]
    names = frozenset(name for word in words for name in (_USUAL if word in _ALL_WORDS else [word]))
    return names | {ENGINE} if names.issubset(_NAMES) else None


def _normalized(word: str) -> str:
    return word.strip().lower()
