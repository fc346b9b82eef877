"""The lists behind `make quick`, `make oldest` and `make simulated` keep up with the tests."""

import pytest

from tests.activation.processes import CHECKOUT
from tests.harness.selections import NOT_SIMULATED, SELECTIONS

pytestmark = pytest.mark.quick


LISTS = {name: selection.always + selection.never for name, selection in SELECTIONS.items()}
LISTS["not simulated"] = NOT_SIMULATED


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
