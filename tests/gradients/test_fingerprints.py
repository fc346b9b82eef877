"""Finding which of many weights have been edited, when they share a storage and when they move."""

import pytest
import torch

from dsdecouple.shards import Run
from dsdecouple.weights.fingerprints import Fingerprints
from tests.harness.setups import device

pytestmark = pytest.mark.ranks(1)

SHORT = [3, 4084, 1, 21_000, 24_504, 5, 30_001]  # A row of a checksum has 4084 elements of bf16.
LONG = [7, 800_003, 5000, 700_000]
ALONE = [150_001]


def runs_in_one_storage(sizes, dtype=torch.bfloat16):
    parts = (torch.rand(sum(sizes), device=device()) + 1).to(dtype).split(sizes)
    return {key: Run(part, 0, len(part)) for key, part in enumerate(parts)}


def is_suspect(fingerprints, runs):
    return any(fingerprints.any_changed(runs))


@pytest.mark.parametrize("sizes", [SHORT, LONG, ALONE])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_edit_of_one_element_is_put_down_to_its_own_weight(sizes, dtype):
    runs, fingerprints = runs_in_one_storage(sizes, dtype), Fingerprints()
    fingerprints.note(runs)
    for key, (weight, _, size) in runs.items():
        for position in {*range(0, size, max(size // 12, 997)), size - 1}:
            assert not is_suspect(fingerprints, runs)
            weight[position] *= -1
            assert is_suspect(fingerprints, runs)
            assert fingerprints.changed(runs) == [key]
            fingerprints.note(runs)
    assert fingerprints.changed(runs) == []


def test_what_lies_between_the_runs_does_not_count():
    runs, fingerprints = runs_in_one_storage(SHORT), Fingerprints()
    between = runs.pop(4).tensor
    fingerprints.note(runs)
    between.neg_()
    assert not is_suspect(fingerprints, runs)
    assert fingerprints.changed(runs) == []


def test_a_weight_that_has_only_moved_has_not_changed():
    runs, fingerprints = runs_in_one_storage(SHORT), Fingerprints()
    fingerprints.note(runs)
    moved = {key: run._replace(tensor=run.tensor.clone()) for key, run in runs.items()}
    moved[3].tensor[5000] = 0
    assert is_suspect(fingerprints, moved)
    assert fingerprints.changed(moved) == [3]


def test_a_transposition_in_place_is_an_edit():
    weight, fingerprints = torch.randn(100, 100, device=device()), Fingerprints()
    runs = {0: Run(weight, 0, weight.numel())}
    fingerprints.note(runs)
    weight.data = weight.data.t()
    assert is_suspect(fingerprints, runs)
    assert fingerprints.changed(runs) == [0]


def test_weights_that_overlap_are_both_edited():
    flat, fingerprints = torch.randn(40_000, device=device()), Fingerprints()
    runs = {0: Run(flat, 0, 40_000), 1: Run(flat, 5000, 12_000), 2: Run(flat, 20_000, 12_000)}
    fingerprints.note(runs)
    flat[9000] += 1
    assert fingerprints.changed(runs) == [0, 1]
