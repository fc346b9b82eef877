"""Runs the GAN example as a user would."""

import os
import re
import subprocess
import sys

import torch
from matplotlib.image import imread

from tests.activation.processes import CHECKOUT, STARTUP

TIMEOUT = 300  # seconds: only for a hang, so it leaves room for a busy machine
RANKS = 1 if torch.accelerator.device_count() == 1 else 2  # With too few GPUs, an example takes the CPU.


def torchrun(script, *arguments):
    """Run an example that must succeed, and return all that it printed."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={RANKS}", CHECKOUT / "examples" / script, *arguments]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": STARTUP}
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            output, _ = job.communicate(timeout=TIMEOUT)
        finally:
            job.terminate()  # not the kill of subprocess.run(), which would leave the ranks running
    assert job.returncode == 0, output
    return output


def test_a_short_run_learns_the_digits_and_draws_them(tmp_path):
    out = tmp_path / "new folder" / "gan.png"

    output = torchrun("gan.py", "--stage=2", "--steps=80", f"--out={out}")

    # An untrained generator scores about 10%, and 80 steps reach about 90%.
    (share,) = re.findall(r"([\d.]+)% of the samples", output)
    assert float(share) > 60, output
    assert imread(out).std() > 0.1, "the picture is blank"
