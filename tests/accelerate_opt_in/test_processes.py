"""What only a fresh process can show."""

from pathlib import Path

import pytest
import torch

from tests.activation.processes import run_python
from tests.examples.test_gan import RANKS, torchrun


def test_the_flag_alone_reaches_a_script_under_a_launcher(monkeypatch):
    script = Path(__file__).with_name("unedited_script.py")
    assert "dsdecouple" not in script.read_text()
    monkeypatch.setenv("DSDECOUPLE", "1")
    output = torchrun(script)
    assert f"DeepSpeedEngine on {RANKS}: 0.0100" in output
    assert output.count("dsdecouple (accelerate) drives Linear") == 1


@pytest.mark.parametrize("end", ["end_training", "exit"])
def test_the_other_ranks_serve_a_save_at_the_end_of_a_script(end, monkeypatch, tmp_path):
    monkeypatch.setenv("DSDECOUPLE", "1")
    output = torchrun(Path(__file__).with_name("ends_with_a_save.py"), tmp_path / "model.pt", end)
    assert torch.equal(torch.load(tmp_path / "model.pt")["weight"], torch.full((400, 400), -1.0)), output


def test_a_program_without_deepspeed_does_not_load_it():
    run_python(
        """
        import sys
        import accelerate, dsdecouple, torch

        assert "accelerate.accelerator.Accelerator.backward" in dsdecouple.status().patches
        assert "deepspeed" not in sys.modules and "transformers" not in sys.modules
        assert not hasattr(torch.autograd.backward, "__wrapped__")
        """,
        DSDECOUPLE="1",
    )
