"""Imported by the fork server whose forks are the ranks of tests marked `simulated`."""

import importlib

from tests.harness import simulated
from tests.harness.ranks import importing

with importing():
    simulated.install()
    for name in ("torch._dynamo", "deepspeed"):
        importlib.import_module(name)
