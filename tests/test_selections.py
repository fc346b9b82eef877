"""The lists behind `make quick` and `make oldest` keep up with the tests."""

import pytest

from tests.activation.processes import CHECKOUT
from tests.harness.selections import SELECTIONS

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", SELECTIONS)
def test_every_entry_names_something(name):
    for entry in SELECTIONS[name].always + SELECTIONS[name].never:
        path, _, function = entry.partition("[")[0].partition("::")
        assert (CHECKOUT / path).exists(), entry
        assert not function or f"def {function}(" in (CHECKOUT / path).read_text(), entry


def test_a_file_that_asks_for_the_release_runs_on_the_oldest():
    for file in CHECKOUT.glob("tests/*/test_*.py"):
        text = file.read_text()
        if any(f"{package}.__version__" in text for package in ("deepspeed", "accelerate", "lightning")):
            listed = file.relative_to(CHECKOUT).as_posix() in SELECTIONS["oldest"].always
            assert listed or "pytest.mark.oldest" in text, file
