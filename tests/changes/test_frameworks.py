"""Changes of what is trained under the frameworks, against their own run in one process."""

import peft
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BackboneFinetuning, BaseFinetuning
from torch import nn
from transformers import TrainerCallback

import dsdecouple
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.test_trainer import language_model, make_trainer, texts
from tests.changes import loops
from tests.harness import models
from tests.harness.parity import assert_close, assert_identical
from tests.harness.setups import BASIC, STAGES, device, tolerance_of
from tests.lightning_opt_in import modules, running
from tests.precision import scripts

pytestmark = pytest.mark.ranks(2)


class Plain:
    """An accelerator for one process."""

    backward = staticmethod(torch.Tensor.backward)
    clip_grad_norm_ = staticmethod(nn.utils.clip_grad_norm_)

    def prepare(self, *items):
        return [item.to(device()) if isinstance(item, nn.Module) else item for item in items]

    def unwrap_model(self, model):
        return model


def rows(accelerator, number):
    return models.global_batch(number).to(device()) if isinstance(accelerator, Plain) else runs.rows(number)


def train(accelerator, model, optimizers, numbers):
    for number in numbers:
        accelerator.backward(runs.loss_of(model, rows(accelerator, number)))
        accelerator.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def assert_as_one_process(script, setup):
    """The script returns its models' weights before and after."""

    def changes(accelerator):
        return [
            {name: after[name] - before[name] for name in before} for before, after in script(accelerator)
        ]

    with runs.fresh_process():
        is_mixed = "bf16" in setup
        actual = changes(scripts.accelerator_for(setup, "bf16") if is_mixed else runs.make_accelerator(setup))
    assert_close(actual, changes(Plain()), tolerance_of(setup))


@pytest.mark.parametrize("setup", BASIC)
@pytest.mark.parametrize("whose", ["prepared", "own"])
def test_accelerate(whose, setup):
    def script(accelerator):
        module = scripts.as_initialized(loops.Staged)
        start = runs.weights(module)
        groups = [{"params": []}, {"params": list(module.first.parameters())}]
        rest = [*module.middle.parameters(), *module.last.parameters()]
        module.tied.bias.requires_grad_(False)
        own = modules.sgd([*groups, {"params": rest}])
        model, optimizer = accelerator.prepare(module, own)
        train(accelerator, model, [optimizer], range(2))
        module.first.requires_grad_(True)
        train(accelerator, model, [optimizer], range(2, 4))
        group = {"params": module.frozen.requires_grad_(True).parameters(), "lr": 0.3}
        (own if whose == "own" else optimizer).add_param_group(group)
        train(accelerator, model, [optimizer], range(4, 6))
        optimizer.param_groups[3]["lr"] = 0.1
        train(accelerator, model, [optimizer], range(6, 8))
        return [(start, runs.weights(model))]

    assert_as_one_process(script, setup)


@pytest.mark.parametrize("setup", BASIC)
def test_an_unfrozen_weight_loses_no_bit(setup):
    with runs.fresh_process():
        accelerator = scripts.accelerator_for(setup, "bf16")
        module = scripts.as_initialized(loops.Staged)
        start = runs.weights(module)
        model, optimizer = accelerator.prepare(module, torch.optim.SGD(module.parameters(), lr=0.0))
        for is_frozen in (True, False):
            module.first.requires_grad_(not is_frozen)
            train(accelerator, model, [optimizer], range(2))
            assert module.first.weight.dtype == (torch.float32 if is_frozen else torch.bfloat16)
        assert_identical(runs.weights(model), start)


@pytest.mark.parametrize("setup", [*STAGES, "z2-bf16", "z3-bf16"])
def test_two_optimizers_of_one_model(setup):
    def script(accelerator):
        module = models.seeded(loops.Staged)
        start = runs.weights(module)
        first = modules.sgd([*module.first.parameters(), *module.last.parameters()])
        second = modules.sgd([*module.middle.parameters(), module.tied.bias])
        model, *optimizers = accelerator.prepare(module, first, second)
        train(accelerator, model, optimizers, range(2))
        module.first.requires_grad_(True)
        optimizers[1].add_param_group({"params": module.frozen.requires_grad_(True).parameters()})
        train(accelerator, model, optimizers, range(2, 4))
        module.last, base = models.seeded(lambda: nn.Sequential(nn.Linear(7, 7))).to(device()), module.last
        module.last.append(base)
        optimizers[1].add_param_group({"params": module.last[0].parameters()})
        train(accelerator, model, optimizers, range(4, 6))
        module.last = base
        train(accelerator, model, optimizers, range(6, 7))
        return [(start, running.master_state_of(module))]

    assert_as_one_process(script, setup)


@pytest.mark.parametrize("setup", STAGES)
def test_one_optimizer_of_two_models(setup):
    def script(accelerator):
        nets = [runs.net(outputs=5), runs.net(1)]
        starts = list(map(runs.weights, nets))
        *prepared, optimizer = accelerator.prepare(*nets, loops.trained_only(nn.ModuleList(nets)))
        train(accelerator, nn.Sequential(*prepared), [optimizer], range(2))
        params = [param for net in nets for param in net.frozen.requires_grad_(True).parameters()]
        optimizer.add_param_group({"params": params, "lr": 0.2})
        train(accelerator, nn.Sequential(*prepared), [optimizer], range(2, 4))
        optimizer.param_groups[-1]["lr"] = 0.1
        train(accelerator, nn.Sequential(*prepared), [optimizer], range(4, 6))
        return list(zip(starts, map(runs.weights, prepared), strict=True))

    assert_as_one_process(script, setup)


def lora(*targets):
    return peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False)


def tokens(number):
    return torch.randint(19, (4, 6), generator=torch.Generator().manual_seed(number)).to(device())


@pytest.mark.parametrize("setup", [*STAGES, "z2-bf16", "z3-bf16"])
@pytest.mark.parametrize("targets", [("q_proj",), ("q_proj", "up_proj")])
def test_pefts_add_adapter_and_set_adapter(targets, setup):
    def script(accelerator):
        def steps(numbers):
            for number in numbers:
                ids = (
                    tokens(number)
                    if isinstance(accelerator, Plain)
                    else tokens(number).chunk(2)[dist.get_rank()]
                )
                accelerator.backward(model(input_ids=ids, labels=ids).loss)
                optimizer.step()
                optimizer.zero_grad()

        module = models.seeded(lambda: peft.get_peft_model(language_model(), lora("q_proj", "v_proj")))
        model, optimizer = accelerator.prepare(module, loops.trained_only(module, lr=2.0, momentum=0.8))
        steps(range(2))
        # Rank 0's values count.
        torch.manual_seed(0 if isinstance(accelerator, Plain) else dist.get_rank())
        module.add_adapter("second", lora(*targets))
        module.set_adapter("second")
        optimizer.add_param_group(
            {"params": [p for name, p in module.named_parameters() if "second" in name]}
        )
        start = runs.weights(model)
        steps(range(2, 4))
        module.set_adapter("default")
        steps(range(4, 6))
        return [(start, runs.weights(model))]

    assert_as_one_process(script, setup)


@pytest.mark.parametrize("setup", ["z2", "z3"])
@pytest.mark.parametrize("call", ["engine", "generate", "state_dict"])
def test_an_adapter_that_no_optimizer_gets(call, setup):
    def script(accelerator):
        module = models.seeded(lambda: peft.get_peft_model(language_model(), lora("q_proj")))
        model, _ = accelerator.prepare(module, loops.trained_only(module))
        torch.manual_seed(0)
        module.add_adapter("second", lora("q_proj", "up_proj", "lm_head"))
        module.set_adapter("second")
        if call == "state_dict":
            return {name: value.clone() for name, value in module.state_dict().items()}
        with torch.no_grad():
            if call == "engine":
                return model(input_ids=tokens(0)).logits
            options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True}
            return module.generate(tokens(0), return_dict_in_generate=True, **options).logits

    with runs.fresh_process():
        actual = script(runs.make_accelerator(setup))
    assert_close(actual, script(Plain()), 1e-5)


def test_keep_gathered_after_merge_and_unload():
    with runs.fresh_process():
        module = models.seeded(lambda: peft.get_peft_model(language_model(), lora("q_proj")))
        model, _ = runs.make_accelerator("z3").prepare(module, loops.trained_only(module))
        with torch.no_grad():
            expected = model(input_ids=tokens(0)).logits
            module.merge_and_unload()
            with model.keep_gathered():
                assert_close(model(input_ids=tokens(0)).logits, expected, 1e-5)


class Unfreezing(TrainerCallback):
    def on_step_begin(self, args, state, control, model, optimizer, **_):
        if state.global_step == 1:
            optimizer.add_param_group({"params": model.model.layers.requires_grad_(True).parameters()})


def fit_the_trainer(setup, folder, is_oracle):
    with runs.fresh_process("engine" if is_oracle else "accelerate"):
        model = models.seeded(language_model)
        start = runs.weights(model)
        model.model.layers.requires_grad_(False)
        constant = torch.optim.lr_scheduler.StepLR
        optimizer = loops.trained_only(model)
        given = {"callbacks": [Unfreezing()], "optimizers": (optimizer, constant(optimizer, 2, 0.5))}
        trainer = make_trainer(setup, folder, model, options=lambda _: given, max_steps=4)
        trainer.train_dataset = texts()[:1] * 200  # The same on each rank, so DDP need not reduce.
        trainer.train()
        return scripts.changes(trainer.model_wrapped, start)


@pytest.mark.parametrize("setup", STAGES)
def test_a_callback_of_the_trainer(setup, tmp_path):
    assert_close(fit_the_trainer(setup, tmp_path, False), fit_the_trainer(runs.DDP, tmp_path, True), 1e-4)


class Transfer(modules.Regression):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 5))

    def training_step(self, x, _index):
        return (self.net(self.backbone(x)) - x.sum(1, keepdim=True).sin()).square().mean()

    def configure_optimizers(self):
        return modules.sgd([param for param in self.parameters() if param.requires_grad])


class WithTwo(Transfer):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, x, index):
        self.manual_backward(super().training_step(x, index))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [modules.sgd(each.parameters()) for each in (self.net.first, self.net.last)]


class Gradually(BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.backbone)

    def finetune_function(self, pl_module, epoch, optimizer):
        layers = [pl_module.backbone[2], pl_module.backbone[0]][:epoch]
        self.make_trainable(layers)  # Which a resume does not do.
        if 1 <= epoch <= 2 and optimizer is pl_module.trainer.optimizers[-1]:
            self.unfreeze_and_add_param_group(layers[-1], optimizer, initial_denom_lr=2)


def backbone():
    return BackboneFinetuning(1, backbone_initial_ratio_lr=0.5, lambda_func=lambda _: 1.2)


def fit(setup, make_module, callback, epochs, checkpoint=None):
    module = models.seeded(make_module, seed=int(bool(checkpoint)))
    trainer = running.trainer_for(setup, callbacks=[callback()], max_epochs=epochs)
    trainer.fit(module, running.loader(2), ckpt_path=checkpoint)
    return trainer, running.master_state_of(module)


@pytest.mark.parametrize("setup", [*STAGES, "z2-bf16", "z3-bf16"])
@pytest.mark.parametrize(
    ("make_module", "callback"), [(Transfer, backbone), (Transfer, Gradually), (WithTwo, Gradually)]
)
def test_lightnings_fine_tuning_callbacks(make_module, callback, setup):
    dsdecouple.enable("lightning")
    (_, actual), (_, expected) = (fit(each, make_module, callback, 4) for each in (setup, "averaging"))
    running.assert_same_changes(actual, expected, running.state_of(models.seeded(make_module)), setup)


@pytest.mark.parametrize("setup", [*STAGES, "z0-bf16", "z2-bf16"])
@pytest.mark.parametrize("make_module", [Transfer, WithTwo])
def test_lightning_resumes_between_two_unfreezings(make_module, setup, tmp_path):
    dsdecouple.enable("lightning")
    fit(setup, make_module, Gradually, 2)[0].save_checkpoint(tmp_path / "saved")
    _, resumed = fit(setup, make_module, Gradually, 4, tmp_path / "saved")
    assert_identical(resumed, fit(setup, make_module, Gradually, 4)[1])


@pytest.mark.parametrize("setup", [*STAGES, "z2-bf16"])
def test_fabric(setup, tmp_path):
    class AsAccelerator:
        def __init__(self):
            self.fabric = running.fabric_for(setup)
            self.backward, self.clip_grad_norm_ = self.fabric.backward, nn.utils.clip_grad_norm_
            self.prepare = self.fabric.setup

    def script(accelerator):
        module = models.seeded(loops.Staged)
        model, optimizer = accelerator.prepare(module, loops.trained_only(module))
        for number in range(4):
            if number == 2:
                optimizer.add_param_group({"params": module.first.requires_grad_(True).parameters()})
            x = (
                models.global_batch(number).to(device())
                if isinstance(accelerator, Plain)
                else running.rows(number)
            )
            accelerator.backward(runs.loss_of(model, x))
            accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        return running.master_state_of(module)

    dsdecouple.enable("lightning")
    start = running.state_of(models.seeded(loops.Staged))
    running.assert_same_changes(script(AsAccelerator()), script(Plain()), start, setup)
