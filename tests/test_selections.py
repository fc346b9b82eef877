"""The lists behind the Makefile's samples of the suite keep up with the tests."""

import configparser

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.activation.processes import CHECKOUT
from tests.harness.selections import MATRICES, NOT_SIMULATED, SELECTIONS

pytestmark = pytest.mark.quick


LISTS = {name: selection.always + selection.never for name, selection in SELECTIONS.items()}
LISTS["not simulated"] = NOT_SIMULATED
LISTS["matrices"] = MATRICES


@pytest.mark.parametrize("name", LISTS)
def test_every_entry_names_something(name):
    for entry in LISTS[name]:
        path, _, function = entry.partition("[")[0].partition("::")
        assert (CHECKOUT / path).exists(), entry
        assert not function or f"def {function}(" in (CHECKOUT / path).read_text(), entry


def test_a_file_that_asks_for_the_release_runs_on_the_oldest():
    for file in CHECKOUT.glob("tests/*/test_*.py"):
        text = file.read_text()
        if any(f"{package}.__version__" in text for package in ("deepspeed", "accelerate", "lightning")):
            listed = file.relative_to(CHECKOUT).as_posix() in SELECTIONS["oldest"].always
            assert listed or "pytest.mark.oldest" in text, file


@pytest.mark.parametrize("file", ["constraints.txt", "constraints-oldest.txt"])
def test_every_requirement_is_pinned(file):
    config = configparser.ConfigParser()
    config.read(CHECKOUT / "setup.cfg")
    lines = "\n".join([config["options"]["install_requires"], *config["options.extras_require"].values()])
    pins = [line for line in (CHECKOUT / file).read_text().splitlines() if not line.startswith("#")]
    pinned = {canonicalize_name(line.partition("==")[0]) for line in pins if "==" in line}
    assert {canonicalize_name(Requirement(line).name) for line in lines.split()} - pinned == set()
