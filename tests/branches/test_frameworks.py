"""Branches under Accelerate, the Trainer, Lightning and Fabric, against DDP with `find_unused_parameters`."""

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedDataParallelKwargs
from deepspeed.utils import set_z3_leaf_modules
from lightning.pytorch import LightningModule

import dsdecouple
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.test_trainer import TOLERANCE, outcome
from tests.branches.routes import APART, Routed, loss_on
from tests.harness import models
from tests.harness.parity import assert_close, make_reference
from tests.harness.setups import STAGES
from tests.lightning_opt_in import modules, running
from tests.optimizers.test_accelerate import weights

SETUPS = pytest.mark.parametrize(
    ("world", "setup"), [*((2, setup) for setup in STAGES), (3, "z2"), (3, "z3")]
)


def by_part(model):
    """On some ranks, the second has nothing to do."""
    second = [*model.eyes.parameters(), *model.experts.b.parameters()]
    first = [param for param in model.parameters() if all(param is not each for each in second)]
    return [modules.sgd(first), torch.optim.AdamW(second, lr=0.01, eps=1e-2, weight_decay=0.1)]


@SETUPS
@pytest.mark.parametrize("make", ["one", "two"])
def test_accelerate(make, world, setup):
    def changes(setup):
        with runs.fresh_process("engine" if setup == runs.DDP else "accelerate"):
            accelerator = runs.make_accelerator(setup, gradient_accumulation_steps=2)
            accelerator.ddp_handler = DistributedDataParallelKwargs(find_unused_parameters=True)
            module = models.seeded(Routed)
            start = runs.weights(module)
            optimizers = [models.adamw(module)] if make == "one" else by_part(module)
            model, *optimizers = accelerator.prepare(module, *optimizers)
            for number, taken in enumerate([[""], [""], *APART]):
                with accelerator.accumulate(model):
                    accelerator.backward(loss_on(model, number, taken))
                    for optimizer in optimizers:
                        optimizer.step()
                        optimizer.zero_grad()
            return {name: weight - start[name] for name, weight in weights(model).items()}

    assert_close(changes(setup), changes(runs.DDP), 1e-5)


class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = Routed(), []

    def training_step(self, _x, index):
        return loss_on(self.net, index, APART[index])

    def configure_optimizers(self):
        return models.sgd(self.net)


@SETUPS
def test_lightning(world, setup):
    running.check_fit(Module, setup, len(APART), accumulate_grad_batches=2, gradient_clip_val=0.7)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_fabric(setup):
    dsdecouple.enable("lightning")
    module, reference = models.seeded(Routed), make_reference(setup, Routed)
    start, fabric = running.state_of(module), running.fabric_for(setup)
    model, optimizer = fabric.setup(module, models.sgd(module))
    for number, taken in enumerate(APART):
        fabric.backward(loss_on(model, number, taken))
        reference.backward(loss_on(reference, number, taken))
        for each in (optimizer, reference.optimizer):
            each.step()
            each.zero_grad()
    running.assert_same_changes(running.state_of(module), running.state_of(reference.module), start)


TEXT = {
    "vocab_size": 19,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_attention_heads": 2,
    "use_cache": False,
}
IMAGE_TOKEN, PATCHES = 18, 4


def vision_language_model():
    vision = transformers.CLIPVisionConfig(
        hidden_size=8,
        intermediate_size=12,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=4,
        patch_size=2,
    )
    text = transformers.LlamaConfig(num_hidden_layers=1, **TEXT)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=IMAGE_TOKEN, image_seq_length=PATCHES
    )
    model = transformers.LlavaForConditionalGeneration(config)
    set_z3_leaf_modules(model, [transformers.LlavaModel])
    return model


def mixture_of_experts():
    """Each expert is a module of its own, which is called only if a token goes there."""
    config = transformers.SwitchTransformersConfig(
        vocab_size=19,
        d_model=8,
        d_kv=4,
        d_ff=12,
        num_heads=2,
        num_experts=12,
        num_layers=2,
        num_decoder_layers=2,
        num_sparse_encoder_layers=1,
        use_cache=False,
        num_sparse_decoder_layers=1,
        dropout_rate=0.0,
        router_jitter_noise=0.0,
        decoder_start_token_id=0,
    )
    model = transformers.SwitchTransformersForConditionalGeneration(config)
    set_z3_leaf_modules(model, ["SwitchTransformersSparseMLP"])
    return model


def examples(with_images):
    """Few have an image, so some batches have none on one rank, and some on any."""
    generator = torch.Generator().manual_seed(0)
    for number in range(12 * dist.get_world_size()):
        tokens = torch.randint(1, IMAGE_TOKEN, (6,), generator=generator)
        example = {"input_ids": tokens, "labels": tokens.clone()}
        if with_images and number % 12 == 0:
            tokens[:PATCHES] = IMAGE_TOKEN
            example["pixel_values"] = torch.randn(3, 4, 4, generator=generator)
        yield example


def collate(rows):
    keys = {key for row in rows for key in row}
    return {key: torch.stack([row[key] for row in rows if key in row]) for key in keys}


@pytest.mark.parametrize(
    ("world", "setup", "reentrant"),
    [
        (2, "z0", None),
        (2, "z1", False),
        (2, "z2", None),
        (2, "z2", False),
        (3, "z2", None),
        (2, "z3", None),
        (3, "z3", False),
    ],
)
@pytest.mark.parametrize("make_model", [vision_language_model, mixture_of_experts])
def test_the_trainer(make_model, world, setup, reentrant, tmp_path):
    unused = []

    class CountsUnused(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            get_grad = dsdecouple.engine_of(model).get_grad if args.deepspeed else lambda param: param.grad
            unused.append([name for name, param in model.named_parameters() if get_grad(param) is None])

    def script(trainer):
        trainer.train_dataset = list(examples(make_model is vision_language_model))
        trainer.train()

    options = {
        "script": script,
        "options": lambda _: {"data_collator": collate, "callbacks": [CountsUnused]},
        "optim": "adamw_torch",
        "adam_epsilon": 1e-2,
        "weight_decay": 0.1,
        "ddp_find_unused_parameters": True,
        "gradient_checkpointing": reentrant is not None,
        "gradient_checkpointing_kwargs": {"use_reentrant": bool(reentrant)},
    }
    expected = outcome(runs.DDP, tmp_path, make_model, **options)
    on_ddp = unused.copy()
    assert len({tuple(names) for names in on_ddp}) > 1
    assert_close(outcome(setup, tmp_path, make_model, **options), expected, TOLERANCE)
    assert unused == on_ddp * 2
