"""Runs the Muon example as a user would."""

import re

from tests.examples.test_gan import torchrun


def test_a_short_run_learns_more_than_the_bytes_frequencies():
    output = torchrun("muon.py", "--steps=25")

    # An untrained model has 5.5, and one that knows only how often each byte occurs 3.2.
    *_, last = re.findall(r"held-out loss ([\d.]+)", output)
    assert float(last) < 2.9, output
    assert "runs Muon as 'per_tensor'" in output
