"""bitsandbytes' overrides reach the tensors that they are for."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import dsdecouple
from dsdecouple.optimizers import owners
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.test_trainer import make_trainer
from tests.harness import models
from tests.harness.parity import assert_close, assert_identical, make_engine, weights_of
from tests.optimizers import low_bits
from tests.optimizers.twins import Twins, kind_of, run, some_parts

pytestmark = pytest.mark.ranks(2)


def small_buckets():
    """As in a large model, where a rank has many."""
    return mock.patch.object(owners, "_BUCKET", 100)


def in_8_bits(module, optimizer):
    states = ((name, optimizer.state.get(param)) for name, param in module.named_parameters())
    return [name for name, state in states if state and state["state1"].dtype == torch.uint8]


@pytest.mark.parametrize("setup", ["z0", "z0-bf16", "z1", "z2-offload", "z3-bf16"])
@pytest.mark.parametrize("register", [low_bits.by_module, low_bits.by_parameter])
def test_an_override_and_the_least_size(register, setup):
    with small_buckets():
        twins = Twins(setup, low_bits.adamw(register), model=low_bits.Wide)
    twins.train(range(4), some_parts).check()
    assert setup.startswith("z0") or kind_of(twins.engine) == "per_tensor"
    for each, optimizer in zip((twins.engine, twins.reference), twins.optimizers, strict=True):
        with each.gathered_optimizer_state():
            assert in_8_bits(each.module, optimizer) == ["tied.weight"]


@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3"])
def test_a_resumed_run_has_its_overrides(setup, tmp_path):
    engine, resumed = (
        make_engine(setup, low_bits.Wide, low_bits.adamw(low_bits.by_module)) for _ in range(2)
    )
    run(engine, range(1), some_parts)  # The tensor with the override has no state yet.
    engine.save_checkpoint(tmp_path)
    resumed.start_phases()
    resumed.load_checkpoint(tmp_path)
    for each in (engine, resumed):
        run(each, range(1, 3))
    assert_identical(weights_of(resumed), weights_of(engine))


def test_an_optimizer_over_two_models_and_a_tensor_outside():
    def script(accelerator):
        one, other = runs.net(outputs=5), runs.net(1)
        scale = torch.nn.Parameter(torch.ones(3, device=accelerator.device))
        with low_bits.own_manager():
            optimizer = low_bits.bnb.optim.AdamW(
                [*one.parameters(), *other.parameters(), scale], 0.01, eps=1e-2
            )
        optimizer.mng.register_module_override(other.middle, "weight", {"lr": 0.05})
        optimizer.mng.override_config(one.first.weight, "lr", 0.002)
        optimizer.mng.register_parameters(optimizer.param_groups)
        one, other, optimizer = accelerator.prepare(one, other, optimizer)
        runs.train(accelerator, lambda x: other(one(x)) * scale.mean(), optimizer)
        return scale.detach() - 1

    runs.assert_as_ddp(script, "z2")


def language_model():
    """Its embedding and its MLP are large enough for 8 bits."""
    shape = {"hidden_size": 16, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **shape))


def trained(setup, folder, resume=None):
    with runs.fresh_process(), low_bits.own_manager(), small_buckets():
        model = models.seeded(language_model)
        start = runs.weights(model)
        options = {
            "optim": "adamw_bnb_8bit",
            "learning_rate": 0.02,
            "adam_epsilon": 1e-2,
            "weight_decay": 0.1,
        }
        config = {"zero_force_ds_cpu_optimizer": None}
        trainer = make_trainer(
            setup, folder, model, config=config, save_strategy="steps", save_steps=1, **options
        )
        trainer.train(resume and str(folder / setup / resume))
        dist.barrier()
        if setup == runs.DDP:
            names = in_8_bits(model, trainer.optimizer)
        else:
            engine = dsdecouple.engine_of(model)
            with engine.gathered_optimizer_state():
                names = in_8_bits(model, engine.basic_optimizer)
        weights = runs.weights(trainer.model_wrapped)
        return names, {name: weight - start[name] for name, weight in weights.items()}


def test_the_trainer_keeps_embeddings_in_32_bits(tmp_path):
    expected = trained(runs.DDP, tmp_path)
    assert [name.split(".")[-2] for name in expected[0]] == ["gate_proj", "up_proj", "down_proj", "lm_head"]
    for setup, resume in [("z3", None), ("z3", "checkpoint-1"), ("z2-offload", None)]:
        assert_close(trained(setup, tmp_path, resume), expected, 1e-3)
