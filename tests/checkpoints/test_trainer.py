"""The Hugging Face Trainer's checkpoints, which it writes to a staging folder without knowing."""

import json
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback

from dsdecouple import DecoupleError
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.test_trainer import TOLERANCE, language_model, make_trainer, texts
from tests.checkpoints.test_replacing import names_in
from tests.checkpoints.writers import WRITERS, Bigrams
from tests.harness import disks, models
from tests.harness.parity import assert_close
from tests.lightning_opt_in.running import on_rank_0

pytestmark = runs.on_two_ranks
EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}
JOB = WRITERS["trainer-run-again"]


@pytest.mark.parametrize("best", [1, 3])
def test_the_best_checkpoint_the_limit_and_the_push_are_as_on_ddp(best, tmp_path):
    class Scoring(Trainer):
        def evaluate(self, *args, **kwargs):
            return {"eval_loss": abs(self.state.global_step - best)}

        def _push_from_checkpoint(self, checkpoint_folder):
            self.seen.append(("push", *self.look_at(checkpoint_folder)))

        def look_at(self, folder):
            dist.barrier()
            state = json.loads(Path(folder, "trainer_state.json").read_text())
            dist.barrier()
            paths = (folder, state["best_model_checkpoint"], self.state.best_model_checkpoint)
            return [Path(path).relative_to(self.args.output_dir) for path in paths]

    def outcome(setup):
        class Looking(TrainerCallback):
            def on_save(self, args, state, control, **kwargs):
                looked = trainer.look_at(f"{args.output_dir}/checkpoint-{state.global_step}")
                trainer.seen.append((*looked, sorted(each.name for each in Path(args.output_dir).iterdir())))

        with runs.fresh_process():
            trainer = make_trainer(
                setup,
                tmp_path,
                models.seeded(language_model),
                Scoring,
                options=lambda _: {"eval_dataset": texts(), "callbacks": [Looking]},
                **EVERY_STEP,
                eval_strategy="steps",
                eval_steps=1,
                save_total_limit=1,
                load_best_model_at_end=True,
            )
            trainer.seen, trainer.args.push_to_hub = [], True
            trainer.train()
            return trainer.seen, runs.weights(trainer.model_wrapped)

    assert_close(outcome("z2"), outcome(runs.DDP), TOLERANCE)


def test_a_resume_takes_the_newest_whole_checkpoint(tmp_path):
    class Start(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            starts.append(state.global_step)

    def resume(checkpoint=True):
        with runs.fresh_process():
            JOB.make(tmp_path, 9, [Start], max_steps=11).train(checkpoint)
        return starts.pop()

    starts, folder = [], tmp_path / "z2"
    with runs.fresh_process():
        JOB.make(tmp_path, 0, max_steps=10, **EVERY_STEP).train()
    assert resume() == 10
    on_rank_0((folder / "checkpoint-10/trainer_state.json").unlink)
    on_rank_0(disks.cut_short, folder / "checkpoint-9/trainer_state.json")
    on_rank_0(disks.cut_short, folder / "checkpoint-8/rng_state_1.pth")
    on_rank_0(next(folder.glob("checkpoint-7/*/zero_pp_rank_1_*")).unlink)
    assert resume() == 6
    with pytest.raises(DecoupleError, match=r"rng_state_1\.pth is cut short"):
        resume(str(folder / "checkpoint-8"))
    on_rank_0(lambda: [each.unlink() for each in folder.glob("checkpoint-[1-6]/trainer_state.json")])
    with pytest.raises(DecoupleError, match="checkpoint-10 is incomplete"):
        resume()


def test_a_failed_write_of_the_weights_raises_on_every_rank_and_changes_nothing(tmp_path):
    JOB.save(tmp_path, 0, 1)
    before = disks.contents(tmp_path)
    with (
        mock.patch.object(safetensors.torch, "save_file", side_effect=OSError(28, "No space left")),
        pytest.raises((OSError, DecoupleError), match="No space left"),
    ):
        JOB.save(tmp_path, 1, 1)
    assert disks.contents(tmp_path) == before


def test_the_weights_of_an_earlier_run_do_not_stay_beside_a_checkpoint_that_has_none(tmp_path):
    """Without the gather flag ZeRO-3 writes none, and from_pretrained() would take the earlier ones."""
    for name, setups in {"over": ("z2", "z3"), "clean": ("z3",)}.items():
        for setup in setups:
            with runs.fresh_process():
                trainer = make_trainer(
                    setup, tmp_path, models.seeded(language_model), max_steps=1, **EVERY_STEP
                )
                trainer.args.output_dir = str(tmp_path / name)
                trainer.train()
    assert names_in(tmp_path / "over") == names_in(tmp_path / "clean")


def test_the_best_checkpoint_outlasts_a_move_of_the_folder_and_a_linked_one_stays_whole(tmp_path):
    class Worsening(Trainer):
        def evaluate(self, *args, **kwargs):
            return {"eval_loss": float(self.state.global_step)}

    def train(folder, steps, checkpoint=None):
        scoring = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
        arguments = {**EVERY_STEP, **scoring, "save_total_limit": 3, "max_steps": steps}
        with runs.fresh_process():
            model, options = models.seeded(Bigrams), lambda _: {"eval_dataset": texts()}
            make_trainer("z2", folder, model, Worsening, options=options, **arguments).train(checkpoint)

    def move():
        (tmp_path / "here").rename(tmp_path / "there")
        (tmp_path / "there/z2/checkpoint-2").rename(tmp_path / "elsewhere")
        (tmp_path / "there/z2/checkpoint-2").symlink_to(tmp_path / "elsewhere")

    train(tmp_path / "here", 2)
    on_rank_0(move)
    linked = disks.contents(tmp_path / "elsewhere")
    train(tmp_path / "there", 5, True)
    assert (tmp_path / "there/z2/checkpoint-1/trainer_state.json").exists()
    assert not (tmp_path / "there/z2/checkpoint-3").exists()
    assert disks.contents(tmp_path / "elsewhere") == linked


def test_what_a_subclass_has_just_put_into_the_folder_stays(tmp_path):
    class Exporting(Trainer):
        def _save_checkpoint(self, model, trial):
            self.model_wrapped.save_16bit_model(f"{self.args.output_dir}/checkpoint-1")
            super()._save_checkpoint(model, trial)

    for _ in range(2):
        with runs.fresh_process():
            make_trainer("z2", tmp_path, models.seeded(Bigrams), Exporting, max_steps=1, **EVERY_STEP).train()
        assert (tmp_path / "z2/checkpoint-1/pytorch_model.bin").exists()
