"""The hooks of save_state() and load_state(), as diffusers' training scripts write them."""

import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from diffusers import UNet2DModel
from torch import nn

import dsdecouple
from dsdecouple.integrations.core import meeting
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.runs import assert_as_ddp, prepared, train
from tests.harness import models
from tests.harness.parity import assert_close, is_released
from tests.harness.setups import STAGES, dtype_of

pytestmark = runs.on_two_ranks


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    return UNet2DModel(4, 1, 1, block_out_channels=[4], norm_num_groups=2, add_attention=False, **blocks)


class Diffusion:
    def __init__(self, setup, seed):
        self.accelerator = accelerator = runs.make_accelerator(setup)

        def save_model_hook(models, weights, output_dir):
            if accelerator.is_main_process:
                for model in models:
                    model.save_pretrained(f"{output_dir}/unet")
                    weights.pop()

        def load_model_hook(models, input_dir):
            for _ in range(len(models)):
                model, loaded = models.pop(), UNet2DModel.from_pretrained(input_dir, subfolder="unet")
                model.register_to_config(**loaded.config)
                model.load_state_dict(loaded.state_dict())

        accelerator.register_save_state_pre_hook(save_model_hook)
        accelerator.register_load_state_pre_hook(load_model_hook)
        model, self.dtype = models.seeded(unet, seed), dtype_of(setup)
        self.model, self.optimizer = accelerator.prepare(model, models.adamw(model))

    def train(self, numbers):
        for number in numbers:
            images = runs.rows(number)[:, None, :4, None].expand(-1, 1, 4, 4).to(self.dtype)
            self.accelerator.backward((self.model(images, number).sample - images).float().square().mean())
            self.optimizer.step()
            self.optimizer.zero_grad()
        return runs.weights(self.model)


@pytest.mark.parametrize("setup", [*STAGES, "z2-bf16", "z3-bf16"])
def test_a_diffusers_script_saves_whole_weights_and_resumes(setup, tmp_path):
    with runs.fresh_process():
        run = Diffusion(setup, seed=0)
        at_save = run.train(range(2))
        run.accelerator.save_state(tmp_path)
        expected = run.train(range(2, 4))
    exported = runs.weights(UNet2DModel.from_pretrained(tmp_path, subfolder="unet"))
    assert_close(exported, {name: each.to(dtype_of(setup)).float() for name, each in at_save.items()}, 0)
    with runs.fresh_process():
        run = Diffusion(setup, seed=1)
        run.accelerator.load_state(tmp_path)
        assert_close(run.train(range(2, 4)), expected, 0)


@pytest.mark.parametrize("setup", ["z0", "z2", "z3"])
def test_hooks_get_and_decide_what_they_do_on_ddp(setup, tmp_path):
    def script(accelerator):
        nets = [runs.net(seed, outputs=5) for seed in range(4)]
        optimizers = [models.adamw(each) for each in nets[:3]]
        nets[3].requires_grad_(False)
        *wrapped, first, second, third = accelerator.prepare(*nets, *optimizers)
        folder, seen = str(tmp_path / accelerator.distributed_type), []

        def step(number):
            accelerator.backward(runs.loss_of(nn.Sequential(*wrapped), number))
            for optimizer in (first, second, third):
                optimizer.step()
                optimizer.zero_grad()

        def on_save(modules, weights, output_dir):
            assert (modules, Path(output_dir).name) == (nets, Path(folder).name)
            modules[0].last.weight.data.mul_(2)  # Is saved, since the hooks come first.
            seen.extend({name: each.cpu().clone() for name, each in own.items()} for own in weights)

        def on_load(modules, input_dir):
            assert (modules, input_dir) == (nets, folder)
            seen.extend(map(runs.weights, modules))
            modules[0].last.weight.data.zero_()  # Is overwritten, since the model stays on the list.
            modules.pop().load_state_dict(runs.net(9, outputs=5).state_dict())
            modules.pop().last.weight.data.neg_()

        accelerator.register_save_state_pre_hook(on_save)
        accelerator.register_load_state_pre_hook(on_load)
        step(0)
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        step(1)
        accelerator.load_state(folder)
        step(2)
        assert len(seen) == 8
        return seen

    assert_as_ddp(script, setup)


def test_what_a_hook_writes_is_replaced_with_the_rest_or_not_at_all(tmp_path):
    with runs.fresh_process():
        accelerator, folder = runs.make_accelerator("z3"), tmp_path / "last"
        model, optimizer = prepared(accelerator)

        def write_notes(_models, _weights, output_dir):
            for file in (f"{output_dir}/notes.txt", f"{output_dir}-beside.txt")[
                : 2 * accelerator.is_main_process
            ]:
                Path(file).write_text(str(model.global_steps))

        def append_to_log(_models, _weights, output_dir):
            with (Path(output_dir).parent / "log.txt").open("a") as log:
                log.write(str(model.global_steps) * accelerator.is_main_process)

        def notes():
            return (folder / "notes.txt").read_text(), (tmp_path / "last-beside.txt").read_text()

        accelerator.register_save_state_pre_hook(write_notes)
        accelerator.save_state(folder)
        assert notes() == ("0", "0")
        train(accelerator, model, optimizer)
        with accelerator.register_save_state_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            accelerator.save_state(folder)
        accelerator.load_state(folder)
        assert (model.global_steps, notes()[0]) == (0, "0")
        train(accelerator, model, optimizer)
        accelerator.save_state(folder)
        assert notes() == ("3", "3")
        accelerator.register_save_state_pre_hook(append_to_log)
        for name in ("last", "new", "last"):
            accelerator.save_state(tmp_path / name)
        assert (tmp_path / "log.txt").read_text() == "333"
        assert not any(each.is_symlink() for each in tmp_path.rglob("*"))


def test_the_hooks_gather_only_what_they_read(tmp_path):
    with runs.fresh_process():
        accelerator, seen = runs.make_accelerator("z3"), []
        model, _ = prepared(accelerator)

        def look(nets, *_):
            if accelerator.is_main_process:
                seen.append(nets[0].last.weight.detach().cpu().clone())
            assert all(map(is_released, nets[0].parameters()))

        accelerator.register_save_state_pre_hook(look)
        accelerator.register_load_state_pre_hook(look)
        accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        assert_close(seen, [runs.weights(model)["last.weight"]] * 2 * accelerator.is_main_process, 0)


def test_hooks_on_the_main_process_only(tmp_path):
    with runs.fresh_process():
        accelerator, seen = runs.make_accelerator("z3"), []
        model, _ = prepared(accelerator)
        if accelerator.is_main_process:
            accelerator.register_save_state_pre_hook(
                lambda nets, *_: seen.append(accelerator.get_state_dict(nets[0])["last.weight"])
            )
            accelerator.register_load_state_pre_hook(lambda nets, _: nets.pop())
        accelerator.save_state(tmp_path)
        assert_close(seen, [runs.weights(model)["last.weight"]][: accelerator.is_main_process], 0)
        with pytest.raises(dsdecouple.DecoupleError, match="Run the same hooks"):
            accelerator.load_state(tmp_path)


def test_a_rank_that_waits_for_the_others_to_save_says_so(tmp_path):
    with runs.fresh_process(), pytest.MonkeyPatch.context() as patch:
        accelerator, store = runs.make_accelerator("z2"), dist.distributed_c10d._get_default_store()
        prepared(accelerator)
        if accelerator.is_main_process:
            patch.setattr(meeting, "PATIENCE", timedelta(seconds=0.1))
            patch.setattr(warnings, "warn", lambda text, **_: store.set(str(tmp_path), str(text)))
        else:
            assert b"is_main_process" in store.get(str(tmp_path))
        accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
