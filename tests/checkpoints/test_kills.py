"""A rank that gets SIGKILL at any file of a save leaves the earlier checkpoint or the new one, whole."""

import contextlib
import itertools
import os
import shutil
import signal
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from tests.checkpoints.writers import WRITERS
from tests.harness.file_events import listening
from tests.lightning_opt_in.running import on_rank_0


def save(writer, folder, seed, updates, victim=None):
    """`victim` is a rank, an action, and the number of the file before which that rank dies."""
    numbers = defaultdict(itertools.count)

    def maybe_die(action, _path):
        if (dist.get_rank(), action, next(numbers[action])) == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    WRITERS[writer].save(folder, seed, updates, listening(folder, maybe_die))


def save_with_copies(writer, folder):
    """Copy the folder before each move and deletion, as a kill of all ranks there would leave it."""
    numbers = itertools.count()

    def copy(action, _path):
        if dist.get_rank() == 0 and action in ("move", "delete"):
            shutil.copytree(folder, folder.with_name(f"copy-{next(numbers):03}"))

    WRITERS[writer].save(folder, 1, 2, listening(folder, copy))


def are_equal(actual, expected):
    return actual.keys() == expected.keys() and all(torch.equal(actual[key], expected[key]) for key in actual)


def resume_each(writer, root, killed, copies):
    outcomes = {name: WRITERS[writer].resume(root / name) for name in ("earlier", "new")}
    assert not are_equal(*outcomes.values())

    def outcome_of(folder):
        weights = WRITERS[writer].resume(folder)
        return next(
            (name for name, expected in outcomes.items() if are_equal(weights, expected)), folder.name
        )

    assert set(map(outcome_of, killed)) <= {"earlier", "new"}
    assert [name for name, _ in itertools.groupby(map(outcome_of, copies))] == ["earlier", "new"]


def save_again(writer, root, killed):
    """Over what a kill before the commit has left, and over what one after it has."""
    for folder in killed:
        save(writer, folder, seed=1, updates=2)
        on_rank_0(lambda: None)
        assert files_in(folder) == files_in(root / "new")


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


def assert_no_mixture_without_the_layer(root, trials):
    """DeepSpeed's converter gives the weights of one of the two saves, or fails."""
    whole = [get_fp32_state_dict_from_zero_checkpoint(root / name) for name in ("earlier", "new")]
    for folder in trials:
        with contextlib.suppress(EOFError):
            weights = get_fp32_state_dict_from_zero_checkpoint(folder)
            assert any(are_equal(weights, each) for each in whole), folder.name


@pytest.mark.parametrize("writer", WRITERS)
def test_a_kill_at_every_file(writer, on_ranks, is_killed, tmp_path):
    def from_earlier(name):
        return shutil.copytree(tmp_path / "earlier", tmp_path / name)

    def kill(*victim):
        folder = from_earlier("-".join(map(str, victim)))
        return is_killed(2, save, writer=writer, folder=folder, seed=1, updates=2, victim=victim) and folder

    on_ranks(2, save, writer=writer, folder=tmp_path / "earlier", seed=0, updates=1)
    on_ranks(2, save_with_copies, writer=writer, folder=from_earlier("new"))
    copies, killed = sorted(tmp_path.glob("copy-*")), [kill(0, "move", 3)]
    for rank in (0, 1):
        killed += itertools.takewhile(bool, (kill(rank, "write", number) for number in itertools.count()))
    assert len(killed) > 4
    if writer.startswith("engine"):
        assert_no_mixture_without_the_layer(tmp_path, killed + copies)

    again = [shutil.copytree(each, tmp_path / f"again-{each.name}") for each in (copies[0], killed[0])]
    on_ranks(2, resume_each, writer=writer, root=tmp_path, killed=killed, copies=copies)
    on_ranks(2, save_again, writer=writer, root=tmp_path, killed=again)
