"""Beyond its own share, a rank holds a few tensors while it saves, loads or averages weights."""

import functools
from unittest import mock

import pytest
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, WeightAveraging
from torch import nn

import dsdecouple
from benchmarks.loading import host_peak
from dsdecouple.backend import checkpoint_files
from dsdecouple.integrations.lightning import fp32_state_dict
from tests.harness import disks, models
from tests.harness.parity import assert_close, assert_identical
from tests.lightning_opt_in.modules import Regression
from tests.lightning_opt_in.running import fabric_for, loader, on_rank_0, state_of, trainer_for

pytestmark = pytest.mark.ranks(2)

WIDTH, DEPTH = 315, 12
LAYER = 4 * WIDTH * WIDTH
A_FEW_TENSORS = 4 * LAYER
CONFIG = {"zero": {"reduce_bucket_size": WIDTH * WIDTH}}


class Deep(LightningModule):
    """Its first half is frozen."""

    def __init__(self, optimizers=1):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))
        self.layers[: DEPTH // 2].requires_grad_(False)
        self.count, self.automatic_optimization = optimizers, False

    def training_step(self, x, _index):
        self.manual_backward(self.layers(x.repeat(1, WIDTH // 5).to(self.layers[0].bias.dtype)).mean())
        for optimizer in self.trainer.strategy._lightning_optimizers:
            optimizer.step()

    def validation_step(self, _x, _index):
        pass

    def configure_optimizers(self):
        return [models.plain_sgd(self.layers[DEPTH // 2 + at :: self.count]) for at in range(self.count)]


def peaks_of(owner, method):
    """A list that gets the peak of each call."""
    peaks, stock = [], getattr(owner, method)

    def measured(*args, **kwargs):
        results = []
        peaks.append(host_peak(lambda: results.append(stock(*args, **kwargs))))
        return results[0]

    setattr(owner, method, measured)
    return peaks


def in_order(state):
    return dict(sorted(state.items()))


@pytest.mark.parametrize(
    ("writer", "optimizers", "reader"),
    [("z0", 1, "z3"), ("z2", 1, "z3"), ("z3", 1, "z0"), ("z1-bf16-accum32", 1, "z3"), ("z2", 2, "z2")],
)
def test_validate_reads_one_tensor_at_a_time(writer, optimizers, reader, tmp_path):
    dsdecouple.enable("lightning")
    trainer, module = trainer_for(writer, config=CONFIG), models.seeded(lambda: Deep(optimizers))
    trainer.fit(module, loader(1))
    trainer.save_checkpoint(tmp_path)
    at_save = state_of(module)

    trainer, module = trainer_for(reader), models.seeded(Deep, 1)
    peaks = peaks_of(trainer.strategy, "load_checkpoint")
    trainer.validate(module, loader(1), ckpt_path=tmp_path, verbose=False)
    assert max(peaks) < A_FEW_TENSORS
    rounding = torch.bfloat16 if "bf16" in writer else torch.float32
    assert_identical({name: each.to(rounding).float() for name, each in state_of(module).items()}, at_save)


def test_a_resumed_run_reads_only_its_share(tmp_path):
    dsdecouple.enable("lightning")
    trainer, module = trainer_for("z2", config=CONFIG), models.seeded(Deep)
    trainer.fit(module, loader(1))
    trainer.save_checkpoint(tmp_path)

    trainer, resumed = trainer_for("z2", config=CONFIG), models.seeded(Deep, 1)
    peaks = peaks_of(trainer.strategy, "load_checkpoint")
    trainer.fit(resumed, loader(1), ckpt_path=tmp_path)
    masters = LAYER * DEPTH // 2 // 2
    assert max(peaks) < masters + A_FEW_TENSORS
    assert_identical(state_of(resumed), state_of(module))


def test_fabric_saves_and_loads_a_frozen_model_one_tensor_at_a_time(tmp_path):
    dsdecouple.enable("lightning")
    fabric, (first, second) = fabric_for("z3"), (models.seeded(Deep, seed).layers for seed in (0, 1))
    expected = [state_of(first), state_of(second)]
    on_rank_0(torch.save, second.state_dict(), tmp_path / "raw.pt")
    state = {"model": fabric.setup(first.requires_grad_(False))}

    assert host_peak(lambda: fabric.save(tmp_path / "run", state)) < A_FEW_TENSORS
    assert host_peak(lambda: fabric.load_raw(tmp_path / "raw.pt", state["model"])) < A_FEW_TENSORS
    assert_identical(state_of(first), expected[1])
    with disks.full_on_rank_0():  # In the midst of the gathers.
        fabric.save(tmp_path / "run", state)
    assert host_peak(lambda: fabric.load(tmp_path / "run", state)) < A_FEW_TENSORS
    assert_identical(state_of(first), expected[0])


def test_one_file_of_whole_weights_is_not_read_whole(tmp_path):
    dsdecouple.enable("lightning")
    module, trainer = models.seeded(Deep), trainer_for("ddp")
    trainer.validate(module, loader(1), verbose=False)
    trainer.save_checkpoint(tmp_path / "one.pt")

    trainer, loaded = trainer_for("z3", strategy_options={"load_full_weights": True}), models.seeded(Deep, 1)
    peaks = peaks_of(trainer.strategy, "load_checkpoint")
    trainer.validate(loaded, loader(1), ckpt_path=tmp_path / "one.pt", verbose=False)
    assert max(peaks) < A_FEW_TENSORS
    assert_identical(state_of(loaded), state_of(module))


@pytest.mark.parametrize("setup", ["z2-aligned", "z2-bf16-roundrobin", "z3-subgroups"])
def test_the_weights_are_those_of_deepspeeds_converter(setup, tmp_path):
    dsdecouple.enable("lightning")
    trainer = trainer_for(setup)
    trainer.fit(models.seeded(Regression), loader(1))
    trainer.save_checkpoint(tmp_path)
    expected = get_fp32_state_dict_from_zero_checkpoint(tmp_path, "checkpoint")
    actual = fp32_state_dict(tmp_path)
    assert_identical(in_order(actual), {name: each.float() for name, each in in_order(expected).items()})
    assert actual["net.tied.weight"] is actual["net.middle.weight"]


@pytest.mark.ranks(1)
def test_any_stretch_of_joined_partitions():
    parts = torch.arange(7).split([3, 0, 1, 3, 0])
    joined = checkpoint_files.Joined.of(parts)
    for start in range(8):
        for end in range(start, 8):
            assert joined.narrow(0, start, end - start).contiguous().tolist() == list(range(start, end))


@pytest.mark.parametrize("use_buffers", [True, False])
def test_an_average_is_made_bucket_by_bucket(use_buffers, tmp_path):
    class Counting(Deep):
        def __init__(self):
            super().__init__()
            self.register_buffer("batches", torch.zeros(()))

        def on_train_batch_start(self, *_):
            self.batches += 1

        def validation_step(self, x, _index):
            self.log("output", self.layers(x.repeat(1, WIDTH // 5)).sum() + self.batches, sync_dist=True)

    def run(setup):
        module = models.seeded(Counting)
        averager = (functools.partial(EMAWeightAveraging, decay=0.5) if use_buffers else WeightAveraging)(
            use_buffers=use_buffers
        )
        callbacks = [averager, ModelCheckpoint(tmp_path / setup)]
        trainer = trainer_for(setup, config=CONFIG, callbacks=callbacks, enable_checkpointing=True)
        updates, swaps = peaks_of(averager, "on_train_batch_end"), peaks_of(averager, "_swap_models")
        trainer.fit(module, loader(3), loader(1))
        results = [state_of(module), trainer.callback_metrics["output"].item()]
        trainer = trainer_for(setup)
        loads = peaks_of(trainer.strategy, "load_checkpoint")
        results += trainer.validate(Counting(), loader(1), callbacks[1].best_model_path, verbose=False)
        return results, max(updates + swaps + loads)

    dsdecouple.enable("lightning")
    with mock.patch("dsdecouple.integrations.core.buckets.BUCKET_BYTES", LAYER + 4 * WIDTH):
        (expected, _), (actual, peak) = run("averaging"), run("z3")
    assert_close(actual, expected, 1e-5)
    assert peak < A_FEW_TENSORS + LAYER  # A bucket, and the three terms of torch's formula.
