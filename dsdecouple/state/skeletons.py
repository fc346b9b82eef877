"""Skeletons: modules that only hold the parameters of a further optimizer, for an engine of its own.

An engine has one optimizer. A skeleton is never called, so no submodule is hooked twice, and optimizers need
not line up with submodules.
"""

from collections.abc import Container

from torch import Tensor, nn

from dsdecouple.backend.lifetime import share_prefetches


class Skeleton(nn.Module):
    """Some parameters of a model, under the same names."""

    skeleton_of: nn.Module

    def __init__(self, model: nn.Module, params: Container[Tensor]) -> None:
        super().__init__()
        vars(self)["skeleton_of"] = model  # Not as a submodule.
        share_prefetches(model, self)
        self.hold(params)

    def hold(self, params: Container[Tensor]) -> None:
        """Hold these in place of what it has."""
        for name, _ in [*self.named_children(), *self.named_parameters(recurse=False)]:
            delattr(self, name)
        for name, param in self.skeleton_of.named_parameters():
            if param in params:
                *path, last = name.split(".")
                holder: nn.Module = self
                for step in path:
                    if not hasattr(holder, step):
                        holder.add_module(step, nn.Module())
                    holder = holder.get_submodule(step)
                holder.register_parameter(last, param)


def model_of(module: nn.Module) -> nn.Module:
    """The model that an engine's module is a skeleton of, or else that module."""
    return module.skeleton_of if isinstance(module, Skeleton) else module
