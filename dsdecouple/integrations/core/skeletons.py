"""What a model with several optimizers, and so with a skeleton for each further engine, has to meet."""

from torch import nn

from dsdecouple.errors import UnsupportedError

MONITORS = ("tensorboard", "wandb", "comet", "csv_monitor")
"""Keys of the config that only one of a model's engines should have."""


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
