"""A second device, "sim", that runs on a CPU and shows what would go wrong or cost time on a GPU."""

import contextlib
import functools
import sys

import torch
import wrapt

from tests.harness.simulated import autocast, build, collectives, frameworks, module, reports
from tests.harness.simulated.counts import counting, tally
from tests.harness.simulated.module import NAME

__all__ = ["NAME", "counting", "install", "is_installed", "refusing_races", "take_device"]


def is_installed():
    return hasattr(torch, NAME)


def install():
    """For the rest of this process and its forks."""
    if is_installed():
        return
    assert "deepspeed" not in sys.modules, "DeepSpeed has already chosen its accelerator"
    torch.utils.rename_privateuse1_backend(NAME)
    torch.ops.load_library(build.library())
    torch._register_device_module(NAME, module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.Tensor.cuda = getattr(torch.Tensor, NAME)  # For code that names CUDA once it sees NCCL.
    autocast.register()
    collectives.register()
    frameworks.register()
    for name in ("tolist", "numpy"):
        setattr(torch.Tensor, name, _reporting_reads(getattr(torch.Tensor, name)))
    # DeepSpeed formats whole tensors for messages that it never prints, and torch fetches each element.
    format_values = torch._tensor_str._tensor_str
    torch._tensor_str._tensor_str = lambda tensor, indent: format_values(tensor.cpu(), indent)
    wrapt.register_post_import_hook(_give_to_deepspeed, "deepspeed.accelerator")


def take_device(index):
    torch.ops.simulated.set_device(index)


@contextlib.contextmanager
def refusing_races():
    """Around each test."""
    module.synchronize()
    reports.races.clear()
    yield
    assert not reports.races, "Unordered accesses:\n\n" + tally(map(str, reports.races), "\n\n")


def _reporting_reads(method):
    """For the methods that read the host's memory without an operation."""

    @functools.wraps(method)
    def read(tensor, *args, **kwargs):
        if tensor.is_cpu and tensor.is_pinned():
            tensor.clone()
        return method(tensor, *args, **kwargs)

    return read


def _give_to_deepspeed(package):
    from tests.harness.simulated.accelerator import Accelerator

    package.set_accelerator(Accelerator())
