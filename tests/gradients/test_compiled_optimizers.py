"""DeepSpeed's own Adams, which it compiles on first use. The reference takes torch's."""

import gc
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

from dsdecouple import UnsupportedError
from dsdecouple.requirements import is_before
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.test_user_optimizer import with_moments
from tests.gradients import loops
from tests.gradients.test_moved_buffers import all_trained, offloaded
from tests.harness import models
from tests.harness.ops import CAN_COMPILE, compile_quickly
from tests.harness.parity import (
    assert_close,
    assert_same_changes,
    backward_on,
    make_engine,
    make_reference,
    update,
    weights_of,
)
from tests.harness.setups import tolerance_of
from tests.optimizers.twins import Twins, kind_of, some_parts
from tests.phases import loops as orders

pytestmark = [
    pytest.mark.ranks(2, timeout=400),
    pytest.mark.skipif(not CAN_COMPILE, reason="needs c++ and ninja"),
]


@pytest.mark.parametrize(
    ("kind", "setup"),
    [
        *((DeepSpeedCPUAdam, f"{setup}-offload") for setup in ("z1", "z2-bf16", "z3", "z3-fp16-growing")),
        *((FusedAdam, setup) for setup in ("z0-bf16", "z0-fp16-growing")),
    ],
)
def test_orders_and_edits(kind, setup):
    compile_quickly(FusedAdamBuilder if kind is FusedAdam else CPUAdamBuilder)

    def optimizer(model):
        return kind(models.groups_of(model), lr=0.01, eps=1e-2)

    def parts_that_miss_different_updates(engine):
        module = engine.module
        for number, part in enumerate([module.first, module.first, module.last, module, module.tied, module]):
            backward_on(engine, number, inputs=part)
            update(engine)

    for loop in (
        orders.all_four_phases,
        orders.short_window,
        orders.nan_batch,
        orders.no_zero_grad,
        loops.reads_everywhere,
        loops.edits_everywhere,
        parts_that_miss_different_updates,
    ):
        reference = make_reference(setup, gas=2, optimizer=models.adamw)
        engine = make_engine(setup, gas=2, optimizer=optimizer)
        assert isinstance(engine.basic_optimizer, kind)
        assert not isinstance(engine.optimizer, torch.optim.Optimizer)
        start = weights_of(reference)
        assert_close(loop(engine), loop(reference), tolerance_of(setup), loop.__name__)
        assert_same_changes(engine, reference, start, tolerance_of(setup))
        engine.destroy()


@pytest.mark.skipif(is_before("0.20.2"), reason="that release's CPUAdam takes no factor")
@pytest.mark.parametrize("copies_back", [False, True])
def test_cpu_adam_applies_the_clip_as_it_reads_the_gradient(copies_back):
    compile_quickly(CPUAdamBuilder)
    setup = "z3-bf16-offload"
    reference = make_reference(setup, optimizer=models.adamw)
    engine = make_engine(
        setup, optimizer=lambda model: DeepSpeedCPUAdam(models.groups_of(model), lr=0.01, eps=1e-2)
    )
    start, wrapper = weights_of(reference), engine.optimizer
    step, copy = wrapper._optimizer_step, wrapper._reassign_or_swap_out_partitioned_parameters

    def step_and_copy(position, factor):  # DeepSpeed's own needs a GPU, and a kernel with AVX-512.
        step(position, grad_scale=factor)
        copy(position)

    with (
        mock.patch.object(wrapper, "_can_copy_back_from_cpu_adam", return_value=copies_back),
        mock.patch.object(wrapper, "_cpu_adam_step_and_copy_back", step_and_copy),
        mock.patch.object(wrapper, "_reassign_or_swap_out_partitioned_parameters", wraps=copy) as copies,
        mock.patch.object(wrapper, "_optimizer_step", wraps=step) as steps,
    ):
        for number in range(3):
            for each in (engine, reference):
                backward_on(each, number)
                assert update(each, 0.1)[0] > 0.1
    assert copies.call_count == (0 if copies_back else 3 * len(wrapper.fp16_groups))
    assert [call.kwargs["grad_scale"] < 1 for call in steps.mock_calls] == [True] * copies.call_count
    assert_same_changes(engine, reference, start, tolerance_of(setup))
    masters = weights_of(engine)
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        for name, param in engine.module.named_parameters():
            assert torch.equal(param.cpu(), masters[name].bfloat16()), name


@pytest.mark.parametrize("setup", ["z2-offload", "z3-bf16-offload"])
def test_a_subclass_is_probed_and_outlives_its_copies(setup):
    compile_quickly(CPUAdamBuilder)
    mine = type("Mine", (DeepSpeedCPUAdam,), {})
    twins = Twins(setup, lambda model: mine(models.groups_of(model), lr=0.01, eps=1e-2))
    gc.collect()
    assert kind_of(twins.engine) == "elementwise"
    twins.train(range(5), some_parts).check()


def assert_as_ddp_with_a_partial_offload(script, setup):
    compile_quickly(CPUAdamBuilder)

    def keeping_half_on_the_device(optimizer, *args, stock=Stage3.initialize_optimizer_states):
        stock(optimizer, *args)
        if runs.ON_CPU:  # DeepSpeed tells the two halves apart by the name of their device.
            optimizer.subgroup_to_device.update(
                dict.fromkeys(list(optimizer.subgroup_to_device)[1::2], "cpu:0")
            )

    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": False, "ratio": 0.5}}
    with mock.patch.object(Stage3, "initialize_optimizer_states", keeping_half_on_the_device):
        runs.assert_as_ddp(script, setup, config={"zero": offload, "zero_force_ds_cpu_optimizer": True})


def test_a_partial_offload_keeps_the_moments_from_before_prepare():
    def script(accelerator):  # With betas that DeepSpeedCPUAdam's floats hold exactly.
        with_moments(
            accelerator, lambda model: torch.optim.AdamW(models.groups_of(model), 0.01, betas=(0.75, 0.875))
        )

    assert_as_ddp_with_a_partial_offload(script, "z3")


def test_a_partial_offload_keeps_l2_decay_and_the_schedule():
    def script(accelerator):
        model = runs.net()
        optimizer = torch.optim.Adam(
            model.parameters(), 0.01, betas=(0.75, 0.875), eps=1e-2, weight_decay=0.5
        )
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, models.decaying(optimizer))
        runs.train(accelerator, model, optimizer, scheduler=scheduler)

    assert_as_ddp_with_a_partial_offload(script, "z3-subgroups")


def test_a_clip_outlasts_an_offload_of_every_state():
    compile_quickly(FusedAdamBuilder)
    reference = make_reference("z3", model=all_trained, optimizer=models.adamw)
    engine = make_engine(
        "z3", model=all_trained, optimizer=lambda model: FusedAdam(models.groups_of(model), lr=0.01, eps=1e-2)
    )
    start = weights_of(reference)
    for each in (reference, engine):
        for number in range(2):
            backward_on(each, number)
            each.clip_grad_norm_(0.05)
            with offloaded(
                each, "optim_states", "hp_params", "lp_params", "lp_grads", "contiguous_grad_buffer"
            ):
                pass
            each.optimizer_step()
            each.zero_grad()
    assert_same_changes(engine, reference, start, tolerance_of("z3"))


@pytest.mark.parametrize("setup", ["z2", "z2-offload"])
def test_fused_adam_keeps_the_moments_of_its_steps_before_prepare(setup):
    """It counts those steps in the last tensor of each group alone."""
    compile_quickly(FusedAdamBuilder)
    compile_quickly(CPUAdamBuilder)

    def script(accelerator):
        model = runs.net().to(accelerator.device)
        optimizer = FusedAdam(models.groups_of(model), lr=0.01, betas=(0.75, 0.875), eps=1e-2)
        for number in range(2):
            runs.loss_of(model, models.global_batch(number).to(accelerator.device)).backward()
            optimizer.step()
            optimizer.zero_grad()
        runs.train(accelerator, *accelerator.prepare(model, optimizer))

    runs.assert_as_ddp(script, setup, config={"zero_force_ds_cpu_optimizer": True})


def test_a_partial_offload_without_bias_correction_is_refused():
    """A newer DeepSpeed does so itself. The half on the device would be stepped with it."""
    compile_quickly(CPUAdamBuilder)
    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": False, "ratio": 0.5}}

    def optimizer(model):
        return DeepSpeedCPUAdam(model.parameters(), bias_correction=False)

    with pytest.raises((UnsupportedError, ValueError), match=r"bias.correction"):
        make_engine("z3", optimizer=optimizer, zero=offload).start_phases()
