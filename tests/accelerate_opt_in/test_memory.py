"""Beyond its own share, a rank holds a few tensors in save_state() and load_state()."""

import pytest
import torch
from torch import nn

import dsdecouple
from benchmarks.loading import host_peak
from tests.accelerate_opt_in import runs
from tests.harness import models
from tests.harness.parity import assert_close

pytestmark = runs.on_two_ranks

WIDTH = 101
A_FEW_TENSORS = 4 * (4 * WIDTH * WIDTH)


def frozen(seed, rows=WIDTH):
    layers = models.seeded(lambda: nn.Sequential(*(nn.Linear(WIDTH, rows) for _ in range(20))), seed)
    return layers.requires_grad_(False)


@pytest.mark.parametrize("setup", ["z2", "z2-bf16", "z3"])
def test_a_frozen_model_is_saved_and_loaded_one_tensor_at_a_time(setup, tmp_path):
    with runs.fresh_process():
        accelerator = runs.make_accelerator(setup)
        accelerator.prepare(frozen(0))
        assert host_peak(lambda: accelerator.save_state(tmp_path)) < A_FEW_TENSORS
    with runs.fresh_process():
        accelerator = runs.make_accelerator(setup)
        model = accelerator.prepare(frozen(1))
        assert host_peak(lambda: accelerator.load_state(tmp_path)) < A_FEW_TENSORS
        assert_close(runs.weights(model), runs.weights(frozen(0)), 0)


def test_weights_of_another_shape_are_not_broadcast_into_the_model(tmp_path):
    with runs.fresh_process():
        accelerator = runs.make_accelerator("z3")
        accelerator.prepare(frozen(0, rows=1))
        accelerator.save_state(tmp_path)
    with runs.fresh_process():
        accelerator = runs.make_accelerator("z3")
        accelerator.prepare(frozen(0))
        with pytest.raises(dsdecouple.DecoupleError, match=r"0\.weight has the shape \[1, 101\] there"):
            accelerator.load_state(tmp_path)


class Keeping(nn.Linear):
    """It keeps the very tensors that it is loaded from."""

    def __init__(self):
        super().__init__(5, 5)
        self.register_buffer("table", torch.ones(3))
        self.extra = torch.ones(3)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def _load_from_state_dict(self, state_dict, prefix, *others):
        self.table = state_dict[f"{prefix}table"]
        super()._load_from_state_dict(state_dict, prefix, *others)


@pytest.mark.parametrize("setup", ["z2", "z3"])
def test_a_loaded_model_does_not_change_with_its_file(setup, tmp_path):
    with runs.fresh_process():
        accelerator, module = runs.make_accelerator(setup), Keeping().requires_grad_(False)
        accelerator.prepare(module)
        accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        accelerator.wait_for_everyone()
        for path in tmp_path.glob("pytorch_model/*.pt"):
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))
        assert [module.table.tolist(), module.extra.tolist()] == [[1.0] * 3] * 2
