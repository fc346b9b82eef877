"""Counts collectives and matrix products, as torch's dispatcher sees them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_PRODUCTS = {"mm", "addmm", "bmm"}


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.collectives = []
        """The name of each, and the bytes of its largest argument."""
        self.products = 0
        self.largest_result = 0
        """The most elements that an operation has returned, views apart."""
        self.largest_allocation = 0
        """The same, among floating-point results that are not an argument written to."""

    @property
    def bytes(self):
        return sum(size for _, size in self.collectives)

    @property
    def reductions(self):
        return [(name, size) for name, size in self.collectives if "reduce" in name]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if func.namespace == "c10d":
            sizes = [leaf.nbytes for leaf in tree_leaves(args) if torch.is_tensor(leaf)]
            self.collectives.append((name, max(sizes, default=0)))
        elif not func.is_view:
            self.products += name in _PRODUCTS
            results = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
            self.largest_result = max([self.largest_result, *(leaf.numel() for leaf in results)])
            if not func._schema.is_mutable:
                floats = [leaf.numel() for leaf in results if leaf.is_floating_point()]
                self.largest_allocation = max([self.largest_allocation, *floats])
        return result
