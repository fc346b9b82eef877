"""Skips what the oldest releases cannot run."""

import pytest

from dsdecouple.requirements import is_before


def pytest_runtest_setup(item):
    import accelerate  # After the simulated device.

    name, has_ulysses = item.name.lower(), hasattr(accelerate.utils, "DeepSpeedSequenceParallelConfig")
    if "autoep" in name and is_before("0.20"):
        pytest.skip("this release's AutoEP fails on the models of today's transformers")
    if "ulysses" in name and "z3" in name and is_before("0.20.2"):
        pytest.skip("refused on this release, as test_errors.py shows")
    if "ulysses" in name and item.path.name == "test_frameworks.py" and not has_ulysses:
        pytest.skip("this release of Accelerate has no Ulysses")
