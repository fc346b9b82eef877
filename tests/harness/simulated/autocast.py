"""Autocast on the device, by the lists of operations that CUDA's uses."""

import re
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.harness.simulated.module import NAME

_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_libraries = []  # Their kernels go when they do.


def register():
    others, listed = (torch.library.Library(space, "IMPL", "AutocastPrivateUse1") for space in ("_", "aten"))
    _libraries.extend((others, listed))
    others.fallback(torch.library.fallthrough_kernel)
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    for policy, choose in {
        "LOWER_PRECISION_FP": lambda _args: torch.get_autocast_dtype(NAME),
        "FP32": lambda _args: torch.float32,
        "FP32_SET_OPT_DTYPE": lambda _args: torch.float32,
        "PROMOTE": _widest,
    }.items():
        macro = re.search(rf"#define AT_FORALL_{policy}\(_\)(.*?)\n\n", header, re.DOTALL)[1]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", macro):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            listed.impl(op, _casting(op, choose))


def _casting(op, choose):
    def kernel(*args, **kwargs):
        dtype = choose(args)
        with torch._C._ExcludeDispatchKeyGuard(_KEYS):
            args, kwargs = tree_map_only(_is_cast, lambda tensor: tensor.to(dtype), (args, kwargs))
            return op(*args, **kwargs)

    return kernel


def _is_cast(value):
    on_device = torch.is_tensor(value) and value.device.type == NAME
    return on_device and value.is_floating_point() and value.dtype != torch.float64


def _widest(args):
    has_fp32 = any(_is_cast(leaf) and leaf.dtype == torch.float32 for leaf in tree_leaves(args))
    return torch.float32 if has_fp32 else torch.get_autocast_dtype(NAME)
