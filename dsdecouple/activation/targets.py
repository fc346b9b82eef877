"""Which of our modules patches which library."""

from typing import NamedTuple

from dsdecouple.activation.flag import ENGINE


class Target(NamedTuple):
    """A library to patch.

    Once `name` is enabled and `library` is imported, the module `patch_module` is applied. That module has
    `PATCHES: Sequence[Patch]`. It may also have `started()`, which is called after they are applied, and
    `stopping()`, which is called before they are removed and may raise to keep them. A module that several
    rows name is applied once.
    """

    name: str
    library: str
    patch_module: str


LAYER = Target(ENGINE, "deepspeed", "dsdecouple.engine.patches")

TARGETS = (
    LAYER,
    Target("lockstep", "deepspeed", "dsdecouple.engine.lockstep"),
    Target("accelerate", "accelerate", "dsdecouple.integrations.accelerate.patches"),
    Target("accelerate", "transformers.trainer", "dsdecouple.integrations.accelerate.trainer"),
    Target("accelerate", "transformers.modeling_utils", "dsdecouple.integrations.accelerate.pretrained"),
    Target(
        "accelerate",
        "deepspeed.runtime.sequence_parallel.ulysses_sp",
        "dsdecouple.integrations.accelerate.ulysses",
    ),
    Target("accelerate", "diffusers.training_utils", "dsdecouple.integrations.accelerate.diffusers_average"),
    Target(
        "accelerate", "diffusers.models.modeling_utils", "dsdecouple.integrations.accelerate.diffusers_models"
    ),
    Target(
        "accelerate",
        "transformers.integrations.deepspeed",
        "dsdecouple.integrations.accelerate.trainer_config",
    ),
    Target("accelerate", "trl.models.utils", "dsdecouple.integrations.accelerate.trl_references"),
    Target("accelerate", "peft.peft_model", "dsdecouple.integrations.accelerate.peft_models"),
    Target("lightning", "lightning.pytorch", "dsdecouple.integrations.lightning.for_lightning"),
    Target("lightning", "lightning_fabric", "dsdecouple.integrations.lightning.for_lightning_fabric"),
    Target("lightning", "pytorch_lightning", "dsdecouple.integrations.lightning.for_pytorch_lightning"),
)
