"""One model: backward, clip, step and zero_grad each do their own part."""

import contextlib
import logging
import math
from unittest import mock

import pytest
import torch
from accelerate import DeepSpeedPlugin
from accelerate.utils import DataLoaderConfiguration

import dsdecouple
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.runs import assert_as_ddp, loss_of, prepared, train
from tests.harness import models
from tests.harness.parity import assert_identical
from tests.harness.setups import STAGES

pytestmark = runs.on_two_ranks


def skips_a_batch_and_backpropagates_twice(accelerator):
    model, optimizer = prepared(accelerator)
    before = runs.weights(model)
    accelerator.backward(100 * loss_of(model, 0))
    assert_identical(runs.weights(model), before)
    optimizer.zero_grad()
    norms = []
    for number in (1, 3):
        accelerator.backward(loss_of(model, number))
        accelerator.backward(loss_of(model, number + 1))
        accelerator.unscale_gradients()
        norms.append(accelerator.clip_grad_norm_(model.parameters(), 2.0))
        optimizer.step()
        optimizer.zero_grad()
    return norms, optimizer.step_was_skipped


@pytest.mark.parametrize("setup", [*STAGES, "z0-fp16", "z2-bf16", "z3-fp16", "z2-offload", "z1-unmanaged"])
def test_each_phase_is_real(setup):
    assert_as_ddp(skips_a_batch_and_backpropagates_twice, setup)


def clamps_the_weights(accelerator):
    model, optimizer = prepared(accelerator)
    for number in range(3):
        for param in model.parameters():
            param.data.clamp_(-0.25, 0.25)
        train(accelerator, model, optimizer, [number])


@pytest.mark.parametrize("setup", ["z0-bf16", "z1", "z2-bf16"])
def test_a_clamp_of_the_weights_is_kept(setup):
    assert_as_ddp(clamps_the_weights, setup)


def clips_in_every_way(accelerator):
    model, optimizer = prepared(accelerator)
    module = accelerator.unwrap_model(model)
    clips = [
        lambda: accelerator.clip_grad_norm_(model.parameters(), 0.01),
        lambda: accelerator.clip_grad_norm_(module.last.parameters(), 0.1, norm_type=1),
        lambda: accelerator.clip_grad_norm_([module.first.weight], max_norm=0.01, norm_type=math.inf),
        lambda: accelerator.clip_grad_value_(model.parameters(), 0.02),
        lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05),
        lambda: torch.nn.utils.clip_grad_value_(parameters=module.last.parameters(), clip_value=0.03),
    ]
    norms = []
    for number, clip in enumerate(clips):
        model.zero_grad()
        accelerator.backward(loss_of(model, number))
        norms.append(clip())
        optimizer.step()
    return norms


@pytest.mark.parametrize("setup", STAGES)
def test_the_loops_clip_wins_over_the_config(setup):
    assert_as_ddp(clips_in_every_way, setup, config={"gradient_clipping": 1e-4})


def large_gradients(accelerator, max_norm=None):
    model, optimizer = prepared(accelerator)
    for number in range(2):
        accelerator.backward(5 * loss_of(model, number))
        assert accelerator.clip_grad_norm_(model.parameters(), max_norm or math.inf) > 1
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.filterwarnings("error:.*gradient_clipping")
@pytest.mark.parametrize(("written", "applied"), [("auto", None), (None, None), (0, None), (1.0, 1.0)])
def test_only_a_written_threshold_applies(written, applied):
    config = {"gradient_clipping": written}
    assert_as_ddp(large_gradients, "z2", lambda ddp: large_gradients(ddp, applied), config=config)


@pytest.mark.parametrize("written", [None, 0.25])
def test_a_threshold_in_the_plugin(written):
    plugin = DeepSpeedPlugin(zero_stage=0, gradient_clipping=written)
    assert_as_ddp(large_gradients, "z0", lambda ddp: large_gradients(ddp, written), plugin=plugin)


def test_rank_0_logs_one_line():
    with runs.fresh_process(), mock.patch.object(logging.getLogger("dsdecouple"), "handle") as handle:
        accelerator = runs.make_accelerator("z1", {"gradient_clipping": 0.5}, gradient_accumulation_steps=3)
        train(accelerator, *prepared(accelerator))
        lines = [call.args[0].getMessage() for call in handle.call_args_list]
        assert len(lines) == accelerator.is_main_process
        for line in lines:
            assert all(part in line for part in ("threshold of 0.5", "divides it by 3", "the loop steps it"))


def edits_a_gradient(accelerator):
    model, optimizer = prepared(accelerator)
    weight = accelerator.unwrap_model(model).last.weight
    accelerator.backward(loss_of(model, 0))
    if runs.is_engine(model):
        seen = dsdecouple.engine_of(model).get_grad(weight)
        model.set_grad(weight, -3 * seen)
    else:
        seen = weight.grad.clone()
        weight.grad *= -3
    optimizer.step()
    return seen


@pytest.mark.parametrize("setup", ["z1", "z3"])
def test_the_engines_edits_count(setup):
    assert_as_ddp(edits_a_gradient, setup)


def edits_grad_after_unscaling(accelerator):
    model, optimizer = prepared(accelerator)
    weight, seen = accelerator.unwrap_model(model).first.weight, []
    for number in range(2):
        accelerator.backward(loss_of(model, number))
        accelerator.unscale_gradients()
        seen.append(weight.grad.clone())
        weight.grad.clamp_(-0.01, 0.01)
        optimizer.step()
        optimizer.zero_grad()
    return seen


def test_unscale_gradients_takes_the_scale_out_of_grad():
    assert_as_ddp(edits_grad_after_unscaling, "z0-fp16")


def calls_autograd_and_clips_the_groups(accelerator):
    model, optimizer = prepared(accelerator)
    torch.autograd.backward([loss_of(model, 0), model(runs.rows(1))], [None, runs.rows(2)[:, :1]])
    norm = torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
    optimizer.step()
    return norm


@pytest.mark.parametrize("setup", ["z0", "z2", "z3"])
def test_torchs_functions_on_what_the_optimizer_has(setup):
    assert_as_ddp(calls_autograd_and_clips_the_groups, setup)


def test_unscale_gradients_keeps_an_overflow_from_being_edited_away():
    with runs.fresh_process():
        accelerator = runs.make_accelerator("z0-fp16")
        model, optimizer = prepared(accelerator)
        accelerator.backward(1e6 * loss_of(model, 0))
        accelerator.unscale_gradients(optimizer)
        for param in filter(lambda param: param.requires_grad, model.parameters()):
            param.grad.nan_to_num_(0, 1, -1)
        optimizer.step()
        assert optimizer.step_was_skipped


def backward_arguments(accelerator):
    model, optimizer = prepared(accelerator)
    x = runs.rows(0).requires_grad_()
    loss = loss_of(model, x)
    accelerator.backward(loss, retain_graph=True, inputs=[x])
    accelerator.backward(loss, inputs=list(filter(lambda param: param.requires_grad, model.parameters())))
    optimizer.step()
    optimizer.zero_grad()
    accelerator.backward(model(runs.rows(1)), gradient=runs.rows(2)[:, :1])
    optimizer.step()
    optimizer.zero_grad()
    optimizer.step(lambda: accelerator.backward(loss_of(model, 3)))
    return x.grad


@pytest.mark.parametrize("setup", STAGES)
def test_backward_takes_torchs_arguments(setup):
    assert_as_ddp(backward_arguments, setup, gradient_accumulation_steps=2)


def test_inputs_by_name():
    def script(accelerator):
        model, optimizer = prepared(accelerator)
        named = {name: param for name, param in model.named_parameters() if param.requires_grad}
        is_ddp = accelerator.distributed_type != "DEEPSPEED"
        accelerator.backward(loss_of(model, 0), inputs=None if is_ddp else named)
        optimizer.step()

    assert_as_ddp(script, "z2")


@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch has no such argument")
def test_the_check_for_implicit_accumulation_is_refused():
    with runs.fresh_process():
        model, _ = prepared(runs.make_accelerator("z1"))
        with pytest.raises(dsdecouple.UnsupportedError, match="disallow_implicit_grad_accumulation"):
            loss_of(model, 0).backward(disallow_implicit_grad_accumulation=True)


def test_create_graph_is_refused():
    with runs.fresh_process():
        accelerator = runs.make_accelerator("z1")
        model, _ = prepared(accelerator)
        with pytest.raises(dsdecouple.UnsupportedError, match=r"torch\.autograd\.grad"):
            accelerator.backward(loss_of(model, 0), create_graph=True)


def meets_an_infinite_gradient(accelerator):
    model = runs.net()
    optimizer = models.sgd(model)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, models.decaying(optimizer))
    if runs.is_engine(model):
        train(
            accelerator, lambda x: model(x) * math.inf**accelerator.process_index, optimizer, [0], scheduler
        )
        assert optimizer.step_was_skipped
        assert accelerator.optimizer_step_was_skipped
    optimizer.step()  # With no gradient, which is not a skip.
    skipped = optimizer.step_was_skipped
    train(accelerator, model, optimizer, [1, 2], scheduler)
    return skipped, optimizer.step_was_skipped, scheduler.get_last_lr()


@pytest.mark.parametrize("setup", ["z0", "z2-fp16", "z3"])
def test_a_non_finite_step_is_skipped_with_its_schedule(setup):
    assert_as_ddp(meets_an_infinite_gradient, setup, config={"gradient_clipping": 1e3})


def accumulates_with_a_short_last_window(accelerator):
    model = runs.net()
    optimizer = models.sgd(model)
    model, optimizer, loader, scheduler = accelerator.prepare(
        model, optimizer, runs.loader(4), models.decaying(optimizer)
    )
    seen = []
    for x in (x for _ in range(2) for x in loader):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, x))
            if accelerator.sync_gradients:
                seen.append(accelerator.clip_grad_norm_(model.parameters(), 0.7))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        seen.append(scheduler.get_last_lr())
    assert not runs.is_engine(model) or (model.global_steps, model.lr_scheduler) == (
        len(seen) - 2 * len(loader),
        None,
    )
    return seen


@pytest.mark.parametrize("setup", [*STAGES, "z1-bf16-accum32", "z3-offload"])
def test_accumulate(setup):
    assert_as_ddp(accumulates_with_a_short_last_window, setup, gradient_accumulation_steps=3)


@pytest.mark.parametrize(
    "options",
    [
        {"dataloader_config": DataLoaderConfiguration(split_batches=True)},
        {"step_scheduler_with_optimizer": False},
    ],
)
def test_the_accelerators_scheduler_options(options):
    assert_as_ddp(accumulates_with_a_short_last_window, "z2", gradient_accumulation_steps=3, **options)


@pytest.mark.parametrize("configured", [None, 2])
def test_the_accelerators_accumulation_steps_win(configured):
    config = {"gas": configured, "train_batch_size": 4 * (configured or 1)}
    assert_as_ddp(accumulates_with_a_short_last_window, "z1", config=config, gradient_accumulation_steps=3)


def test_the_configs_accumulation_steps_apply_where_the_accelerator_has_none():
    def oracle(accelerator):
        accelerator.gradient_accumulation_steps = 3
        return accumulates_with_a_short_last_window(accelerator)

    assert_as_ddp(accumulates_with_a_short_last_window, "z1", oracle, config={"gas": 3})


def accumulates_by_hand(accelerator):
    model, optimizer = prepared(accelerator)
    contexts = [lambda: accelerator.no_sync(model), model.no_sync, contextlib.nullcontext]
    for steps, context in enumerate(contexts, 1):
        accelerator.gradient_accumulation_steps = steps
        for number in range(2):
            with context():
                accelerator.backward(loss_of(model, number))
        loss_of(model, 2).backward()  # Nothing divides this one.
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("setup", [*STAGES, "z2-fp16"])
def test_no_sync_and_accumulating_by_hand(setup):
    assert_as_ddp(accumulates_by_hand, setup, gradient_accumulation_steps=2)


@pytest.mark.parametrize("setup", ["z0", "z1"])
def test_no_sync_saves_the_communication(setup):
    with runs.fresh_process():
        accelerator = runs.make_accelerator(setup)
        model, optimizer = prepared(accelerator)
        with mock.patch("deepspeed.comm.all_reduce") as all_reduce, accelerator.no_sync(model):
            accelerator.backward(loss_of(model, 0))
        all_reduce.assert_not_called()
        assert model.grad_norm() > 0
        optimizer.zero_grad()


def test_the_engines_backward_divides_like_the_accelerators():
    def script(accelerator):
        model, optimizer = prepared(accelerator)
        (model if runs.is_engine(model) else accelerator).backward(loss_of(model, 0))
        optimizer.step()

    assert_as_ddp(script, "z2", gradient_accumulation_steps=4)
