"""Skeletons: modules that only hold the parameters of a further optimizer, for an engine of its own.

An engine has one optimizer. A skeleton is never called, so no submodule is hooked twice, and optimizers need
not line up with submodules.
"""

from collections.abc import Container

from torch import Tensor, nn

from dsdecouple.backend.lifetime import share_prefetches
from dsdecouple.errors import UnsupportedError

MONITORS = ("tensorboard", "wandb", "comet", "csv_monitor")
"""Keys of the config that only one of a model's engines should have."""


def skeleton_of(module: nn.Module, params: Container[Tensor]) -> nn.Module:
    """Build a module that holds only these parameters of `module`, under the same names."""
    root = nn.Module()
    for name, param in module.named_parameters():
        if param in params:
            *path, last = name.split(".")
            holder = root
            for step in path:
                if step not in holder._modules:
                    holder.add_module(step, nn.Module())
                holder = holder.get_submodule(step)
            holder.register_parameter(last, param)
    share_prefetches(module, root)
    return root


def check_skeletons_suffice(module: nn.Module, opt_in: str) -> None:
    """Refuse MoE layers and sparse embeddings in a module with several optimizers.

    An engine knows these two by their modules, and would treat their bare parameters as any other.
    """
    from deepspeed.moe.layer import MoE

    for name, part in module.named_modules():
        if isinstance(part, MoE):
            raise UnsupportedError(
                f"{name} is a DeepSpeed MoE layer, which the {opt_in} opt-in trains only in a module "
                "with one optimizer. Merge the optimizers into parameter groups of one."
            )
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse and part.weight.requires_grad:
            raise UnsupportedError(
                f"{name} has sparse gradients, which the {opt_in} opt-in cannot drive. Use sparse=False."
            )
