"""What a save over an earlier checkpoint leaves in the folder."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from dsdecouple import DecoupleError
from dsdecouple.checkpoints import staging
from tests.checkpoints.writers import WRITERS, Engine
from tests.harness import disks
from tests.harness.file_events import listening
from tests.harness.parity import assert_identical, make_engine, stock, weights_of
from tests.lightning_opt_in.running import on_rank_0
from tests.optimizers import zoo
from tests.optimizers.test_checkpoints import in_stock
from tests.optimizers.twins import run

on_two_ranks = pytest.mark.ranks(2)


def trained(setup, updates, seed=0, **options):
    engine = make_engine(setup, seed=seed, **options)
    run(engine, range(updates))
    return engine


def assert_loads(engine, setup, *arguments, **options):
    resumed = make_engine(setup, seed=9, **options)
    resumed.load_checkpoint(*arguments)
    assert resumed.global_steps == engine.global_steps
    assert_identical(weights_of(resumed), weights_of(engine))


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def save(writer, folder, seed):
    writer.save(folder, seed, 1)


def resume_both(writer, folders):
    assert_identical(*map(writer.resume, folders))


@pytest.mark.parametrize(
    "writer", ["engine-z3-same-tag", "accelerate-same-folder", "trainer-run-again", "fabric-two-models"]
)
def test_fewer_ranks_leave_none_of_the_others_files(writer, on_ranks, tmp_path):
    writer, folders = WRITERS[writer], (tmp_path / "over", tmp_path / "clean")
    on_ranks(3, save, writer=writer, folder=folders[0], seed=0)
    for folder in folders:
        on_ranks(2, save, writer=writer, folder=folder, seed=1)
    assert names_in(folders[0]) == names_in(folders[1])
    on_ranks(2, resume_both, writer=writer, folders=folders)


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_the_files_that_an_earlier_release_has_left_of_more_ranks_are_passed_over(setup, on_ranks, tmp_path):
    writer, folders = Engine(setup, "Adafactor", "last"), (tmp_path / "over", tmp_path / "clean")
    on_ranks(3, save, writer=writer, folder=folders[0], seed=0)
    on_ranks(2, save, writer=writer, folder=folders[1], seed=1)
    shutil.copytree(folders[1], folders[0], dirs_exist_ok=True)
    for world in (1, 3):
        on_ranks(world, resume_both, writer=writer, folders=folders)


@on_two_ranks
@pytest.mark.parametrize(("earlier", "later"), [("z2", "z3"), ("z3", "z0"), ("z1-bf16", "z1")])
def test_another_config_leaves_only_its_own_files_and_the_users(earlier, later, tmp_path):
    trained(earlier, 1).save_checkpoint(tmp_path / "over", "last")
    on_rank_0((tmp_path / "over/last/ema_states.pt").touch)
    engine = trained(later, 2, seed=1)
    for name in ("over", "clean"):
        engine.save_checkpoint(tmp_path / name, "last")
    assert names_in(tmp_path / "over/last") == {"ema_states.pt", *names_in(tmp_path / "clean/last")}
    assert_loads(engine, later, tmp_path / "over")


@on_two_ranks
@pytest.mark.parametrize("tag", [None, 7, "", "run/last", "best[1]"])
@pytest.mark.parametrize("save_latest", [True, False])
def test_the_files_are_where_stock_puts_them(tag, save_latest, tmp_path):
    with stock():
        engine = make_engine("z2")
        in_stock(engine, [0])
        engine.save_checkpoint(tmp_path / "stock", tag, save_latest=save_latest)
        engine.destroy()
    engine = trained("z2", 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        for _ in range(2):
            assert engine.save_checkpoint("ours", tag, {"epoch": 3}, save_latest) is True
    assert names_in(tmp_path / "ours") == names_in(tmp_path / "stock")
    assert {each.name for each in tmp_path.iterdir()} == {"ours", "stock"}
    if save_latest:
        assert (tmp_path / "ours/latest").read_text() == (tmp_path / "stock/latest").read_text()


@on_two_ranks
@pytest.mark.parametrize(("setup", "writes"), [("z0", 1), ("z1-bf16", 3), ("z3", 4)])
def test_a_write_that_fails_raises_on_every_rank_and_changes_nothing(setup, writes, tmp_path):
    engine, folder = trained(setup, 1), tmp_path / "saves"
    engine.save_checkpoint(folder, "last")
    run(engine, [1])
    assert disks.fail_each_write(lambda path: engine.save_checkpoint(path, "last"), folder) == writes
    before = disks.contents(folder)
    assert disks.fails_at(lambda: engine.save_checkpoint(folder, "new"), 0, 1)
    assert disks.contents(folder) == before


@on_two_ranks
@pytest.mark.parametrize("setup", ["z2-bf16", "z3"])
def test_a_failed_save_of_the_16_bit_model_keeps_the_earlier_file(setup, tmp_path):
    engine, folder = (
        trained(setup, 1, zero={"stage3_gather_16bit_weights_on_model_save": True}),
        tmp_path / "new",
    )
    assert engine.save_16bit_model(tmp_path, "no_suffix") is True
    assert engine.save_16bit_model(folder) is True
    before = disks.contents(folder)
    run(engine, [1])
    assert disks.fails_at(lambda: engine.save_16bit_model(folder), 0, 1) == (dist.get_rank() == 0)
    assert disks.contents(folder) == before
    if dist.get_rank() == 0 or setup == "z3":
        engine.save_16bit_model(folder)
    assert disks.contents(folder).keys() == before.keys() == {Path("pytorch_model.bin")}
    assert disks.contents(folder) != before


@on_two_ranks
def test_a_journal_of_version_1_is_finished(tmp_path):
    """As Lightning's writer has left it, one file into the move."""
    folder, engine = tmp_path / "last.ckpt", trained("z3", 2, seed=1)
    trained("z2", 1).save_checkpoint(folder, "checkpoint")
    engine.save_checkpoint(tmp_path / "new", "checkpoint")

    def stage():
        new = sorted(names_in(tmp_path / "new"))
        journal = {"new": new, "outdated": sorted(names_in(folder).difference(new))}
        shutil.copytree(tmp_path / "new", folder / "dsdecouple-staging/new")
        (folder / "dsdecouple-staging/journal.json").write_text(json.dumps(journal))
        (folder / "dsdecouple-staging/new" / new[0]).replace(folder / new[0])

    on_rank_0(stage)
    assert_loads(engine, "z3", folder)
    assert disks.contents(folder) == disks.contents(tmp_path / "new")


def stopping_at(folder, name, is_due=True):
    """As a kill of the ranks where it `is_due`, before they move the file with this name."""

    def stop(action, path):
        if is_due and action == "move" and path.endswith(name):
            raise OSError(5, "Killed")

    return listening(folder, stop)


@on_two_ranks
def test_a_stock_loops_save_is_not_undone_by_an_interrupted_one(tmp_path):
    engine = trained("z2", 1)
    with stopping_at(tmp_path, "optim_states.pt"), pytest.raises(DecoupleError, match="are whole, but"):
        engine.save_checkpoint(tmp_path, "last")
    engine = make_engine("z2", seed=1)
    in_stock(engine, range(2))
    engine.save_checkpoint(tmp_path, "last")
    assert_loads(engine, "z2", tmp_path)


@on_two_ranks
@pytest.mark.parametrize("stopped", [None, 0, 1])
def test_machines_with_disks_of_their_own_all_get_the_same_save(stopped, tmp_path):
    """One rank stands for each machine. The `stopped` one does not commit, while the other does."""
    folder, options = tmp_path / f"disk-{dist.get_rank()}", {"checkpoint": {"use_node_local_storage": True}}
    engine = trained("z0", 1, **options)
    engine.save_non_zero_checkpoint = True  # As on the first rank of each machine.
    engine.save_checkpoint(folder, "last")
    run(engine, [1])
    if stopped is None:
        engine.save_checkpoint(folder, "last")
    else:
        stop = stopping_at(folder, "prepared.json", dist.get_rank() == stopped)
        with stop, pytest.raises((OSError, DecoupleError), match="Killed"):
            engine.save_checkpoint(folder, "last")
    assert_loads(engine, "z0", folder, "last", **options)
    assert names_in(folder / "last") == {"mp_rank_00_model_states.pt"}


@on_two_ranks
@pytest.mark.parametrize("setup", ["z1", "z2-bf16", "z3"])
def test_zero_resumes_from_such_disks_or_is_refused_before_it_writes(setup, tmp_path):
    folder, options = tmp_path / f"disk-{dist.get_rank()}", {"checkpoint": {"use_node_local_storage": True}}
    with pytest.raises(DecoupleError, match=r"not the same folder on all machines.*use_node_local_storage"):
        trained(setup, 1).save_checkpoint(folder)
    assert names_in(folder) == set()
    engine = trained(setup, 1, **options)
    engine.save_non_zero_checkpoint, engine.local_rank = True, 0
    engine.save_checkpoint(folder)
    assert_loads(engine, setup, folder, **options)


@on_two_ranks
def test_a_save_leaves_alone_what_another_job_is_staging_beside_it(tmp_path):
    engine, other = trained("z1", 1), trained("z1", 2, seed=1)

    class SavesMeanwhile:
        def state_dict(self):
            other.save_checkpoint(tmp_path, "theirs", save_latest=False)

    with mock.patch.object(engine, "lr_scheduler", SavesMeanwhile()):
        engine.save_checkpoint(tmp_path, "ours")
    assert_loads(engine, "z1", tmp_path)
    assert_loads(other, "z1", tmp_path, "theirs")


@on_two_ranks
def test_an_exception_on_one_rank_pulls_no_folder_from_under_another_and_commits_nothing(tmp_path):
    folder, store = tmp_path / "last", dist.distributed_c10d._get_default_store()

    def save():
        with staging.replacing(folder, [], if_not_shared=None) as staged:
            if dist.get_rank() == 0:
                raise KeyError
            store.wait([str(tmp_path)])
            (staged / "part").touch()

    if dist.get_rank() == 0:
        with pytest.raises(KeyError):
            save()
        store.set(str(tmp_path), "")
    with pytest.raises(DecoupleError, match="has left it"):
        save()  # Rank 0 tries again, while rank 1 is still in the first.
    assert not folder.exists()


@pytest.mark.ranks(1)
def test_every_file_is_on_the_disk_before_the_earlier_one_goes(tmp_path):
    engine, flushed, moved = trained("z2", 1), set(), []

    def check(action, path):
        if action == "move" and os.path.getsize(path):  # noqa: PTH202
            moved.append(Path(path).stat().st_ino in flushed)

    with mock.patch("os.fsync", lambda file: flushed.add(os.fstat(file).st_ino)), listening(tmp_path, check):
        engine.save_checkpoint(tmp_path)
    assert moved == [True] * 4  # The journal, two files of states, and `latest`.


@on_two_ranks
def test_a_folder_in_a_files_place_is_refused_before_anything_moves(tmp_path):
    engine = trained("z1", 1, optimizer=zoo.make("Adam"))
    engine.save_checkpoint(tmp_path, "last")
    blocked = tmp_path / "last/zero_pp_rank_1_mp_rank_00_optim_states.pt"
    on_rank_0(lambda: (blocked.unlink(), blocked.mkdir()))
    before = disks.contents(tmp_path)
    with pytest.raises((IsADirectoryError, DecoupleError), match="is a folder"):
        engine.save_checkpoint(tmp_path, "last")
    assert disks.contents(tmp_path) == before
