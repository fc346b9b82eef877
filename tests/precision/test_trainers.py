"""The Trainer's `bf16` and `fp16`, and Lightning's `"bf16-mixed"` and `"16-mixed"`, against DDP."""

import copy

import deepspeed
import peft
import pytest
import torch
import trl
from datasets import Dataset
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, Trainer

import dsdecouple
from tests.accelerate_opt_in import runs, test_trl, tiny
from tests.accelerate_opt_in.test_trainer import language_model, make_trainer
from tests.harness import models
from tests.harness.parity import assert_close
from tests.harness.setups import STAGES, config_for, device, tolerance_of
from tests.lightning_opt_in import modules, running
from tests.precision import scripts
from tests.precision.scripts import BF16, FP16, Everything, Rotary, as_initialized, changes

pytestmark = runs.on_two_ranks

AUTO = {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto", "loss_scale": 128}}


def labels_of(x):
    """Near 1000, where bf16 has steps of 4."""
    return 1001 + x.sum(1, keepdim=True).sin()


class Regressor(Rotary):
    def forward(self, x, labels):
        assert x.dtype == labels.dtype == torch.float32
        predicted = 1000 + super().forward(x).float()
        return {"loss": (predicted - labels).square().mean(), "logits": predicted - 1000}


def regression(setup, folder, switch, config):
    x = torch.cat([models.global_batch(number) for number in range(6)])
    rows = [{"x": each, "labels": label} for each, label in zip(x, labels_of(x), strict=True)]
    with runs.fresh_process():
        module = as_initialized(Regressor)
        start = runs.weights(module)
        trainer = make_trainer(setup, folder, module, config=config, max_grad_norm=0, **{switch: True})
        trainer.train_dataset = rows
        trainer.train()
        predicted = trainer.predict(rows[:4])
        assert torch.equal(torch.tensor(predicted.label_ids), labels_of(x)[:4])
        return changes(trainer.model_wrapped, start), torch.tensor(predicted.predictions)


@pytest.mark.parametrize("setup", [*BF16, "z1-fp16", "z3-fp16"])
def test_float_labels_under_the_trainer(setup, tmp_path):
    switch = scripts.switch_of(setup)
    actual = regression(setup[:2], tmp_path, switch, AUTO if setup != "z2-bf16" else {})
    assert_close(actual, regression(runs.DDP, tmp_path, switch, None), tolerance_of(setup))


@pytest.mark.parametrize(
    ("stage", "config"), [("z0", {}), ("z2", AUTO), ("z3", {"bf16": {"enabled": False}})]
)
def test_the_trainers_bf16_with_torch_autocast(stage, config, tmp_path):
    actual = regression(f"{stage}-autocast", tmp_path, "bf16", config)
    assert_close(actual, regression(runs.DDP, tmp_path, "bf16", None), 1e-4)


@pytest.mark.parametrize("setup", ["z2", "z3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_on_a_pretrained_model_that_keeps_its_dtype(setup, dtype, tmp_path):
    running.on_rank_0(as_initialized(language_model).save_pretrained, tmp_path / "base")
    base = runs.weights(AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=dtype))

    def run(each):
        def load(_model, args, **options):  # After the arguments, so that ZeRO-3 partitions as it loads.
            model = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=dtype)
            assert hasattr(model.lm_head.weight, "ds_id") == (each == "z3")
            assert_close(runs.weights(model), base, 0)
            torch.manual_seed(0)
            lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
            return Trainer(peft.get_peft_model(model, lora), args, **options)

        with runs.fresh_process():
            config = AUTO if dtype == torch.float32 else None  # Either way, the config's dtype is the other.
            trainer = make_trainer(each, tmp_path, None, kind=load, config=config, bf16=True)
            start = runs.weights(trainer.model)
            trainer.train()
            assert {p.dtype for p in trainer.model.parameters() if not p.requires_grad} == {dtype}
            return changes(trainer.model_wrapped, start)

    assert_close(run(setup), run(runs.DDP), 4e-2)


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_a_saved_model_loads_in_the_scripts_dtype(setup, tmp_path):
    with runs.fresh_process():
        model = as_initialized(language_model)
        frozen = model.model.layers[0].mlp.up_proj.weight.requires_grad_(False).clone()
        trainer = make_trainer(setup, tmp_path, model, bf16=True)
        trainer.train()
        trainer.save_model(tmp_path / "saved")
        trainer.accelerator.wait_for_everyone()
        head = model.lm_head.weight.detach().cpu().clone()
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.equal(saved.model.layers[0].mlp.up_proj.weight, frozen)
    assert torch.equal(saved.lm_head.weight, head)


def test_deepspeed_initialize_casts_a_model_that_was_loaded_for_accelerate(tmp_path):
    running.on_rank_0(language_model().save_pretrained, tmp_path)
    with runs.fresh_process():
        accelerator = scripts.accelerator_for("z3", "bf16", zero_init=True)
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
        assert model.dtype == torch.float32
        engine, *_ = deepspeed.initialize(model=model, config=config_for("z3-bf16"))
        assert engine(torch.tensor([[1, 2]], device=accelerator.device)).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_the_reference_model_of_dpo_starts_as_the_policy(setup, tmp_path):
    running.on_rank_0(test_trl.save_model, tmp_path / "model")
    with runs.fresh_process():
        trainer = trl.DPOTrainer(
            str(tmp_path / "model"),
            args=test_trl.arguments_for(trl.DPOConfig, setup, tmp_path, bf16=True, max_steps=1),
            train_dataset=Dataset.from_dict(test_trl.JOBS["DPO"][0]),
            processing_class=tiny.tokenizer(),
        )
        trainer.train()
        assert {param.dtype for param in trainer.ref_model.parameters()} == {torch.float32}
        assert trainer.state.log_history[0]["rewards/chosen"] == 0


class Student(LightningModule):
    """It has float labels, and a teacher that it averages in its step."""

    def __init__(self, make_model=Everything):
        super().__init__()
        self.net, self.rotary = make_model(), Rotary()
        self.teacher = copy.deepcopy(self.rotary).requires_grad_(False)
        self.dtypes = []

    def training_step(self, batch, _index):
        x, labels = batch
        with torch.no_grad():
            torch._foreach_lerp_(list(self.teacher.parameters()), list(self.rotary.parameters()), 0.001)
        outputs = self.net(x), self.rotary(x), self.rotary.norm(x.repeat(1, 2)[:, :7])
        self.dtypes.append([each.dtype for each in (x, labels, *outputs)])
        return (1000 + outputs[0].float() + outputs[1] - labels).square().mean()

    def predict_step(self, batch, _index):
        return self.rotary(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.03)


class TwoOptimizers(Student):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():  # The second forward has to see the first update.
            self.zero_grad()
            self.manual_backward(super().training_step(batch, index))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.03) for part in (self.net, self.rotary)]


class Sharded(Student):
    def configure_model(self):
        self.rotary.frequencies = Rotary().frequencies


def on_our_device(plugin):
    """DDP's plugin takes any device but a CPU for CUDA."""
    if hasattr(plugin, "device"):
        plugin.device = device().type


def fitted(make_module, setup, precision, **options):
    dsdecouple.enable("lightning")
    module = as_initialized(make_module)
    start, batches = runs.weights(module), [running.rows(number).cpu() for number in range(4)]
    loader = DataLoader([(x, labels_of(x)) for x in batches], batch_size=None)
    trainer = running.trainer_for(setup, precision=precision, **options)
    on_our_device(trainer.precision_plugin)
    trainer.fit(module, loader)
    state = running.master_state_of(module)
    moved = {name: state[name] - start[name] for name in start}
    teacher = {name: moved.pop(name) for name in start if name.startswith("teacher")}
    [predicted, *_] = trainer.predict(module, loader)
    return moved, teacher["teacher.last.bias"], module.dtypes, predicted.dtype, predicted


@pytest.mark.parametrize(
    ("setup", "make_module"),
    [
        *((setup, Student) for setup in ("z1-bf16", "z2-bf16", "z3-bf16")),
        *(("z2-bf16", TwoOptimizers), ("z3-bf16", TwoOptimizers), ("z3-bf16", Sharded)),
    ],
)
def test_lightnings_trainer(setup, make_module):
    expected = fitted(make_module, "ddp", "bf16-mixed")
    assert_close(fitted(make_module, setup[:2], "bf16-mixed"), expected, 4e-2)


@pytest.mark.simulated
@pytest.mark.parametrize("setup", ["z2-fp16", "z3-bf16"])
def test_lightnings_trainer_on_a_device(setup):
    precision = "16-mixed" if "fp16" in setup else "bf16-mixed"
    actual = fitted(lambda: Student(Rotary), setup, precision)
    expected = fitted(lambda: Student(Rotary), "ddp", "32-true")
    assert_close((actual[0], actual[4]), (expected[0], expected[4]), 4e-2)
    half = torch.float16 if "fp16" in setup else torch.bfloat16
    assert actual[2][0] == [torch.float32, torch.float32, half, half, torch.float32]


@pytest.mark.parametrize(
    ("setup", "config"), [("z0-autocast", {}), ("z3-autocast", {}), ("z2", {"bf16": {"enabled": False}})]
)
def test_lightning_with_torch_autocast(setup, config):
    actual = fitted(TwoOptimizers, setup, "bf16-mixed", config=config)
    assert_close(actual, fitted(TwoOptimizers, "ddp", "bf16-mixed"), 1e-4)


def test_a_fit_in_fp32_after_one_in_mixed_precision():
    dsdecouple.enable("lightning")
    module = modules.Regression()
    for precision in ("bf16-mixed", "32-true"):
        running.trainer_for("z2", precision=precision).fit(module, running.loader())
    assert {(type(param), param.dtype) for param in module.parameters()} == {(nn.Parameter, torch.float32)}


def test_lightning_refuses_a_config_of_another_dtype():
    with pytest.raises(ValueError, match=r"'bf16-mixed' does not fit.*torch\.float16"):
        fitted(Student, "z2-fp16", "bf16-mixed")


def test_bf16_true_casts_everything():
    class Cast(Student):
        def training_step(self, batch, _index):
            assert {each.dtype for each in (*batch, *self.parameters())} == {torch.bfloat16}
            assert not torch.is_autocast_enabled(device().type)
            return self.rotary(batch[0]).square().mean()

    assert fitted(Cast, "z2", "bf16-true")[3] == torch.bfloat16


@pytest.mark.parametrize("setup", [*BF16, *FP16[2:], *(f"{stage}-autocast" for stage in STAGES[1::2])])
def test_fabric(setup):
    def run(each):
        dsdecouple.enable("lightning")
        precision = (
            "32-true"
            if each == "ddp" and "fp16" in setup
            else "16-mixed"
            if "fp16" in setup
            else "bf16-mixed"
        )
        fabric = running.fabric_for(each.replace("-bf16", ""), precision=precision)
        on_our_device(fabric.strategy.precision)
        with fabric.init_module():
            torch.manual_seed(0)
            module, teacher = scripts.convolutional(), Rotary()
        start = runs.weights(module)
        assert torch.equal(teacher.frequencies.cpu(), Rotary().frequencies)
        model, optimizer = fabric.setup(module, torch.optim.SGD(module.parameters(), 0.5))
        for number in range(4):
            pictures, labels = scripts.images(number)
            logits = model(pictures)
            with fabric.autocast():
                assert logits.dtype == torch.float32
                assert (logits @ logits.T).itemsize == (4 if precision == "32-true" else 2)
            fabric.backward(nn.functional.cross_entropy(logits, labels))
            optimizer.step()
            optimizer.zero_grad()
        return changes(model._forward_module, start), module[1].running_mean

    assert_close(run(setup), run("ddp"), 1e-4 if "autocast" in setup else tolerance_of(setup))
