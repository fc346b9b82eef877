"""What stock Accelerate does today, and configurations that the layer cannot drive."""

import json
import os

import pytest
import torch
import torch.distributed as dist
from accelerate import DeepSpeedPlugin
from accelerate.utils import DummyOptim, DummyScheduler
from deepspeed.runtime.lr_schedules import WarmupLR
from torch import nn

import dsdecouple
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.runs import assert_as_ddp, loss_of, prepared, train
from tests.harness import models
from tests.harness.parity import assert_close
from tests.optimizers import zoo

pytestmark = runs.on_two_ranks

ADAM = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "eps": 1e-2, "torch_adam": True}}
WARMUP = {
    "type": "WarmupLR",
    "params": {f"warmup_{key}": "auto" for key in ("min_lr", "max_lr", "num_steps")},
}


def configured(model):
    optimizer = DummyOptim(model.parameters(), lr=0.02, weight_decay=0.1)
    return optimizer, DummyScheduler(optimizer, warmup_num_steps=5)


def from_a_callable(model):
    optimizer = DummyOptim([{"params": model.parameters()}], lr=0.02)
    return optimizer, DummyScheduler(optimizer, lr_scheduler_callable=models.decaying)


def of_deepspeeds(model):
    optimizer = models.sgd(model)
    return optimizer, WarmupLR(optimizer, 0.01, 0.05, 5)


@pytest.mark.parametrize(
    ("setup", "make", "config"),
    [
        ("z2", configured, {"optimizer": ADAM, "scheduler": WARMUP}),
        ("z3", from_a_callable, {"optimizer": ADAM}),
        ("z0", of_deepspeeds, {}),
    ],
)
def test_the_engines_scheduler_advances_once_per_update_as_in_stock(setup, make, config):
    def script(accelerator):
        model = runs.net()
        model, optimizer, scheduler, loader = accelerator.prepare(model, *make(model), runs.loader(6))
        for x in loader:
            with accelerator.accumulate(model):
                train(accelerator, model, optimizer, [x], scheduler)
        counters = model.global_steps, model.global_samples, model.train_batch_size()
        return counters, scheduler.get_last_lr(), json.dumps(accelerator.deepspeed_config, sort_keys=True)

    batch_sizes = {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto"}
    options = {"config": config | batch_sizes | {"gradient_clipping": 0.5}, "gradient_accumulation_steps": 2}
    expected = runs.run(script, setup, opt_in=None, **options)
    assert expected[0][0] == (3, 24, 8)
    assert_close(runs.run(script, setup, **options), expected, 1e-5)


def test_a_callable_goes_with_a_torch_optimizer_too():
    with runs.fresh_process():
        accelerator = runs.make_accelerator("z1")
        model, optimizer = prepared(accelerator)
        scheduler = accelerator.prepare(DummyScheduler(optimizer, lr_scheduler_callable=models.decaying))
        train(accelerator, model, optimizer, range(2), scheduler)
        assert scheduler.get_last_lr()[0] == pytest.approx(0.05 * 0.7**2)


def test_a_torch_scheduler_beside_the_configs_is_refused():
    with runs.fresh_process():
        accelerator = runs.make_accelerator("z1", {"scheduler": {"type": "WarmupLR", "params": {}}})
        _, optimizer = prepared(accelerator)
        with pytest.raises(ValueError, match="DummyScheduler"):
            accelerator.prepare(models.decaying(optimizer))


def test_each_model_fills_in_auto_for_itself():
    with runs.fresh_process():
        accelerator = runs.make_accelerator("z2", {"optimizer": ADAM})
        frozen = accelerator.prepare(runs.net())
        with pytest.raises(dsdecouple.UnsupportedError, match="DummyOptim"):
            accelerator.backward(loss_of(frozen, 0))
        assert frozen.basic_optimizer is None
        for lr in (0.1, 0.2):
            model = runs.net()
            model, optimizer = accelerator.prepare(model, DummyOptim(model.parameters(), lr=lr))
            assert optimizer.param_groups[0]["lr"] == lr
            assert "gradient_clipping" not in model.config
        assert accelerator.deepspeed_engine_wrapped.engine.basic_optimizer is not None


def test_each_model_keeps_the_plugin_that_it_was_prepared_with():
    plugins = {
        setup: DeepSpeedPlugin(hf_ds_config=runs.auto_config(setup, zero=zero), zero3_init_flag=False)
        for setup, zero in [("z3", {"stage3_gather_16bit_weights_on_model_save": True}), ("z2", None)]
    }
    with runs.fresh_process():
        accelerator = runs.make_accelerator("z3", plugin=plugins)
        teacher = accelerator.prepare(runs.net().requires_grad_(False))
        accelerator.state.select_deepspeed_plugin("z2")
        student, _ = prepared(accelerator)
        assert [model.zero_optimization_stage() for model in (teacher, student)] == [3, 2]
        saved = accelerator.get_state_dict(teacher)
        assert not accelerator.is_main_process or saved["first.weight"].shape == (7, 5)


def test_a_config_path_in_mixed_case_from_the_launchers_environment(tmp_path):
    path = tmp_path / f"Rank{dist.get_rank()}_ZeRO.Json"
    path.write_text(json.dumps(runs.auto_config("z2")))
    os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = str(path)
    plugin = DeepSpeedPlugin()
    del os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"]
    assert plugin.get_value("zero_optimization.reduce_bucket_size") == 40
    assert_as_ddp(lambda accelerator: train(accelerator, *prepared(accelerator)), "z2", plugin=plugin)


def test_offloading_does_not_put_adam_in_place_of_another_optimizer():
    config = {"zero_force_ds_cpu_optimizer": None}
    assert_as_ddp(lambda accelerator: train(accelerator, *prepared(accelerator)), "z2-offload", config=config)


def relies_on_whatever_backward_does(accelerator):
    model, optimizer = prepared(accelerator)
    for number in range(3):
        accelerator.backward(5 * loss_of(model, number))
        accelerator.clip_grad_norm_(model.parameters(), 0.01)
        if number != 1:
            optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(("setup", "opt_in"), [(runs.DDP, "accelerate"), ("z0", "engine"), ("z3", "isolate")])
def test_other_runs_keep_their_bits(setup, opt_in):
    expected = runs.run(relies_on_whatever_backward_does, setup, opt_in=None)
    assert_close(runs.run(relies_on_whatever_backward_does, setup, opt_in=opt_in), expected, 0)


def test_switching_on_and_off_between_updates():
    def script(accelerator):
        model, optimizer = prepared(accelerator)
        scheduler = models.decaying(optimizer)
        for number in (0, 2):
            dsdecouple.enable("accelerate")
            accelerator.backward(100 * loss_of(model, 9))
            accelerator.unwrap_model(model).zero_grad()
            train(accelerator, lambda x: 3 * model(x), optimizer, [number], scheduler)
            dsdecouple.disable()
            train(accelerator, model, optimizer, [number + 1], scheduler)
        assert not hasattr(torch.autograd.backward, "__wrapped__")

    expected = runs.run(script, runs.DDP, opt_in=None)
    assert_close(runs.run(script, "z2", opt_in=None, config={"gradient_clipping": 0}), expected, 1e-5)


def test_an_auto_threshold_that_stock_has_filled_in_does_not_apply():
    def script(accelerator):
        model, optimizer = prepared(accelerator)
        dsdecouple.enable("accelerate")
        for number in range(2):
            with accelerator.accumulate(model):
                train(accelerator, lambda x: 3 * model(x), optimizer, [number])

    actual, expected = (
        runs.run(script, setup, opt_in=None, gradient_accumulation_steps=2) for setup in ("z1", runs.DDP)
    )
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize(("total", "batches", "micro_batch"), [("auto", 0, 1), ("auto", 3, 2), (10, 0, 5)])
def test_an_auto_batch_size_with_no_dataloader_in_the_call(total, batches, micro_batch):
    with runs.fresh_process():
        config = {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": total}
        accelerator = runs.make_accelerator("z0", config)
        if batches:
            accelerator.prepare(runs.loader(batches))
        assert prepared(accelerator)[0].train_micro_batch_size_per_gpu() == micro_batch


def test_a_configuration_that_the_layer_cannot_drive_fails_at_prepare():
    with runs.fresh_process():
        accelerator, model = runs.make_accelerator("z0"), nn.Embedding(4, 3, sparse=True)
        with pytest.raises(dsdecouple.UnsupportedError, match=r"sparse gradients.*DSDECOUPLE=engine"):
            accelerator.prepare(model, models.plain_sgd(model))
        assert not accelerator._models
        dsdecouple.disable()
        assert runs.is_engine(accelerator.prepare(model, models.plain_sgd(model))[0])


@pytest.mark.parametrize(("names", "threshold"), [("accelerate", None), ("engine", 1.0)])
def test_the_engines_step_has_no_default_threshold_for_as_long_as_the_opt_in_is_on(names, threshold):
    def script(accelerator):
        model, optimizer = prepared(accelerator)
        dsdecouple.disable()
        dsdecouple.enable(names)
        loss = 9 * loss_of(model, 0)
        if runs.is_engine(model):
            model.backward(loss)
            model.step()
            return
        loss.backward()
        if threshold:
            nn.utils.clip_grad_norm_(model.parameters(), threshold)
        optimizer.step()

    runs.assert_as_ddp(script, "z2", config={"gradient_clipping": None})


@pytest.mark.filterwarnings("ignore:Without dsdecouple")
def test_a_save_right_after_switching_off_and_on_has_the_whole_state(tmp_path):
    def script(accelerator):
        model, optimizer = prepared(accelerator, zoo.adafactor)
        train(accelerator, model, optimizer, range(2))
        dsdecouple.disable()
        dsdecouple.enable("accelerate")
        accelerator.save_state(folder := tmp_path / accelerator.distributed_type)
        accelerator.wait_for_everyone()
        train(accelerator, model, optimizer, [2])
        accelerator.load_state(folder)
        train(accelerator, model, optimizer, [3])

    runs.assert_as_ddp(script, "z2")
