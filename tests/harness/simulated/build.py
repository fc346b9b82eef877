"""Compiles `native/` once for each state of its sources and each release of torch."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch

SOURCES = Path(__file__).with_name("native")
FOLDER = Path(__file__).parents[3] / "build" / "simulated"
# As one unit, since torch's headers take most of the time. Kernels go where memory.cpp has put none.
UNITS = ("runtime.cpp", "memory.cpp", "kernels.cpp", "collectives.cpp")


def compiler():
    return shutil.which(os.environ.get("CXX", "c++"))


def library():
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    digest = hashlib.sha256(torch.__version__.encode() + sources).hexdigest()[:16]
    path = FOLDER / f"device-{digest}.so"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Other workers wait, and do not compile it too.
        if not path.exists():
            _compile(path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
    return path


def _compile(output):
    if not compiler():
        raise RuntimeError("The simulated device needs a C++ compiler: put c++ on PATH, or set CXX.")
    root = Path(torch.__file__).parent
    command = [compiler(), "-std=c++20", "-O0", "-shared", "-fPIC", "-w", "-x", "c++", "-", "-o", output]
    command += [f"-I{SOURCES}", f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
    source = "".join(f'#include "{unit}"\n' for unit in UNITS)
    result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    if result.returncode:
        raise RuntimeError(f"The simulated device did not compile:\n{result.stderr}")
