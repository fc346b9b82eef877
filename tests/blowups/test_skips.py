"""A skipped update says when it was, and which tensors were not finite before any clip."""

import contextlib
import math
import warnings

import pytest
import torch
import torch.distributed as dist

import dsdecouple
from tests.accelerate_opt_in import runs, test_trainer
from tests.dot_grads.loops import trained
from tests.harness import models
from tests.harness.parity import backward_on, loss_on, make_engine, stock, update
from tests.harness.setups import BASIC, FP16, STAGES
from tests.harness.traffic import Traffic
from tests.lightning_opt_in import modules, running

pytestmark = pytest.mark.ranks(2)


def plant(param, when=lambda: True, value=math.inf):
    """In one element of the gradient, on the last rank only."""

    def hook(grad):
        if when() and dist.get_rank() == dist.get_world_size() - 1:
            grad = grad.clone()
            grad.view(-1)[0] = value
        return grad

    return param.register_hook(hook)


@contextlib.contextmanager
def skip_warnings():
    """Fills the list with rank 0's. No other rank may have any."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    own = [[str(each.message) for each in caught if "skipped the update" in str(each.message)]]
    assert dist.get_rank() == 0 or own == [[]]
    dist.broadcast_object_list(own)
    found += own[0]


def in_gathered_grads(engine):
    with engine.gathered_grads():
        torch.nn.utils.clip_grad_norm_(engine.module.parameters(), 1.0)


def by_hand(engine):
    grads = [param.grad for param in engine.module.parameters() if param.grad is not None]
    norm = torch.nn.utils.get_total_norm(grads)
    for grad in grads:
        grad.div_(norm)


CLIPS = {
    "none": lambda engine: None,
    "norm": lambda engine: engine.clip_grad_norm_(1.0),
    "joint": lambda engine: dsdecouple.clip_grad_norm_([engine.module, outside()], 1.0),
    "gathered": in_gathered_grads,
    "by hand": by_hand,
}


def outside():
    tensor = torch.ones(2, requires_grad=True)
    tensor.grad = torch.ones(2)
    return tensor


@pytest.mark.parametrize(
    ("setup", "clip", "value"),
    [
        *((setup, "norm", math.inf) for setup in [*BASIC, *FP16, "z2-offload", "z3-bf16-offload"]),
        *((setup, clip, math.nan) for setup in ["z0", "z2", "z3-fp16"] for clip in CLIPS),
    ],
)
def test_the_step_and_the_names(setup, clip, value):
    if clip == "by hand":
        dsdecouple.enable("grads")
    engine = make_engine(setup, gas=2)
    for param in (engine.module.tied.bias, engine.module.first.weight):
        plant(param, lambda: number == 2, value)
    with skip_warnings() as messages:
        for number in range(6):
            assert (engine.last_skipped_update() is None) == (number < 4)
            backward_on(engine, number)
            if engine.accumulation_boundary():
                CLIPS[clip](engine)
                assert engine.optimizer_step() == (number != 3)
                engine.zero_grad()
    scale = 128.0 if "fp16" in setup else 1.0
    assert engine.last_skipped_update() == dsdecouple.SkippedUpdate(
        2, ("first.weight", "tied.bias"), 1, scale
    )
    [message] = messages
    assert "at step 2" in message
    assert "2 of 7 tensors: first.weight, tied.bias." in message


@pytest.mark.parametrize("setup", [*FP16, "z2-fp16-offload", "z3-fp16-offload", "z2-bf16", "z3-bf16"])
def test_a_stock_loop_names_what_stock_skips(setup):
    def train():
        engine = make_engine(setup, gradient_clipping=1.0)
        plant(engine.module.last.weight, lambda: number == 1)
        for number in range(2):
            backward_on(engine, number)
            engine.step()
        return engine

    with stock():
        is_skipped = train().skipped_steps == 1
    with skip_warnings() as messages:
        skip = train().last_skipped_update()
    assert is_skipped or "bf16" in setup
    assert len(messages) == is_skipped
    assert (skip and (skip.step, skip.names)) == ((2, ("last.weight",)) if is_skipped else None)


def test_an_engine_that_a_joint_clip_has_spoiled_says_so():
    sound, faulty = make_engine("z2"), make_engine("z3")
    plant(faulty.module.last.bias, value=math.nan)
    with skip_warnings() as messages:
        dsdecouple.backward(loss_on(sound, 0) + loss_on(faulty, 0))
        dsdecouple.clip_grad_norm_([sound, faulty], 1.0)
        assert not sound.optimizer_step()
        assert not faulty.optimizer_step()
    assert [each.last_skipped_update().names for each in (sound, faulty)] == [(), ("last.bias",)]
    assert "clipped together" in messages[0]


@pytest.mark.parametrize("setup", ["z0", "z2"])
def test_a_gradient_that_the_loop_has_mended_is_no_skip_and_names_nothing_later(setup):
    engine = make_engine(setup)
    planted = plant(engine.module.last.bias)
    backward_on(engine, 0)
    assert not engine.grad_norm().isfinite()
    engine.set_grad(engine.module.last.bias, None)
    assert engine.optimizer_step()
    assert engine.last_skipped_update() is None
    planted.remove()
    plant(engine.module.first.bias)
    backward_on(engine, 1)
    with skip_warnings():
        assert not engine.optimizer_step()
    assert engine.last_skipped_update().names == ("first.bias",)


@pytest.mark.parametrize("setup", ["z0", "z2", "z3-fp16"])
@pytest.mark.parametrize(
    ("between", "names"),
    [
        ("read", ("first.weight", "last.weight")),
        ("mend", ("last.weight",)),
        ("skip and zero", ("last.weight",)),
        ("clip", ("first.weight",)),
    ],
)
def test_a_further_backward(between, names, setup):
    dsdecouple.enable("grads")
    engine = make_engine(setup)
    planted = plant(engine.module.first.weight, value=math.nan)
    backward_on(engine, 0)
    with skip_warnings():
        if between in ("clip", "skip and zero"):
            engine.clip_grad_norm_(1.0)
        if between == "skip and zero":
            assert not engine.optimizer_step()
        if between in ("mend", "skip and zero"):
            for param in trained(engine).values():
                param.grad.nan_to_num_(0)
        planted.remove()
        plant(engine.module.last.weight)
        backward_on(engine, 1)
        assert not engine.optimizer_step()
    assert engine.last_skipped_update().names == names


def test_warnings_thin_out_and_say_that_every_update_is_skipped():
    engine = make_engine("z2")
    plant(engine.module.last.bias)
    with skip_warnings() as messages:
        for number in range(20):
            backward_on(engine, number)
            update(engine, 1.0)
    assert [message.split("at step ")[1].split(".")[0] for message in messages] == ["1", "2", "4", "8", "16"]
    assert "Every update has been skipped since step 1" in messages[-1]
    assert engine.last_skipped_update().in_a_row == 20


@pytest.mark.parametrize("setup", ["z0-fp16", "z2-fp16", "z3-autocast16"])
@pytest.mark.parametrize("loop", ["phases", "step"])
def test_a_dynamic_loss_scale_is_quiet_until_it_cannot_help(loop, setup):
    dynamic = {"fp16": {"enabled": True, "initial_scale_power": 22, "hysteresis": 1}}
    engine = make_engine(setup, **dynamic if "fp16" in setup else {})
    if "autocast" in setup:
        scaler = engine.optimizer.torch_autocast_gradscaler
        scaler.load_state_dict({**scaler.state_dict(), "scale": 2.0**22, "growth_interval": 1000})

    def train(updates):
        with skip_warnings() as messages:
            for number in range(updates):
                backward_on(engine, number % 2)
                (update if loop == "phases" else type(engine).step)(engine)
        return messages

    assert train(14) == []
    assert 3 < engine.last_skipped_update().step < 14
    plant(engine.module.last.bias)
    first, *_ = train(11)
    assert "last.bias" in first
    assert "Every update has been skipped since step 15, and the loss scale is at" in first


@pytest.mark.parametrize("setup", ["z0", "z2-fp16", "z3-bf16"])
def test_only_a_skipped_update_looks_for_names(setup):
    def work(engine):
        backward_on(engine, 0)
        with Traffic() as traffic:
            update(engine, 1.0)
        return [size for _, size in traffic.reductions]

    small, large = (
        make_engine(setup, optimizer=lambda model, n=n: modules.sgd([*model.parameters()][:n]))
        for n in (2, 9)
    )
    for engine in (small, large):
        work(engine)
    assert len(work(small)) == len(work(large)) == (2 if setup == "z0" else 1)
    plant(large.module.last.bias)
    with skip_warnings():
        assert len(work(large)) > len(work(small))


@pytest.mark.parametrize("setup", STAGES)
def test_in_the_trainer(setup, tmp_path):
    def script(trainer):
        plant(trainer.model.model.layers[0].mlp.up_proj.weight, lambda: trainer.state.global_step == 1)
        with skip_warnings() as messages:
            trainer.train()
        [message] = messages
        assert "at step 2" in message
        assert "tensors: model.layers.0.mlp.up_proj.weight." in message
        assert dsdecouple.engine_of(trainer.model).last_skipped_update().step == 2

    test_trainer.outcome(setup, tmp_path, script=script)


@pytest.mark.parametrize("setup", ["z1", "z3"])
def test_in_lightning_with_two_optimizers(setup):
    dsdecouple.enable("lightning")
    module = models.seeded(modules.Gan)
    plant(module.generator.last.weight, lambda: module.batches == 2)
    with skip_warnings() as messages:
        running.trainer_for(setup).fit(module, running.loader(3))
    [message] = messages
    assert "at step 2" in message
    assert "tensors: generator.last.weight." in message


def test_an_optimizer_outside_any_engine_warns_too():
    def script(accelerator):
        model, _ = runs.prepared(accelerator)
        gain = torch.ones(1, device=accelerator.device, requires_grad=True)
        optimizer = accelerator.prepare(torch.optim.SGD([gain], lr=0.1))
        accelerator.backward(runs.loss_of(model, 0) + gain.sum() * math.inf)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer.step()
        assert sum("skipped an update of SGD" in str(each.message) for each in caught) == (
            dist.get_rank() == 0
        )
        assert gain.item() == 1

    runs.run(script, "z2")
