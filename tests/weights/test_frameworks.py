"""Unedited scripts that touch weights, with the real tools, on ZeRO-3 and on DDP."""

import copy

import diffusers.training_utils
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from accelerate import DeepSpeedPlugin
from lightning.pytorch import Callback
from torch.optim.swa_utils import AveragedModel
from transformers import AutoModelForCausalLM, TrainerCallback, TrainingArguments

import dsdecouple
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.test_trainer import TOLERANCE, language_model, make_trainer, texts, with_lora
from tests.harness import models
from tests.harness.parity import assert_close
from tests.harness.setups import tolerance_of
from tests.lightning_opt_in import modules, running
from tests.weights.test_uses import MIXED, plain

pytestmark = pytest.mark.ranks(2)

CONFIG = {"zero": MIXED}


def loaded(accelerator, file):
    accelerator.wait_for_everyone()
    weights = safetensors.torch.load_file(file) if file.suffix == ".safetensors" else torch.load(file)
    return plain(dict(sorted(weights.items())))  # safetensors orders them by dtype.


def with_torch_save(accelerator, model, folder):
    if accelerator.is_main_process:
        torch.save(accelerator.unwrap_model(model).state_dict(), folder / "model.pt")
    return folder / "model.pt"


def with_get_state_dict(accelerator, model, folder):
    accelerator.save(accelerator.get_state_dict(model), folder / "model.pt")
    return folder / "model.pt"


def with_get_state_dict_on_main(accelerator, model, folder):
    if accelerator.is_main_process:
        torch.save(accelerator.get_state_dict(accelerator.unwrap_model(model)), folder / "model.pt")
    return folder / "model.pt"


def with_save_model(accelerator, model, folder):
    accelerator.save_model(model, folder)
    return folder / "model.safetensors"


@pytest.mark.parametrize("setup", ["z3", "z3-bf16-offload-params"])
@pytest.mark.parametrize(
    "save", [with_torch_save, with_get_state_dict, with_get_state_dict_on_main, with_save_model]
)
def test_accelerate_saves_the_weights(save, setup, tmp_path):
    def script(accelerator):
        (folder := tmp_path / accelerator.distributed_type).mkdir(exist_ok=True)
        model, optimizer = runs.prepared(accelerator)
        runs.train(accelerator, model, optimizer)
        return loaded(accelerator, save(accelerator, model, folder))

    runs.assert_as_ddp(script, setup, config=CONFIG)


@pytest.mark.parametrize("before", ["the clip", "the update"])
def test_accelerates_main_process_logs_weights_within_the_loop(before):
    def script(accelerator):
        (model, optimizer), logged = runs.prepared(accelerator), []
        for number in range(3):
            accelerator.backward(runs.loss_of(model, number))
            if accelerator.is_main_process:
                logged += [param.norm().item() for param in model.parameters()]
            if before == "the clip":
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return logged

    runs.assert_as_ddp(script, "z3", config=CONFIG)


@pytest.mark.parametrize("setup", ["z2", "z3", "z3-offload"])
def test_averages_of_torch_and_of_diffusers(setup):
    def script(accelerator):
        model, optimizer = runs.prepared(accelerator)
        torchs = AveragedModel(accelerator.unwrap_model(model))
        theirs = diffusers.training_utils.EMAModel(model.parameters(), decay=0.6, min_decay=0.6)
        by_lists = diffusers.training_utils.EMAModel(model.parameters(), min_decay=0.5, foreach=True)
        for number in range(3):
            runs.train(accelerator, model, optimizer, [number])
            torchs.update_parameters(model)
            theirs.step(model.parameters())
            by_lists.step(model.parameters())
            theirs.store(model.parameters())
            theirs.copy_to(model.parameters())
            with torch.no_grad():
                output = model(runs.rows(9))
            theirs.restore(model.parameters())
        return output, torchs(runs.rows(9)), theirs.shadow_params, by_lists.shadow_params

    runs.assert_as_ddp(script, setup, config=CONFIG)


def pretrained(folder):
    """A checkpoint that was saved before any ZeRO-3 config existed."""
    model = models.seeded(language_model)
    running.on_rank_0(model.save_pretrained, folder / "base")
    return folder / "base"


def language_loss(model, number):
    tokens = torch.stack([each["input_ids"] for each in texts()[4 * number + dist.get_rank() :: 2][:2]])
    tokens = tokens.to(next(model.parameters()).device)
    return model(input_ids=tokens, labels=tokens).loss


def zero_init(setup):
    return DeepSpeedPlugin(hf_ds_config=runs.auto_config(setup, gas=1, **CONFIG), zero3_init_flag=True)


def on_both(script, setup, tolerance=TOLERANCE):
    with runs.fresh_process("engine"):
        expected = script(runs.make_accelerator(runs.DDP))
    with runs.fresh_process():
        actual = script(runs.make_accelerator(setup, plugin=zero_init(setup)))
    assert_close(actual, expected, tolerance)


def changes_in(file, base):
    before, after = (plain(safetensors.torch.load_file(each / "model.safetensors")) for each in (base, file))
    return {name: after[name] - before[name] for name in before}


@pytest.mark.parametrize("setup", ["z3", "z3-offload-params"])
@pytest.mark.parametrize("who", ["main", "all", "all, with the state dict"])
def test_a_pretrained_model_with_groups_by_ndim_and_a_teacher(who, setup, tmp_path):
    base = pretrained(tmp_path)

    def script(accelerator):
        model, teacher = (AutoModelForCausalLM.from_pretrained(base) for _ in range(2))
        assert hasattr(teacher.lm_head.weight, "ds_id") == (accelerator.distributed_type == "DEEPSPEED")
        teacher.to(accelerator.device)
        groups = [
            {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.5},
            {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ]
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(groups, lr=0.2))
        for number in range(3):
            with torch.no_grad():
                weight = language_loss(teacher, number)
            accelerator.backward(language_loss(model, number) * weight / 3)
            optimizer.step()
            optimizer.zero_grad()
            for own, followed in zip(teacher.parameters(), model.parameters(), strict=True):
                own.data.lerp_(followed.data, 0.5)
        folders = [tmp_path / accelerator.distributed_type / name for name in ("student", "teacher")]
        for each, folder in zip((model, teacher), folders, strict=True):
            options = {"state_dict": accelerator.get_state_dict(each)} if "state" in who else {}
            if who != "main" or accelerator.is_main_process:
                accelerator.unwrap_model(each).save_pretrained(folder, **options)
            if options:
                accelerator.gather(torch.ones(1, device=accelerator.device))  # No barrier is needed.
        accelerator.wait_for_everyone()
        return [changes_in(folder, base) for folder in folders]

    on_both(script, setup)


def test_a_load_on_the_main_process_before_prepare(tmp_path):
    base = pretrained(tmp_path)

    def script(accelerator):
        model = AutoModelForCausalLM.from_pretrained(base)
        if accelerator.is_main_process:
            saved = safetensors.torch.load_file(base / "model.safetensors")
            model.load_state_dict({name: -weight for name, weight in saved.items()}, strict=False)
        model, *_ = accelerator.prepare(model, torch.optim.SGD(model.parameters()), runs.loader(2))
        return copy.deepcopy(accelerator.unwrap_model(model).state_dict())

    on_both(script, "z3", 0)


def test_muon_gets_the_matrices_of_a_pretrained_model(tmp_path):
    base = pretrained(tmp_path)

    def script(accelerator):
        model = AutoModelForCausalLM.from_pretrained(base)
        matrices = [p for p in model.parameters() if p.ndim == 2]
        start = torch.cat([p.detach().flatten() for p in matrices])
        model, optimizer = accelerator.prepare(model, torch.optim.Muon(matrices, lr=0.02))
        accelerator.backward(language_loss(model, 0))
        optimizer.step()
        return torch.cat([p.detach().flatten() for p in matrices]) - start

    on_both(script, "z3", tolerance_of("z3-bf16"))  # Muon iterates in bf16.


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_pefts_save_and_merge(safe_merge, options, tmp_path):
    base = pretrained(tmp_path)

    def script(accelerator):
        model, folder = AutoModelForCausalLM.from_pretrained(base), tmp_path / accelerator.distributed_type
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)
        model = peft.get_peft_model(model, config)
        trained = [param for param in model.parameters() if param.requires_grad]
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(trained, lr=0.5))
        for number in range(2):
            accelerator.backward(language_loss(model, number))
            optimizer.step()
            optimizer.zero_grad()
        model = accelerator.unwrap_model(model)
        if accelerator.is_main_process:
            model.save_pretrained(folder / "adapter")
        adapter = loaded(accelerator, folder / "adapter" / "adapter_model.safetensors")
        merged = model.merge_and_unload(safe_merge=safe_merge)
        if accelerator.is_main_process:
            merged.save_pretrained(folder / "merged")
        accelerator.wait_for_everyone()
        with torch.no_grad():
            return adapter, changes_in(folder / "merged", base), language_loss(merged, 3)

    on_both(script, "z3")


def test_pefts_prompt_is_saved_from_the_main_process(tmp_path):
    def script(accelerator):
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        model = models.seeded(lambda: peft.get_peft_model(language_model(), config))
        model, optimizer = accelerator.prepare(
            model, torch.optim.SGD(model.prompt_encoder.parameters(), lr=5)
        )
        accelerator.backward(language_loss(model, 0))
        optimizer.step()
        folder = tmp_path / accelerator.distributed_type
        if accelerator.is_main_process:
            accelerator.unwrap_model(model).save_pretrained(folder)
        return loaded(accelerator, folder / "adapter_model.safetensors")

    with runs.fresh_process("engine"):
        expected = script(runs.make_accelerator(runs.DDP))
    with runs.fresh_process():
        assert_close(script(runs.make_accelerator("z3", CONFIG)), expected, TOLERANCE)


class Clamping(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        self.average = copy.deepcopy(model)

    def on_step_end(self, args, state, control, model, **_):
        for own, param in zip(self.average.parameters(), model.parameters(), strict=True):
            param.data.clamp_(min=-0.02)
            own.data.lerp_(param.data, 0.5)


@pytest.mark.parametrize("make_model", [language_model, with_lora])
@pytest.mark.parametrize("who", ["main", "all"])
def test_the_trainer_saves_weights_without_the_gather_flag(who, make_model, tmp_path):
    def saved(setup):
        with runs.fresh_process():
            callback = Clamping()
            trainer = make_trainer(
                setup,
                tmp_path,
                models.seeded(make_model),
                config=CONFIG,
                options=lambda _: {"callbacks": [callback]},
                save_strategy="epoch",
            )
            trainer.train()
            if who == "all" or dist.get_rank() == 0:
                trainer.save_model(tmp_path / setup / "final")
            dist.barrier()
            files = sorted((tmp_path / setup).glob("*/*model.safetensors"))
            assert len(files) == 2
            return [
                *(plain(safetensors.torch.load_file(file)) for file in files),
                plain(callback.average.state_dict()),
            ]

    assert_close(saved("z3"), saved(runs.DDP), TOLERANCE)


def test_the_trainer_with_a_model_that_is_loaded_after_its_arguments(tmp_path):
    base = pretrained(tmp_path)

    def changes(setup):
        with runs.fresh_process():
            trainer = make_trainer(
                setup,
                tmp_path,
                None,
                config=CONFIG,
                options=lambda _: {"model_init": lambda: resized(AutoModelForCausalLM.from_pretrained(base))},
                weight_decay=0.1,
            )
            assert isinstance(trainer.args, TrainingArguments)
            trainer.train()
            trainer.save_model(tmp_path / setup)
            dist.barrier()
            return plain(safetensors.torch.load_file(tmp_path / setup / "model.safetensors"))

    def resized(model):
        model.resize_token_embeddings(21, mean_resizing=False)
        embedding = model.get_input_embeddings().weight
        embedding.data[-2:] = embedding.data[:-2].mean(0, keepdim=True)
        return model

    assert_close(changes("z3"), changes(runs.DDP), TOLERANCE)


class WithTeacher(modules.Regression):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, x, index):
        penalty = sum(param.float().square().sum() for param in self.net.parameters()) / 20
        return super().training_step(x, index) + (self.net(x) - self.teacher(x)).square().mean() + penalty

    def on_train_batch_end(self, *_):
        for own, followed in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            followed.data.clamp_(-0.375, 0.375)
            own.data.lerp_(followed.data, 0.5)


class SavingOnRank0(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_end(self, trainer, module):
        if trainer.is_global_zero:
            torch.save(module.state_dict(), self.folder / "model.pt")
        trainer.strategy.barrier()
        module.seen.append(plain(torch.load(self.folder / "model.pt")))
        trainer.strategy.barrier()


@pytest.mark.parametrize("setup", ["z3", "z3-bf16", "z3-offload"])
def test_lightning(setup, tmp_path):
    _, module = running.check_fit(WithTeacher, setup, config=CONFIG, callbacks=[SavingOnRank0(tmp_path)])
    assert_close(plain(copy.deepcopy(module.net).state_dict()), running.state_of(module.net), 0)


def test_fabric_with_init_module():
    def changes(setup):
        fabric = running.fabric_for(setup, **({} if setup == "ddp" else CONFIG))
        with fabric.init_module():
            net = models.Net()
        net.load_state_dict(models.seeded(models.Net).state_dict())
        model, optimizer = fabric.setup(net, models.sgd(net))
        for number in range(3):
            fabric.backward(modules.error_of(model, running.rows(number)))
            optimizer.step()
            optimizer.zero_grad()
            net.first.weight.data.clamp_(-0.25, 0.25)
        return {name: each.cpu().clone() for name, each in net.state_dict().items()}

    dsdecouple.enable("lightning")
    assert_close(changes("z3"), changes("ddp"), tolerance_of("z3"))
