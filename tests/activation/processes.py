"""Runs fresh processes, since an import can be observed only once in each."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
STARTUP = str(CHECKOUT / "tests" / "harness" / "startup")


def run(*command, cwd=None, **variables):
    """Run a command that must succeed, without this process's flag or import path."""
    inherited = {key: value for key, value in os.environ.items() if key not in ("DSDECOUPLE", "PYTHONPATH")}
    inherited["PYTHONPATH"] = STARTUP
    result = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=300, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def run_python(code, **variables):
    """Run code against the checkout."""
    path = os.pathsep.join([str(CHECKOUT), STARTUP])
    return run(sys.executable, "-c", textwrap.dedent(code), PYTHONPATH=path, **variables)
