import pytest

from dsdecouple import DecoupleError
from dsdecouple.activation import flag

EVERYTHING = {"engine", "isolate", "phases", "accelerate", "lightning"}


@pytest.mark.parametrize(
    ("value", "names"),
    [
        *[(value, {"engine"}) for value in ("", "  ", "engine")],
        *[(value, EVERYTHING) for value in ("1", "true", "on", "yes", "all", " True ", "ALL\n")],
        *[(value, set()) for value in ("0", "false", "off", "no", " OFF ")],
        ("lightning", {"engine", "lightning"}),
        ("lockstep", {"engine", "lockstep"}),
        ("1, lockstep", {*EVERYTHING, "lockstep"}),
        ("isolate,accelerate", {"engine", "isolate", "accelerate"}),
        (" Isolate , ENGINE,isolate", {"engine", "isolate"}),
    ],
)
def test_valid_flag(monkeypatch, value, names):
    monkeypatch.setenv("DSDECOUPLE", value)
    assert flag.names_from_environment() == names


def test_unset_flag_gives_the_engine_alone(monkeypatch):
    monkeypatch.delenv("DSDECOUPLE", raising=False)
    assert flag.names_from_environment() == {"engine"}


@pytest.mark.parametrize("value", ["2", "isolated", "isolate,of", "isolate,0", "isolate accelerate", ","])
def test_invalid_flag_lists_the_valid_values(monkeypatch, value):
    monkeypatch.setenv("DSDECOUPLE", value)
    with pytest.raises(DecoupleError) as raised:
        flag.names_from_environment()
    for part in (
        f"DSDECOUPLE={value!r}",
        "engine, isolate, phases, accelerate, lightning",
        "1, true",
        "0, false",
    ):
        assert part in str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ((), EVERYTHING),
        (("all",), EVERYTHING),
        (("engine",), {"engine"}),
        ((" Isolate", "lightning"), {"engine", "isolate", "lightning"}),
        (("isolate,accelerate",), {"engine", "isolate", "accelerate"}),
    ],
)
def test_valid_arguments(arguments, names):
    assert flag.names_from_arguments(arguments) == names


@pytest.mark.parametrize("argument", ["isolated", "", "off"])
def test_unknown_argument_lists_the_names(argument):
    with pytest.raises(
        ValueError, match="names must be among engine, isolate, phases, accelerate, lightning"
    ):
        flag.names_from_arguments(("isolate", argument))


@pytest.mark.parametrize("argument", [1, True, None, ["isolate"], b"isolate"])
def test_argument_that_is_not_a_string(argument):
    with pytest.raises(TypeError, match="names must be strings"):
        flag.names_from_arguments((argument,))
