"""Each kind's state is saved and resumed."""

import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

import dsdecouple
from tests.harness import disks, models
from tests.harness.parity import assert_close, assert_identical, make_engine, stock, weights_of
from tests.optimizers import zoo
from tests.optimizers.twins import Twins, Unpadded, kind_of, loss_on, run, some_parts

on_two_ranks = pytest.mark.ranks(2)


def engine_with(name, setup, **options):
    return make_engine(setup, optimizer=zoo.make(name), scheduler=models.decaying, **options)


def in_stock(engine, numbers):
    for number in numbers:
        engine.backward(loss_on(engine, number))
        engine.step()


def model_weights(engine):
    with engine.keep_gathered():
        return {name: param.detach().cpu().clone() for name, param in engine.module.named_parameters()}


@on_two_ranks
@pytest.mark.parametrize(
    "setup", ["z0-bf16", "z1-bf16-accum32", "z2-fp16-growing", "z2-offload", "z3-bf16-subgroups"]
)
@pytest.mark.parametrize("name", ["NAdam", *zoo.ONE_OF_EACH, "Muon and AdamW"])
def test_a_resumed_run_has_the_same_bits(name, setup, tmp_path):
    engine = engine_with(name, setup)
    run(engine, range(3), some_parts)
    engine.save_checkpoint(tmp_path)
    saved = weights_of(engine)
    run(engine, range(3, 6), some_parts)
    expected = weights_of(engine)

    for resumed in (engine_with(name, setup, seed=1), engine):
        resumed.load_checkpoint(tmp_path)
        run(resumed, range(3, 6), some_parts)
        assert_identical(weights_of(resumed), expected)
    if setup[1] in "23":
        converted = get_fp32_state_dict_from_zero_checkpoint(tmp_path)
        assert_identical({name: converted[name].float() for name in saved}, saved)


@on_two_ranks
@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3"])
def test_a_run_that_was_saved_for_evaluation_goes_back_to_training(setup, tmp_path):
    engine, resumed = engine_with("schedule-free", setup), engine_with("schedule-free", setup, seed=1)
    run(engine, range(3))
    engine.optimizer.eval()
    engine.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    for each in (engine, resumed):
        each.basic_optimizer.train()
        run(each, range(3, 5))
    assert_identical(weights_of(resumed), weights_of(engine))


@on_two_ranks
@pytest.mark.parametrize("setup", ["z0-bf16", "z2", "z3"])
@pytest.mark.parametrize("name", ["Adam", "Lion"])
def test_stock_resumes_an_elementwise_optimizer(name, setup, tmp_path):
    engine = engine_with(name, setup)
    run(engine, range(4), some_parts)
    engine.save_checkpoint(tmp_path)
    start = weights_of(engine)
    with engine.gathered_optimizer_state():
        states = [own for key, own in engine.basic_optimizer.state.items() if key in engine.param_names]
        for state in states if name == "Adam" and setup != "z0-bf16" else ():
            state["step"].fill_(3)  # Stock has one count for a group: the highest.
    run(engine, [4])
    expected = {name: weight - start[name] for name, weight in weights_of(engine).items()}
    with stock():
        resumed = engine_with(name, setup, seed=1, gradient_clipping=4.0)
        resumed.load_checkpoint(tmp_path)
        in_stock(resumed, [4])
        changes = {name: weight - start[name] for name, weight in weights_of(resumed).items()}
    assert_close(changes, expected, 1e-2 if "bf16" in setup else 1e-4)


@on_two_ranks
@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_stock_fails_on_the_other_kinds_and_does_not_start_afresh(setup, tmp_path):
    engine = engine_with("Adafactor", setup)
    run(engine, [0])
    engine.save_checkpoint(tmp_path)
    with stock(), pytest.raises(ValueError, match="different number of parameter groups"):
        engine_with("Adafactor", setup).load_checkpoint(tmp_path)


@on_two_ranks
# In fp32, ZeRO-3's phases hand over a view where stock copies, and torch.dot rounds by alignment.
@pytest.mark.parametrize("setup", ["z2", "z3-bf16-subgroups"])
@pytest.mark.parametrize("name", ["Adafactor", "Prodigy"])
@pytest.mark.parametrize("is_started", [False, True])
def test_a_flat_state_goes_on_as_it_was_with_a_warning(name, setup, is_started, tmp_path):
    """The first release saved DeepSpeed's own state, and stepped it as stock does."""
    with stock():
        engine = engine_with(name, setup, model=Unpadded)
        in_stock(engine, range(2))
        engine.save_checkpoint(tmp_path)
        in_stock(engine, range(2, 4))
        expected = weights_of(engine)
        engine.destroy()
    resumed = engine_with(name, setup, model=Unpadded, seed=1)
    if is_started:
        resumed.start_phases()

    def resume():
        resumed.load_checkpoint(tmp_path)
        resumed.start_phases()
        in_stock(resumed, range(2, 4))

    with pytest.warns(
        UserWarning, match=f"{name} needs whole tensors, but already has a state for ZeRO's flat"
    ):
        resume()
    assert_identical(weights_of(resumed), expected)


@on_two_ranks
def test_a_clip_inside_the_step_of_a_flat_state_stays_torchs():
    class Clipping(torch.optim.AdamW):
        def step(self, closure=None):
            for group in self.param_groups:
                torch.nn.utils.clip_grad_norm_(group["params"], 0.1)
            super().step()

    def optimizer(model):
        return Clipping(model.parameters(), lr=0.01, eps=0.1)

    with stock():
        engine = make_engine("z2", optimizer=optimizer)
        in_stock(engine, range(3))
        expected = weights_of(engine)
        engine.destroy()
    engine = make_engine("z2", optimizer=optimizer)
    in_stock(engine, [0])
    engine.start_phases()
    in_stock(engine, [1, 2])
    assert_identical(weights_of(engine), expected)


@on_two_ranks
@pytest.mark.parametrize("name", ["Adafactor", "Prodigy"])
def test_a_failed_save_loses_nothing(name, tmp_path):
    engine, twin = engine_with(name, "z3"), engine_with(name, "z3")
    for each in (engine, twin):
        run(each, range(2))
    engine.save_checkpoint(tmp_path)
    saved = weights_of(engine)
    run(engine, [2])
    assert disks.fails_at(lambda: engine.save_checkpoint(tmp_path), 1, 2)
    run(engine, [3])
    run(twin, [2, 3])
    assert_identical(weights_of(engine), weights_of(twin))
    engine.load_checkpoint(tmp_path)
    assert_identical(weights_of(engine), saved)
    run(engine, [2, 3])
    assert_identical(weights_of(engine), weights_of(twin))


@on_two_ranks
def test_checkpoints_that_do_not_fit(tmp_path):
    engine = engine_with("Adafactor", "z2")
    for tag in ("old", "new"):
        run(engine, [0])
        engine.save_checkpoint(tmp_path, tag)
    with pytest.raises(dsdecouple.DecoupleError, match="state of Adafactor, and this optimizer is Adam"):
        engine_with("Adam", "z2").load_checkpoint(tmp_path)
    fresh = engine_with("Adam", "z2", seed=1)
    fresh.load_checkpoint(tmp_path, load_optimizer_states=False, load_lr_scheduler_states=False)
    assert_identical(weights_of(fresh), weights_of(engine))

    saved = engine.optimizer.state_dict()
    saved["dsdecouple_state"]["version"] += 1
    with pytest.raises(dsdecouple.DecoupleError, match="later release"):
        engine.optimizer.load_state_dict([saved] * 2)

    dist.barrier()
    if dist.get_rank() == 0:
        shutil.copy(next((tmp_path / "old").glob("zero_pp_rank_1_*")), tmp_path / "new")
    dist.barrier()
    with pytest.raises(dsdecouple.DecoupleError, match="from different updates"):
        engine.load_checkpoint(tmp_path, "new")


@on_two_ranks
def test_a_kind_can_be_raised_at_a_resume(tmp_path):
    engine, resumed = engine_with("Adafactor", "z3"), engine_with("Adafactor", "z3", seed=1)
    run(engine, range(2))
    engine.save_checkpoint(tmp_path)
    dsdecouple.set_optimizer_kind(resumed.basic_optimizer, "global")
    resumed.load_checkpoint(tmp_path)
    for each in (engine, resumed):
        run(each, range(2, 4))
    assert kind_of(resumed) == "global"
    assert_close(weights_of(resumed), weights_of(engine), 1e-6)


@on_two_ranks
@pytest.mark.parametrize("setup", ["z2", "z3-bf16-subgroups"])
@pytest.mark.parametrize("kind", ["per_tensor", "global"])
def test_an_elementwise_state_resumes_as_a_higher_kind(kind, setup, tmp_path):
    """That is the remedy for an optimizer that has changed its ways."""
    twins = Twins(setup, zoo.of_groups(zoo.Switching)).train(range(3), some_parts)
    twins.engine.save_checkpoint(tmp_path)
    twins.engine = make_engine(setup, optimizer=zoo.of_groups(zoo.Switching), seed=1)
    dsdecouple.set_optimizer_kind(twins.engine.basic_optimizer, kind)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*flat shards")
        twins.engine.load_checkpoint(tmp_path)
    for optimizer in twins.optimizers:
        optimizer.param_groups[0]["normalize"] = True
    twins.train(range(3, 6)).check()
    assert kind_of(twins.engine) == kind


@on_two_ranks
def test_a_state_of_strided_tensors_resumes(tmp_path):
    engine, resumed = (engine_with("sliced Prodigy", "z2", seed=seed) for seed in range(2))
    run(engine, range(2))
    engine.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    for each in (engine, resumed):
        run(each, range(2, 4))
    assert_close(weights_of(resumed), weights_of(engine), 1e-6)


def save_and_go_on(name, setup, folder):
    engine = engine_with(name, setup)
    run(engine, range(3), some_parts)
    engine.save_checkpoint(folder)
    saved = weights_of(engine), model_weights(engine), engine.optimizer.loss_scale if "fp16" in setup else 1
    run(engine, range(3, 6), some_parts)
    expected = weights_of(engine)
    if dist.get_rank() == 0:
        torch.save((*saved, expected), folder / "expected.pt")


def resume(name, setup, folder):
    start, of_model, scale, expected = torch.load(folder / "expected.pt")
    engine = engine_with(name, setup, seed=1)
    engine.load_checkpoint(folder)
    assert_identical(weights_of(engine), start)
    assert_identical(model_weights(engine), of_model)
    assert (engine.global_steps, engine.optimizer.loss_scale if "fp16" in setup else 1) == (3, scale)
    run(engine, range(3, 6), some_parts)
    changes = [{key: each[key] - start[key] for key in start} for each in (weights_of(engine), expected)]
    assert_close(*changes, 4e-2 if "16" in setup else zoo.tolerance_of(name))


@pytest.mark.parametrize(
    ("name", "setup", "before", "after"),
    [
        *(("Adafactor", setup, 2, 3) for setup in ("z1-bf16-accum32", "z2-fp16-growing", "z3-subgroups")),
        *(("Muon and AdamW", setup, 3, 1) for setup in ("z1", "z2-offload", "z3-persistent")),
        *(("Prodigy", setup, 3, 2) for setup in ("z2-fp16-growing", "z2-aligned", "z3-offload")),
    ],
)
def test_another_number_of_ranks(name, setup, before, after, on_ranks, tmp_path):
    on_ranks(before, save_and_go_on, name=name, setup=setup, folder=tmp_path)
    on_ranks(after, resume, name=name, setup=setup, folder=tmp_path)


@pytest.mark.ranks(3, timeout=40)
@pytest.mark.parametrize("name", ["Adam", *zoo.ONE_OF_EACH])
def test_ranks_that_load_in_turn(name, tmp_path):
    in_turn = {"zero": {"pipeline_loading_checkpoint": True}}
    engine, resumed = (engine_with(name, "z3", seed=seed, **in_turn) for seed in range(2))
    run(engine, range(3), some_parts)
    engine.save_checkpoint(tmp_path)
    if name == "Adafactor":  # Each rank gets its turn to raise.
        with pytest.raises(dsdecouple.DecoupleError, match="this optimizer is Adam"):
            engine_with("Adam", "z3", **in_turn).load_checkpoint(tmp_path)
    for each in (resumed, engine):
        each.load_checkpoint(tmp_path)
        run(each, range(3, 5))
    assert_identical(weights_of(resumed), weights_of(engine))
