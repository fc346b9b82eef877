"""Compiles DeepSpeed's own Adams, ahead of their tests on whatever time the earlier ones leave idle."""

import functools
import os
import shutil
import subprocess
import sys

from tests.activation.processes import CHECKOUT
from tests.harness.ranks import all_cores

CAN_COMPILE = bool(shutil.which("c++") and shutil.which("ninja"))


@functools.cache
def compile_quickly(builder):
    """Unoptimized and on all cores, which takes a third of the time. It stays out of the user's cache."""
    import cpuinfo
    import deepspeed

    os.environ["TORCH_EXTENSIONS_DIR"] = str(CHECKOUT / "build" / f"ops-{deepspeed.__version__}")
    cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # It takes a second, for each optimizer.
    flags = builder.cxx_args
    builder.cxx_args = lambda self: [*flags(self), "-O0"]
    with all_cores():
        builder().load(verbose=False)


def start_compiling():
    """A test that needs an op waits at torch's lock, and builds it itself if this has failed."""
    command = [sys.executable, "-m", __name__]
    return subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


if __name__ == "__main__":
    os.nice(19)
    from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder

    compile_quickly(CPUAdamBuilder)
    compile_quickly(FusedAdamBuilder)
