"""The callbacks' norms, read back from TensorBoard's event files, against plain PyTorch."""

import math

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import Trainer

import dsdecouple
from dsdecouple.callbacks import lightning, transformers
from tests.accelerate_opt_in import runs, test_trainer
from tests.activation.processes import run_python
from tests.blowups.test_skips import plant, skip_warnings
from tests.harness import models
from tests.harness.parity import assert_close
from tests.harness.setups import STAGES, device, tolerance_of
from tests.harness.traffic import Traffic
from tests.lightning_opt_in import modules, running

on_two_ranks = pytest.mark.ranks(2)


def scalars_in(folder, prefix):
    """By step and name."""
    dist.barrier()
    [events] = folder.rglob("events.out.tfevents.*")
    reader, found = EventAccumulator(str(events)).Reload(), {}
    for tag in (tag for tag in reader.Tags()["scalars"] if tag.startswith(prefix)):
        for event in reader.Scalars(tag):
            own = found.setdefault(event.step, {})
            assert tag.removeprefix(prefix) not in own
            own[tag.removeprefix(prefix)] = event.value
    return dict(sorted(found.items()))


def norms_in(module, scale=1.0):
    return {
        name: each.grad.norm().item() / scale
        for name, each in module.named_parameters()
        if each.grad is not None
    }


def in_layers(norms, *layers):
    return {
        layer: math.hypot(*(norms[name] for name in norms if name.startswith(f"{layer}.")))
        for layer in layers
    }


# The Trainer.


def trainer_norms(setup, folder, script=Trainer.train, kind=Trainer, **options):
    logs, _ = test_trainer.outcome(
        setup,
        folder,
        script=script,
        kind=kind,
        report_to="tensorboard",
        options=lambda _: {"callbacks": [transformers.GradNormLogger(**options)]},
    )
    assert len(logs) == 3  # The Trainer's own are all there.
    return scalars_in(folder / setup, "train/grad_norm/")


def seen_by_ddps_clip(folder):
    seen = {}

    def script(trainer):
        clip = trainer.accelerator.clip_grad_norm_

        def looking_first(*args):
            seen[trainer.state.global_step + 1] = norms_in(trainer.model)
            return clip(*args)

        trainer.accelerator.clip_grad_norm_ = looking_first
        trainer.train()

    test_trainer.outcome(runs.DDP, folder / "oracle", script=script)
    assert all(math.hypot(*norms.values()) > 0.3 for norms in seen.values())  # So each was clipped.
    return seen


@on_two_ranks
@pytest.mark.parametrize("setup", [runs.DDP, *STAGES])
def test_the_trainer_per_tensor(setup, tmp_path):
    norms = trainer_norms(setup, tmp_path, every=1, per="tensor")
    assert_close(norms, seen_by_ddps_clip(tmp_path), test_trainer.TOLERANCE)


@on_two_ranks
@pytest.mark.parametrize("setup", [runs.DDP, "z2"])
def test_the_trainer_per_layer_every_other_update(setup, tmp_path):
    expected = in_layers(seen_by_ddps_clip(tmp_path)[2], "model.embed_tokens", "model.layers.0", "model.norm")
    assert_close(trainer_norms(setup, tmp_path, every=2), {2: expected}, test_trainer.TOLERANCE)


@on_two_ranks
def test_one_inf_shows_in_its_layer_alone(tmp_path):
    def script(trainer):
        plant(trainer.model.model.norm.weight, lambda: trainer.state.global_step == 1)
        with skip_warnings():
            trainer.train()

    norms = trainer_norms("z3", tmp_path, script, test_trainer.OwnTrainingStep, every=1)
    faulty = [(step, name) for step in norms for name, norm in norms[step].items() if not math.isfinite(norm)]
    assert faulty == [(2, "model.norm")]


@on_two_ranks
@pytest.mark.parametrize(("setup", "extra"), [(runs.DDP, 0), ("z2", 1), ("z3", 1)])
def test_the_trainers_callback_takes_one_collective(setup, extra, tmp_path):
    def count(every):
        traffic = Traffic()

        def script(trainer):
            with traffic:
                trainer.train()

        test_trainer.outcome(
            setup,
            tmp_path,
            script=script,
            options=lambda _: {"callbacks": [transformers.GradNormLogger(every)]},
        )
        return len(traffic.collectives)

    assert count(2) - count(100) == extra


@on_two_ranks
def test_the_trainer_on_stock_deepspeed_is_refused(tmp_path):
    with pytest.raises(dsdecouple.UnsupportedError, match="needs the accelerate opt-in"):
        test_trainer.outcome(
            "z2", tmp_path, opt_in="engine", options=lambda _: {"callbacks": [transformers.GradNormLogger]}
        )


# Lightning.


def lightning_norms(setup, folder, make_module, callback, **options):
    dsdecouple.enable("lightning")
    module, logger = models.seeded(make_module), TensorBoardLogger(folder / setup, version=0)
    running.trainer_for(setup, logger=logger, callbacks=[callback], **options).fit(module, running.loader(6))
    return scalars_in(folder / setup, "grad_norm/"), module.seen


class LooksBeforeTheClip(modules.Regression):
    def configure_gradient_clipping(self, *args, **kwargs):
        self.seen.append(norms_in(self))
        super().configure_gradient_clipping(*args, **kwargs)


@on_two_ranks
@pytest.mark.parametrize("setup", [*STAGES, "z2-fp16"])
def test_lightning_per_tensor(setup, tmp_path):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
    callback = lightning.GradNormLogger(every=1, per="tensor")
    on_ddp, seen = lightning_norms("ddp", tmp_path, LooksBeforeTheClip, callback, **options)
    assert_close(on_ddp, dict(enumerate(seen)), 1e-5)
    norms, _ = lightning_norms(setup, tmp_path, LooksBeforeTheClip, callback, **options)
    assert_close(norms, on_ddp, tolerance_of(setup))


class GanThatLooks(modules.Gan):
    def clip_gradients(self, optimizer, *args):
        own = {
            name for name, param in self.named_parameters() if param.requires_grad and "unowned" not in name
        }
        self.seen.append({name: norm for name, norm in norms_in(self).items() if name in own})
        super().clip_gradients(optimizer, 0.1, "norm")


@on_two_ranks
@pytest.mark.parametrize("setup", ["z0", "z3"])
def test_lightning_with_two_optimizers_that_clip_by_hand(setup, tmp_path):
    callback = lightning.GradNormLogger(every=3, per="tensor")
    on_ddp, seen = lightning_norms("ddp", tmp_path, GanThatLooks, callback)
    assert_close(on_ddp, {step: seen[2 * step] | seen[2 * step + 1] for step in (2, 5)}, 1e-5)
    assert_close(lightning_norms(setup, tmp_path, GanThatLooks, callback)[0], on_ddp, 1e-5)


class ClipsAtOnce(modules.Manual):
    """As with Muon and AdamW, each layer has two optimizers."""

    def configure_optimizers(self):
        return [modules.sgd(group["params"]) for group in models.groups_of(self.net)]

    def training_step(self, x, _index):
        self.manual_backward(modules.error_of(self.net, x))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def on_after_backward(self):
        self.seen.append(in_layers(norms_in(self), "net.first", "net.middle", "net.last", "net.tied"))
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)


@on_two_ranks
@pytest.mark.parametrize("setup", ["ddp", "z0"])
def test_lightning_with_a_layer_that_two_optimizers_share(setup, tmp_path):
    norms, seen = lightning_norms(setup, tmp_path, ClipsAtOnce, lightning.GradNormLogger(every=6))
    assert_close(norms, {5: seen[5]}, 1e-5)


@on_two_ranks
@pytest.mark.parametrize("fused", [False, True])
def test_lightnings_grad_scaler_on_ddp_is_taken_out(fused, tmp_path):
    class WithAdam(modules.Regression):
        def on_after_backward(self):
            self.seen.append(
                in_layers(norms_in(self, 64.0), "net.first", "net.middle", "net.tied", "net.last")
            )

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=fused)

    plugin = MixedPrecision("16-mixed", device().type, torch.amp.GradScaler(device().type, init_scale=64.0))
    norms, seen = lightning_norms(
        "ddp", tmp_path, WithAdam, lightning.GradNormLogger(every=6), plugins=plugin, precision=None
    )
    assert_close(norms, {5: seen[5]}, 1e-5)


@on_two_ranks
def test_lightnings_callback_takes_one_collective():
    def count(every):
        trainer = running.trainer_for(
            "z2",
            callbacks=[lightning.GradNormLogger(every)],
            accumulate_grad_batches=2,
            gradient_clip_val=0.1,
        )
        with Traffic() as traffic:
            trainer.fit(models.seeded(modules.Regression), running.loader(4))
        return len(traffic.collectives)

    dsdecouple.enable("lightning")
    assert count(2) - count(100) == 1


@on_two_ranks
def test_lightning_on_stock_deepspeed_is_refused():
    trainer = running.trainer_for("z2", callbacks=[lightning.GradNormLogger()])
    with pytest.raises(dsdecouple.UnsupportedError, match="needs the lightning opt-in"):
        trainer.fit(modules.Regression(), running.loader(2))


def test_the_standalone_package_on_one_device_needs_no_deepspeed(tmp_path):
    run_python(
        f"""
        import sys

        import pytorch_lightning as pl
        from pytorch_lightning.demos.boring_classes import BoringModel

        from dsdecouple.callbacks.pytorch_lightning import GradNormLogger

        logger = pl.loggers.CSVLogger({str(tmp_path)!r}, name="", version=0)
        options = dict(accelerator="cpu", max_steps=2, logger=logger, enable_checkpointing=False)
        trainer = pl.Trainer(callbacks=GradNormLogger(2), **options)
        trainer.fit(BoringModel())
        assert "deepspeed" not in sys.modules
        """
    )
    assert (tmp_path / "version_0/metrics.csv").read_text().split()[0] == "grad_norm/layer,step"


@pytest.mark.parametrize("kind", [lightning.GradNormLogger, transformers.GradNormLogger])
@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"every": 0}, ValueError), ({"every": 0.5}, TypeError), ({"per": "block"}, ValueError)],
)
def test_bad_arguments_are_named(kind, arguments, error):
    with pytest.raises(error, match=f"^{next(iter(arguments))} must"):
        kind(**arguments)
