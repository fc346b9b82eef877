"""Runs the example with a moving-average teacher as a user would."""

import re

import torch

from tests.examples.test_gan import torchrun


def test_the_saved_teacher_has_learnt(tmp_path, monkeypatch):
    monkeypatch.setenv("DSDECOUPLE", "1")
    output = torchrun("mean_teacher.py", "--steps=60", f"--out={tmp_path / 'teacher.pt'}")

    assert float(re.search(r"accuracy ([\d.]+)", output)[1]) > 0.7, (
        output
    )  # A teacher that never moves has 0.1.
    assert torch.load(tmp_path / "teacher.pt")["2.weight"].shape == (256, 256)
