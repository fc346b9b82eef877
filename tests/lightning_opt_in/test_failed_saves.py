"""A save that fails or is killed leaves the earlier checkpoint, or the new one, whole."""

import itertools
from pathlib import Path
from unittest import mock

import pytest
from lightning.pytorch.utilities import deepspeed as utilities

import dsdecouple
from dsdecouple import DecoupleError
from dsdecouple.integrations.lightning import fp32_state_dict
from tests.harness import disks, models
from tests.harness.disks import contents, fail_each_write
from tests.harness.parity import assert_identical
from tests.lightning_opt_in.modules import Gan, Regression
from tests.lightning_opt_in.running import fabric_for, loader, on_rank_0, state_of, trainer_for
from tests.lightning_opt_in.test_checkpoints import fitted, in_order, saved
from tests.lightning_opt_in.test_fabric import networks, set_up, train

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize(
    ("earlier", "later", "setup", "writes"),
    [(Gan, Gan, "z2", 8), (Regression, Regression, "z3", 4), (Gan, Regression, "z0", 1)],
)
def test_the_trainers_earlier_checkpoint_resumes(earlier, later, setup, writes, tmp_path):
    folder = tmp_path / "last.ckpt"
    saved(earlier, setup, folder)
    on_rank_0((folder / "notes.txt").write_text, "mine")
    trainer, module = fitted(later, setup, seed=1)
    assert fail_each_write(trainer.save_checkpoint, folder) == writes

    _, unbroken = fitted(earlier, setup, max_epochs=2)
    _, resumed = fitted(earlier, setup, seed=2, checkpoint=folder, max_epochs=2)
    assert_identical(state_of(resumed), state_of(unbroken))

    trainer.save_checkpoint(folder)
    assert_identical(in_order(fp32_state_dict(folder)), in_order(state_of(module)))
    assert contents(folder).keys() == {Path("notes.txt"), *contents(tmp_path / "trial")}


@pytest.mark.parametrize("keys", [("critic", "critic_optimizer"), ("critic", "critic_optimizer", "teacher")])
def test_fabrics_earlier_checkpoint_loads(keys, tmp_path):
    dsdecouple.enable("lightning")
    fabric, parts, folder = fabric_for("z1"), models.seeded(networks), tmp_path / "last.ckpt"
    everything = set_up(fabric, parts)
    state = {key: everything[key] for key in keys}
    fabric.save(folder, state)
    at_save = state_of(parts.critic)
    train(fabric, everything, 1)
    assert fail_each_write(lambda path: fabric.save(path, state), folder) >= 3
    fabric.load(folder, state)
    assert_identical(state_of(parts.critic), at_save)


class Killed(BaseException):
    pass


@pytest.mark.ranks(1)
@pytest.mark.parametrize(("earlier", "later"), [(Gan, Gan), (Gan, Regression), (Regression, Gan)])
def test_a_kill_while_the_files_move_leaves_one_of_the_two(earlier, later, tmp_path):
    dsdecouple.enable("lightning")
    (first, old), (second, new) = fitted(earlier, "z1"), fitted(later, "z1", seed=1)
    found = []
    for number in itertools.count():
        moves = itertools.count()

        def replace(path, target, stock=Path.replace, moves=moves, number=number):
            if next(moves) == number:
                raise Killed
            return stock(path, target)

        first.save_checkpoint(tmp_path)
        try:
            with mock.patch.object(Path, "replace", replace):
                second.save_checkpoint(tmp_path)
            break
        except Killed:
            found.append(in_order(fp32_state_dict(tmp_path)))
    assert len(found) > 4
    assert_identical(found[0], in_order(state_of(old)))
    for weights in found[1:]:
        assert_identical(weights, in_order(state_of(new)))


def test_a_truncated_file_of_a_single_optimizer_is_named(tmp_path):
    saved(Regression, "z2", tmp_path)
    name = "checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt"
    on_rank_0(disks.cut_short, tmp_path / name)
    fabric, model = fabric_for("z2"), models.Net()
    model, _ = fabric.setup(model, models.sgd(model))
    for read in (
        lambda: fitted(Regression, "z2", checkpoint=tmp_path, max_epochs=2),
        lambda: trainer_for("z0").validate(Regression(), loader(1), ckpt_path=tmp_path),
        lambda: fabric.load(tmp_path, {"model": model}),
        lambda: fp32_state_dict(tmp_path),
    ):
        with pytest.raises(DecoupleError, match=f"{name} is cut short"):
            read()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("make_module", [Gan, Regression])
def test_a_failed_conversion_keeps_the_earlier_file(make_module, tmp_path):
    folder, file = tmp_path / "folder", tmp_path / "one.pt"
    saved(make_module, "z1", folder)
    utilities.convert_zero_checkpoint_to_fp32_state_dict(folder, file)
    earlier = file.read_bytes()
    assert disks.fails_at(lambda: utilities.convert_zero_checkpoint_to_fp32_state_dict(folder, file), 0, 1)
    assert file.read_bytes() == earlier
    assert set(tmp_path.iterdir()) == {folder, file}
