"""Accelerate's `mixed_precision`, against the same script on DDP."""

import copy
import functools
import logging
from unittest import mock

import deepspeed
import diffusers
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate.utils import AutocastKwargs, DummyOptim
from diffusers.training_utils import EMAModel
from torch import nn
from torch.utils.checkpoint import checkpoint

import dsdecouple
from tests.accelerate_opt_in import runs
from tests.harness import models
from tests.harness.parity import assert_close, assert_identical
from tests.harness.setups import STAGES, config_for, device
from tests.precision import scripts
from tests.precision.scripts import BF16, FP16, Everything, Rotary, assert_as_ddp, changes, trained

pytestmark = runs.on_two_ranks

OTHERS = ["z1-bf16-accum32", "z2-bf16-offload", "z3-bf16-offload-params", "z3-bf16-subgroups"]


@pytest.mark.parametrize("setup", BF16 + FP16 + OTHERS)
@pytest.mark.parametrize("make_model", [Rotary, Everything])
def test_fp32_inputs_frozen_parameters_and_every_kind_of_layer(setup, make_model):
    def script(accelerator):
        model, _, start = trained(accelerator, make_model)
        output = model(runs.rows(9))
        assert output.dtype == torch.float32
        if runs.is_engine(model):
            stored = {"bf16": torch.bfloat16, "fp16": torch.float16}[accelerator.mixed_precision]
            assert all(p.dtype == (stored if p.requires_grad else torch.float32) for p in model.parameters())
        return output, changes(model, start)

    assert_as_ddp(script, setup)


@pytest.mark.simulated
@pytest.mark.parametrize("setup", ["z0-bf16", "z2-fp16", "z3-bf16"])
def test_under_the_autocast_of_a_device(setup):
    def script(accelerator):
        model, optimizer, start = trained(accelerator, Rotary, [0])
        with accelerator.autocast():  # DeepSpeed would switch it off for the forward.
            output = model(runs.rows(1))
            dtypes = (output @ output.T).dtype, output.bfloat16().softmax(0).dtype
        accelerator.backward(output.square().mean())
        optimizer.step()
        return dtypes, changes(model, start)

    assert_as_ddp(script, setup)


@pytest.mark.parametrize("setup", [*BF16, "z2-fp16"])
def test_a_convolutional_network_with_batch_norm(setup):
    def script(accelerator):
        module = scripts.as_initialized(scripts.convolutional)
        start = runs.weights(module)
        model, optimizer = accelerator.prepare(module, torch.optim.SGD(module.parameters(), 0.1, 0.9))
        for number in range(12):
            pictures, labels = scripts.images(number)
            accelerator.backward(F.cross_entropy(model(pictures), labels))
            optimizer.step()
            optimizer.zero_grad()
        pictures, labels = scripts.images(99)
        with torch.no_grad():
            logits = model.eval()(pictures)
        assert (logits.argmax(1) == labels).float().mean() > 0.8
        assert module[1].running_var.dtype == torch.float32
        return changes(model, start), logits, module[4].running_mean, module[4].running_var

    assert_as_ddp(script, setup)


@pytest.mark.parametrize(("setup", "foreach"), [("z0-bf16", True), ("z2-bf16", False), ("z3-bf16", True)])
def test_a_diffusers_loop_with_an_average(setup, foreach, tmp_path):
    def unet():
        blocks = {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("UpBlock2D",) * 2,
        }
        shape = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}
        return diffusers.UNet2DModel(8, 1, 1, **blocks, **shape)

    def script(accelerator):
        module, scheduler = scripts.as_initialized(unet), diffusers.DDPMScheduler()
        start = runs.weights(module)
        model, optimizer = accelerator.prepare(module, torch.optim.SGD(module.parameters(), 0.1))
        first = [param.detach().clone() for param in model.parameters()]
        kind = {"model_cls": diffusers.UNet2DModel, "model_config": module.config}
        average = EMAModel(model.parameters(), 0.999, min_decay=0.999, foreach=foreach, **kind)
        for number in range(6):
            clean, noise = scripts.images(number)[0][:4], scripts.images(number + 50)[0][:4]
            times = torch.tensor([10, 300, 601, 999], device=device())
            predicted = model(scheduler.add_noise(clean, noise, times), times).sample
            accelerator.backward(F.mse_loss(predicted, noise))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            average.step(model.parameters())
        average.store(model.parameters())
        average.copy_to(model.parameters())
        pipeline = diffusers.DDPMPipeline(accelerator.unwrap_model(model), scheduler)
        pipeline.set_progress_bar_config(disable=True)
        generator = torch.Generator().manual_seed(0)
        pictures = pipeline(generator=generator, num_inference_steps=1, output_type="np").images
        average.restore(model.parameters())
        moved = torch.cat(
            [(now - was).flatten() for now, was in zip(average.shadow_params, first, strict=True)]
        )
        return changes(model, start), torch.tensor(pictures), moved.norm(), moved

    actual, expected = scripts.on_both(script, setup)
    assert_close(actual[:3], expected[:3], 4e-2)
    # The average follows the rounded weights, whose steps are about as large as that rounding.
    assert torch.cosine_similarity(actual[3], expected[3], 0) > 0.98


@pytest.mark.parametrize("setup", [*BF16, "z3-fp16"])
@pytest.mark.parametrize("kind", ["in the model", "prepared", "copied later"])
def test_a_slow_teacher(setup, kind):
    def script(accelerator):
        student, teacher = runs.net(), runs.net().requires_grad_(False)
        start = runs.weights(teacher)
        module = nn.ModuleList([student, teacher]) if kind == "in the model" else student
        if kind == "in the model":
            module.forward = functools.partial(student)
        model, optimizer = accelerator.prepare(module, models.plain_sgd(student))
        if kind == "prepared":
            teacher = accelerator.unwrap_model(accelerator.prepare(teacher))
        elif kind == "copied later":
            teacher = copy.deepcopy(accelerator.unwrap_model(model))
        for number in range(20):
            runs.train(accelerator, model, optimizer, [number])
            with torch.no_grad():
                mine, theirs = list(teacher.parameters()), list(student.parameters())
                torch._foreach_lerp_(mine[:4], theirs[:4], 0.001)
                for average, param in zip(mine[4:], theirs[4:], strict=True):
                    average.data.lerp_(param.data, 0.001)
        assert {param.dtype for param in teacher.parameters()} == {torch.float32}
        return changes(teacher, start)

    assert_as_ddp(script, setup)


@pytest.mark.parametrize("setup", ["z1-bf16", "z3-bf16"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_and_inputs(setup, reentrant):
    class Checkpointed(Everything):
        def forward(self, x):
            return checkpoint(super().forward, x.clone().requires_grad_(), use_reentrant=reentrant)

    def script(accelerator):
        model, optimizer, start = trained(accelerator, Checkpointed, [0])
        if not reentrant:
            accelerator.backward(runs.loss_of(model, 1), inputs=list(model.parameters()))
            optimizer.step()
        return changes(model, start)

    assert_as_ddp(script, setup)


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-bf16"])
def test_the_masters_start_with_all_of_rank_0s_bits(setup):
    with runs.fresh_process():
        accelerator = scripts.accelerator_for(setup, "bf16")
        module = scripts.as_initialized(Rotary, seed=dist.get_rank())
        model, _ = accelerator.prepare(module, models.adamw(module))
        assert_identical(runs.weights(model), runs.weights(scripts.as_initialized(Rotary)))


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-bf16"])
def test_two_optimizers_that_are_prepared_after_the_model(setup):
    def script(accelerator):
        module = scripts.as_initialized(Rotary)
        first, last = models.plain_sgd(module.first), models.plain_sgd(module.last)
        model = accelerator.prepare(module)
        optimizers = accelerator.prepare(first), accelerator.prepare(last)
        outputs = []
        for number in range(3):
            accelerator.backward(runs.loss_of(model, number))
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
            outputs.append(model(runs.rows(9)).detach())
        assert module.norm.weight.dtype == torch.float32
        assert module.first.weight.itemsize == module.last.weight.itemsize == 4 - 2 * runs.is_engine(model)
        return torch.cat(outputs)

    assert_as_ddp(script, setup)


def test_an_optimizer_from_the_config_casts_what_it_is_given():
    config = {"optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}}}
    with runs.fresh_process():
        accelerator, module = scripts.accelerator_for("z2", "bf16", config), Rotary()
        model, optimizer = accelerator.prepare(module, DummyOptim(module.last.parameters()))
        before = runs.loss_of(model, 0).item()
        runs.train(accelerator, model, optimizer, [0, 0])
        assert runs.loss_of(model, 0) != before
        assert (module.first.weight.dtype, module.last.weight.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("setup", ["z2-bf16", "z3-bf16"])
def test_a_model_that_trains_in_stages(setup):
    """What the second stage has frozen goes back to fp32."""

    def script(accelerator):
        model, _, _ = trained(accelerator, Everything)
        module = accelerator.unwrap_model(model)
        accelerator.free_memory()
        between = module(runs.rows(8))
        module.table.requires_grad_(False)
        start = {name: param.detach().cpu().clone() for name, param in module.named_parameters()}
        model, optimizer = accelerator.prepare(module, models.plain_sgd(module))
        runs.train(accelerator, model, optimizer)
        assert module.table.weight.dtype == torch.float32
        return between, changes(model, start)

    assert_as_ddp(script, setup)


def test_what_autocast_covers():
    def script(accelerator):
        model, _, _ = trained(accelerator, Rotary, [0])
        x, module = runs.rows(1), accelerator.unwrap_model(model)
        results = [module.first(x), module(x), accelerator.prepare_model(Rotary().requires_grad_(False))(x)]
        with accelerator.autocast():
            results.append(module.first(x))
            with accelerator.autocast(AutocastKwargs(enabled=False)):
                results.append(module.first(x))
        results.append(accelerator.unwrap_model(model, keep_fp32_wrapper=False)(x))
        return [result.dtype for result in results], results[-1]

    assert_as_ddp(script, "z2-bf16")


@pytest.mark.parametrize("setup", ["z0-bf16", "z2-bf16", "z3-bf16"])
def test_a_script_that_casts_its_inputs_to_the_weights_dtype(setup):
    def script(accelerator):
        model, _, _ = trained(accelerator, models.Net, [0])
        layer = accelerator.unwrap_model(model).first
        x = runs.rows(1).to(layer.weight.dtype)
        return layer(x).float(), F.prelu(x[:, :1], layer.bias[:1]).float()

    assert_as_ddp(script, setup)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("written", [{"enabled": True}, {"enabled": "auto", "dtype": "bfloat16"}])
def test_torch_autocast_gives_ddps_result_exactly(stage, written):
    def script(accelerator):
        assert accelerator.mixed_precision == "bf16"
        model, _, start = trained(accelerator, Rotary)
        assert {param.dtype for param in model.parameters()} == {torch.float32}
        return changes(model, start), model(runs.rows(9))

    config = {"torch_autocast": dict(written), "bf16": {"enabled": "auto"}}
    assert_as_ddp(script, stage, tolerance=1e-5, config=config)


def test_a_torch_autocast_of_another_dtype_is_refused():
    with (
        runs.fresh_process(),
        pytest.raises(ValueError, match=r"torch\.bfloat16.*float16\. Make them the same"),
    ):
        scripts.accelerator_for("z2-autocast16", "bf16")


def logged_bytes(script, setup):
    with runs.fresh_process(), mock.patch.object(logging.getLogger("dsdecouple"), "warning") as log:
        script(scripts.accelerator_for(setup, "bf16"))
    return [call.args[1] for call in log.call_args_list if "bytes" in call.args[0]]


@pytest.mark.parametrize(("setup", "frozen", "teacher"), [("z2", "14", "142"), ("z3", "8", "78")])
def test_rank_0_logs_the_extra_memory_once(setup, frozen, teacher):
    def with_a_teacher(accelerator):
        model, optimizer, _ = trained(accelerator, Rotary)
        accelerator.prepare(Rotary())(runs.rows(0))
        runs.train(accelerator, model, optimizer)

    def in_bf16(accelerator):
        module = nn.Sequential(nn.Linear(5, 3).bfloat16().requires_grad_(False), nn.Linear(3, 1))
        model = accelerator.prepare(module)
        runs.train(accelerator, model, accelerator.prepare(models.plain_sgd(module)))
        assert {param.dtype for param in model.parameters()} == {torch.bfloat16}

    assert logged_bytes(with_a_teacher, setup) == ([] if dist.get_rank() else [frozen, teacher])
    assert logged_bytes(in_bf16, setup) == []


@pytest.mark.parametrize("setup", ["z0-bf16", "z3-bf16"])
def test_deepspeed_initialize_still_casts_everything(setup):
    with runs.fresh_process():
        scripts.accelerator_for(setup, "bf16")
        module = Rotary()
        engine, *_ = deepspeed.initialize(
            model=module, optimizer=models.sgd(module), config=config_for(setup)
        )
        engine.start_phases()
        assert {param.detach().clone().dtype for param in module.parameters()} == {torch.bfloat16}
        assert engine(runs.rows(0).bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("setup", ["z0-bf16", "z1-bf16", "z2-bf16", "z3-bf16"])
@pytest.mark.parametrize("writer", ["accelerate", None])
def test_a_resume(setup, writer, tmp_path):
    """Stock's checkpoint, as the last release's, has the frozen parameters in 16 bits."""
    with runs.fresh_process(writer):
        accelerator, module = scripts.accelerator_for(setup, "bf16"), runs.net()
        model, optimizer = accelerator.prepare(module, models.sgd(module))
        runs.train(accelerator, model, optimizer, [0])
        accelerator.save_state(tmp_path)
        saved = runs.weights(model)
        runs.train(accelerator, model, optimizer, [1])
        expected = changes(model, saved)
    with runs.fresh_process():
        accelerator, module = scripts.accelerator_for(setup, "bf16"), runs.net(1)
        model, optimizer = accelerator.prepare(module, models.sgd(module))
        accelerator.load_state(tmp_path)
        assert_identical(runs.weights(model), saved)
        assert module.frozen.weight.dtype == torch.float32
        runs.train(accelerator, model, optimizer, [1])
        assert_close(changes(model, saved), expected, 0 if writer else 4e-2)


@pytest.mark.parametrize("setup", ["z2-bf16", "z3-bf16"])
def test_switching_off_and_on(setup):
    def script(accelerator):
        model, optimizer, start = trained(accelerator, Everything, [0])
        dsdecouple.disable()
        assert {type(param) for param in model.parameters()} == {nn.Parameter}
        dsdecouple.enable("accelerate")
        runs.train(accelerator, model, optimizer, [1])
        return changes(model, start)

    assert_as_ddp(script, setup)


@pytest.mark.parametrize("setup", ["z2-bf16", "z3-bf16"])
def test_a_compiled_model(setup):
    class Clamped(Rotary):
        def forward(self, x):
            self.last.weight.data.clamp_(-0.2, 0.2)
            return super().forward(x)

    def script(accelerator):
        model, optimizer, start = trained(accelerator, Clamped, [])
        graphs = []
        torch.compiler.reset()
        model.module.compile(backend=lambda graph, _inputs: graphs.append(graph) or graph.forward)
        runs.train(accelerator, model, optimizer)
        assert setup == "z3-bf16" or max(str(graph.code).count("linear(") for graph in graphs) == 2
        return changes(model, start)

    assert_as_ddp(script, setup)
