"""A save of split weights has all their parts, or is refused before it writes."""

import multiprocessing
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from deepspeed.checkpoint import ds_to_universal

from dsdecouple import UnsupportedError
from tests.accelerate_opt_in import runs
from tests.harness import models
from tests.harness.parity import assert_identical, weights_of
from tests.lightning_opt_in import running
from tests.parallel import kinds
from tests.parallel.test_engine import cases, train
from tests.parallel.test_frameworks import accelerator_for

NODE_LOCAL = {"checkpoint": {"use_node_local_storage": True}}


def trained(name, setup, **options):
    engine = kinds.named(name).engine(setup, models.adamw, **options)
    train(kinds.named(name), engine, [0])
    return engine


def machines_of(ranks):
    return mock.patch.dict(os.environ, LOCAL_RANK=str(dist.get_rank() % ranks))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("name", "setup"), [("AutoTP", "z0"), ("AutoTP", "z2"), ("AutoEP", "z3")])
def test_a_resume_from_each_machines_own_disk(name, setup, tmp_path):
    folder = tmp_path / f"disk-{dist.get_rank() // 2}"
    with kinds.own_groups(), machines_of(2):
        engine, fresh = (trained(name, setup, seed=seed, **NODE_LOCAL) for seed in range(2))
        engine.save_checkpoint(folder)
        fresh.load_checkpoint(folder)
        assert_identical(weights_of(fresh), weights_of(engine))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("name", "ranks"), [("AutoEP", 2), ("AutoTP", 1)])
def test_disks_that_would_lack_a_part(name, ranks, tmp_path):
    with kinds.own_groups(), machines_of(ranks), pytest.raises(UnsupportedError, match="experts or slices"):
        trained(name, "z2", **NODE_LOCAL).save_checkpoint(tmp_path / f"disk-{dist.get_rank() // ranks}")
    assert not list(tmp_path.glob("*/global_step*"))


@pytest.mark.ranks(2)
@cases(["z2"], ["AutoEP", "AutoTP"])
def test_save_16bit_model(name, setup, tmp_path):
    with kinds.own_groups(), pytest.raises(UnsupportedError, match="only one rank's part of model"):
        trained(name, setup).save_16bit_model(tmp_path)


@pytest.mark.ranks(2)
@cases(["z2", "z3"], ["AutoTP"])
def test_save_pretrained(name, setup, tmp_path):
    with runs.fresh_process(), kinds.own_groups():
        accelerator, module = accelerator_for(name, setup), models.seeded(kinds.AutoTP().model)
        accelerator.deepspeed_plugin.deepspeed_config["zero_optimization"].update(
            stage3_gather_16bit_weights_on_model_save=True
        )
        module.register_buffer("mean", torch.ones(2))
        expected = runs.weights(module)
        model, _ = accelerator.prepare(module, models.sgd(module))
        with pytest.raises(UnsupportedError, match=r"save_pretrained\(\) would save only one rank's part"):
            module.save_pretrained(tmp_path)
        whole = accelerator.get_state_dict(model)
        if accelerator.is_main_process:
            assert whole.pop("mean").tolist() == [1, 1]
            with pytest.raises(UnsupportedError, match="only one rank's part"):
                module.save_pretrained(tmp_path, state_dict=module.state_dict())
        module.save_pretrained(tmp_path, is_main_process=accelerator.is_main_process, state_dict=whole)
        dist.barrier()
    assert_identical(runs.weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


def convert(folder):
    command = ["", "--input_folder", f"{folder}/saved", "--output_folder", f"{folder}/universal"]
    options = ["--num_extract_workers", "1", "--num_merge_workers", "1", "--no_strict"]
    with (
        mock.patch.object(sys, "argv", command + options),
        mock.patch.dict(multiprocessing.current_process()._config, daemon=False),  # It may start workers.
    ):
        ds_to_universal.main(ds_to_universal.parse_arguments())


@pytest.mark.ranks(2)
@cases(["z2", "z3"], ["AutoTP"])
@pytest.mark.parametrize("excludes", [False, True])
def test_a_universal_checkpoint_with_frozen_weights(excludes, name, setup, tmp_path):
    def freeze(model):
        model.model.layers[0].self_attn.q_proj.requires_grad_(False)

    with kinds.own_groups():
        engine = trained(name, setup, prepare=freeze)
        engine.save_checkpoint(tmp_path, "saved", exclude_frozen_parameters=excludes)
        running.on_rank_0(convert, tmp_path)
        fresh = kinds.AutoTP().engine(
            setup, models.adamw, prepare=freeze, checkpoint={"load_universal": True}
        )
        fresh.start_phases()
        if excludes:
            fresh.load_checkpoint(tmp_path, "universal")
            assert_identical(weights_of(fresh), weights_of(engine))
        else:
            with pytest.raises(UnsupportedError, match=r"cannot restore .*q_proj"):
                fresh.load_checkpoint(tmp_path, "universal")
