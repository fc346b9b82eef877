"""What only a fresh process can show."""

from pathlib import Path

from tests.activation.processes import run_python
from tests.examples.test_gan import RANKS, torchrun


def test_the_flag_alone_reaches_a_script_under_a_launcher(monkeypatch):
    script = Path(__file__).with_name("unedited_script.py")
    assert "dsdecouple" not in script.read_text()
    monkeypatch.setenv("DSDECOUPLE", "1")
    output = torchrun(script)
    assert f"DeepSpeedEngine on {RANKS}: 0.0100" in output
    assert output.count("dsdecouple (accelerate) drives Linear") == 1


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
