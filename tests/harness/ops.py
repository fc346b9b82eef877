"""Compiles DeepSpeed's own Adams."""

import functools
import os
import shutil
from pathlib import Path

import torch

from tests.activation.processes import CHECKOUT

CAN_COMPILE = bool(shutil.which("c++") and shutil.which("ninja"))


@functools.cache
def compile_quickly(builder):
    """Unoptimized, which takes a third of the time. It stays out of the user's cache."""
    import cpuinfo
    import deepspeed

    os.environ["TORCH_EXTENSIONS_DIR"] = str(CHECKOUT / "build" / f"ops-{deepspeed.__version__}")
    cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # It takes a second, for each optimizer.
    op = builder()
    flags = [*op.cxx_args(), "-O0"]
    if not torch.accelerator.is_available():
        # Most of the time goes to torch's headers, so take fewer of them, and once for all the sources.
        first, *others = op.sources()
        flags.append(f"-I{Path(__file__).with_name('include')}")
        flags += [f"-include{op.deepspeed_src_path(source)}" for source in others]
        op.sources = lambda: [first]
    op.cxx_args = lambda: flags
    op.load(verbose=False)
