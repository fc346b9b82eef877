"""The Trainer's checkpoints, and validate, test and predict around fit."""

import json

import pytest
import torch
from lightning.pytorch.utilities import deepspeed as utilities

import dsdecouple
from dsdecouple import DecoupleError
from dsdecouple.integrations.lightning import fp32_state_dict
from tests.harness import models
from tests.harness.parity import assert_close, assert_identical, stock
from tests.harness.setups import STAGES
from tests.lightning_opt_in.modules import Gan, Regression, error_of
from tests.lightning_opt_in.running import assert_same_changes, loader, on_rank_0, state_of, trainer_for

pytestmark = pytest.mark.ranks(2)


def fitted(make_module, setup, seed=0, checkpoint=None, **options):
    module, trainer = models.seeded(make_module, seed), trainer_for(setup, **options)
    trainer.fit(module, loader(2), ckpt_path=checkpoint)
    return trainer, module


def saved(make_module, setup, folder):
    dsdecouple.enable("lightning")
    trainer, module = fitted(make_module, setup)
    trainer.save_checkpoint(folder)
    return state_of(module)


def in_order(state):
    return dict(sorted(state.items()))


class Saving(Gan):
    folder = None

    def on_train_epoch_end(self):
        if self.folder and self.current_epoch == 0:
            self.at_save = state_of(self)
            with self.toggled_optimizer(self.optimizers()[0]):  # DeepSpeed leaves out what is frozen.
                self.trainer.save_checkpoint(self.folder)


@pytest.mark.parametrize("setup", [*STAGES[:3], "z3-persistent", "z0-bf16", "z1-bf16-accum32"])
def test_several_engines_resume_to_the_bits_of_an_unbroken_run(setup, tmp_path):
    dsdecouple.enable("lightning")
    unbroken = models.seeded(Saving)
    unbroken.folder = tmp_path
    trainer_for(setup, max_epochs=2).fit(unbroken, loader(2))
    trainer, resumed = fitted(Saving, setup, seed=1, checkpoint=tmp_path, max_epochs=2)
    assert_identical(state_of(resumed), state_of(unbroken))
    assert trainer.global_step == 8

    whole = fp32_state_dict(tmp_path)
    assert {value.dtype for value in whole.values()} == {torch.float32, torch.int64}
    Gan().load_state_dict(whole)
    if "bf16" in setup:  # They are the master weights, of which the module's are a rounding.
        assert not torch.equal(whole["gain"], whole["gain"].bfloat16().float())
        whole = {name: value.bfloat16() for name, value in whole.items()}
    assert_identical({name: whole[name].float() for name in unbroken.at_save}, unbroken.at_save)


class PartlyOwned(Regression):
    def __init__(self):
        super().__init__()
        self.unowned = torch.nn.Linear(5, 5)

    def training_step(self, x, _index):
        return error_of(self.net, self.unowned(x))


@pytest.mark.parametrize("setup", ["z0", "z3-persistent"])
def test_one_optimizer_resumes_from_the_files_that_stock_writes(setup, tmp_path):
    at_save = saved(PartlyOwned, setup, tmp_path / "ours")
    _, unbroken = fitted(PartlyOwned, setup, max_epochs=2)
    _, resumed = fitted(PartlyOwned, setup, seed=1, checkpoint=tmp_path / "ours", max_epochs=2)
    assert_identical(state_of(resumed), state_of(unbroken))
    assert_identical(in_order(fp32_state_dict(tmp_path / "ours")), in_order(at_save))

    with stock():
        trainer, _ = fitted(PartlyOwned, setup, checkpoint=tmp_path / "ours", max_epochs=2)
        trainer.save_checkpoint(tmp_path / "stock")
    assert trainer.global_step == 4
    ours, stocks = (
        {path.relative_to(tmp_path / name) for path in (tmp_path / name).rglob("*")}
        for name in ("ours", "stock")
    )
    assert ours == stocks


def test_an_incomplete_checkpoint_is_refused_by_name_before_anything_is_loaded(tmp_path):
    saved(Gan, "z2", tmp_path)
    manifest = tmp_path / "dsdecouple.json"
    content = json.loads(manifest.read_text())
    shard = "dsdecouple-models/0/optimizer-1/checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt"

    def assert_refused(message):
        module = models.seeded(Gan, 1)
        before = state_of(module)
        with pytest.raises(DecoupleError, match=message):
            trainer_for("z2", max_epochs=2).fit(module, loader(2), ckpt_path=tmp_path)
        assert_identical(state_of(module), before)

    on_rank_0((tmp_path / shard).write_bytes, b"cut")
    assert_refused(f"{shard} has 3 bytes")
    on_rank_0((tmp_path / shard).unlink)
    with pytest.raises(DecoupleError, match=f"{shard} is missing"):
        fp32_state_dict(tmp_path)
    on_rank_0(manifest.write_text, json.dumps(content | {"version": 2}))
    with pytest.raises(DecoupleError, match=r"version 2.*Upgrade"):
        fp32_state_dict(tmp_path)
    on_rank_0(manifest.unlink)
    assert_refused(r"dsdecouple\.json, which is written last, is missing")


def test_a_missing_partition_of_a_single_optimizer_is_refused_too(tmp_path):
    saved(Regression, "z1", tmp_path)
    on_rank_0((tmp_path / "checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink)
    with pytest.raises(DecoupleError, match=r"zero_pp_rank_1_mp_rank_00_optim_states\.pt is missing"):
        fitted(Regression, "z1", checkpoint=tmp_path, max_epochs=2)


def test_a_checkpoint_of_another_arrangement_is_refused(tmp_path):
    class Swapped(Gan):
        generator_side, critic_side = Gan.critic_side, Gan.generator_side

    saved(Gan, "z1", tmp_path)
    with pytest.raises(DecoupleError, match=r"for ZeRO-1, not ZeRO-2; optimizer 0 trains gain in only one"):
        fitted(Swapped, "z2", checkpoint=tmp_path, max_epochs=2)


def test_parameters_in_another_order_are_refused(tmp_path):
    class Reversed(Gan):
        def critic_side(self):
            return super().critic_side()[::-1]

    saved(Gan, "z1", tmp_path)
    with pytest.raises(DecoupleError, match="optimizer 1 has its parameters in another order"):
        fitted(Reversed, "z1", checkpoint=tmp_path, max_epochs=2)


def test_version_1_of_the_layout(tmp_path):
    """Stored checkpoints have these names and keys. To change them, add a version and keep this reader."""
    saved(Gan, "z0", tmp_path)
    content = json.loads((tmp_path / "dsdecouple.json").read_text())
    assert list(content) == ["format", "version", "world_size", "models", "files"]
    assert (content["format"], content["version"], content["world_size"]) == ("dsdecouple-lightning", 1, 2)
    assert list(content["files"]) == [
        "state.pt",
        "dsdecouple-models/0/optimizer-0/checkpoint/mp_rank_00_model_states.pt",
        "dsdecouple-models/0/optimizer-1/checkpoint/mp_rank_00_model_states.pt",
        "dsdecouple-models/0/rest.pt",
    ]
    model = content["models"]["state_dict"]
    assert list(model) == ["rest", "aliases", "engines"]
    assert model["aliases"]["net.tied.weight"] == "net.middle.weight"
    assert list(model["engines"][0]) == ["folder", "zero_stage", "parameters", "groups", "master_groups"]


def test_lightnings_converter_writes_a_file_that_loads(tmp_path):
    at_save = saved(Gan, "z3", tmp_path / "folder")
    on_rank_0(utilities.convert_zero_checkpoint_to_fp32_state_dict, tmp_path / "folder", tmp_path / "one.pt")
    assert_identical(state_of(Gan.load_from_checkpoint(tmp_path / "one.pt")), at_save)


def test_training_goes_on_from_a_file_of_whole_weights(tmp_path):
    dsdecouple.enable("lightning")
    start = saved(Gan, "ddp", tmp_path / "one.pt")

    class Memoryless(Gan):  # The file's moments are not restored.
        def on_train_start(self):
            for optimizer in self.trainer.optimizers:
                optimizer.state.clear()
                optimizer.param_groups[0]["lr"] = 0.02

    options = {"seed": 1, "checkpoint": tmp_path / "one.pt", "max_epochs": 2}
    _, expected = fitted(Memoryless, "ddp", **options)
    _, actual = fitted(Memoryless, "z3", strategy_options={"load_full_weights": True}, **options)
    assert_same_changes(state_of(actual), state_of(expected), start)


def evaluations(trainer, module, **options):
    return [
        trainer.validate(module, loader(1), verbose=False, **options),
        trainer.test(module, loader(1), verbose=False, **options),
        trainer.predict(module, loader(1), **options),
    ]


@pytest.mark.parametrize(("make_module", "setup"), [(Gan, "z2"), (Gan, "z3"), (Regression, "z3")])
def test_evaluation_before_and_after_fit_and_a_second_fit(make_module, setup, tmp_path):
    def run(setup):
        module, trainer = models.seeded(make_module), trainer_for(setup, num_sanity_val_steps=1)
        module.net.register_forward_hook(lambda _net, _inputs, output: output + 0.25)
        results = [evaluations(trainer, module)]
        trainer.fit(module, loader(2), loader(1))
        results.append(evaluations(trainer, module))
        trainer.save_checkpoint(tmp_path / setup)
        trainer = trainer_for(setup)
        trainer.fit(module, loader(2))
        state = state_of(module)
        results.append(trainer.validate(module, loader(1), verbose=False, ckpt_path=tmp_path / setup))
        assert_close(results[-1], results[-2][0], 1e-6)
        return results, state

    dsdecouple.enable("lightning")
    (expected_results, expected), (results, actual) = run("ddp"), run(setup)
    assert_close(results, expected_results, 1e-5)
    assert_same_changes(actual, expected, state_of(models.seeded(make_module)))


@pytest.mark.parametrize("make_module", [Regression, Gan])
@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_a_new_trainer_tests_what_another_has_fitted(make_module, setup):
    def run(setup):
        module = models.seeded(make_module)
        trainer_for(setup).fit(module, loader(2))
        return trainer_for(setup).test(module, loader(1), verbose=False), state_of(module)

    dsdecouple.enable("lightning")
    assert_close(run(setup), run("ddp"), 1e-5)


def test_evaluation_loads_a_checkpoint_of_another_stage(tmp_path):
    at_save = saved(Gan, "z1", tmp_path)
    module = models.seeded(Gan, 1)
    trainer_for("z3").validate(module, loader(1), verbose=False, ckpt_path=tmp_path)
    assert_identical(state_of(module), at_save)
    with pytest.raises(DecoupleError, match="the model lacks gain"):
        trainer_for("z0").validate(Regression(), loader(1), ckpt_path=tmp_path)


@pytest.mark.parametrize("make_module", [Regression, Gan])
def test_an_edit_of_a_persistent_weight_after_fit_reaches_a_new_trainer(make_module, tmp_path):
    def run(setup):
        trainer, module = fitted(make_module, setup)
        trainer.save_checkpoint(tmp_path / setup)  # With the module on the host, where fit() leaves it.
        trainer_for(setup).fit(module, loader(1))
        module.net.last.bias.data.add_(1)
        return [
            trainer_for(setup).test(module, loader(1), checkpoint, verbose=False)
            for checkpoint in (None, tmp_path / setup)
        ]

    dsdecouple.enable("lightning")
    assert_close(run("z3-persistent"), run("ddp"), 1e-5)
