"""What the layer reads before a resume grows with the number of ranks on rank 0 alone."""

import json
import sysconfig
import traceback
from collections import Counter
from pathlib import Path

import pytest
import torch.distributed as dist

import dsdecouple
from tests.checkpoints.writers import WRITERS
from tests.harness.file_events import listening

SOURCE = str(Path(dsdecouple.__file__).parent)
PASSING_ON = (sysconfig.get_path("stdlib"), "<frozen", str(Path(__file__).parents[1]))


def is_the_layers():
    """By the innermost caller that does not just pass a call on."""
    for frame in reversed(traceback.extract_stack()):
        is_library = "site-packages" in frame.filename and "/torch/" not in frame.filename
        if is_library or not (frame.filename.startswith(PASSING_ON) or "/torch/" in frame.filename):
            return frame.filename.startswith(SOURCE)
    return False


def count(writer, folder):
    actions = []
    WRITERS[writer].save(folder, 0, 1)
    WRITERS[writer].resume(
        folder, listening(folder, lambda action, _: is_the_layers() and actions.append(action))
    )
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(actions))


@pytest.mark.parametrize(
    "writer",
    [
        *("engine-z3-same-tag", "accelerate-same-folder", "accelerate-total-limit", "trainer-run-again"),
        *("fabric-one-model", "fabric-two-models"),
    ],
)
def test_the_other_ranks_list_nothing_and_open_a_fixed_number_of_files(writer, on_ranks, tmp_path):
    first, second = {}, {}
    for world in (2, 3):
        on_ranks(world, count, writer=writer, folder=tmp_path / str(world))
        first[world], second[world] = (
            Counter(json.loads((tmp_path / f"{world}/{rank}.json").read_text())) for rank in (0, 1)
        )
    assert second[2] == second[3]
    assert second[3].keys() == {"read"}
    assert first[2]["list"] == first[3]["list"]
    assert first[3]["read"] - first[2]["read"] <= 3  # One more rank has up to three files.
